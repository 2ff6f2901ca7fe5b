"""Sets how much data the readers hold at a time."""

PIECE_BYTES = 8 << 20  # Data is read, and handed on, in pieces of about this size.
