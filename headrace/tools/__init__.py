"""The commands that come after a run, or before any: evaluate, export, plot and doctor."""
