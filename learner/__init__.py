"""Networks, algorithms, the fused update and the feed to the device."""
