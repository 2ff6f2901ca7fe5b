"""A run: its plan, its roles in one process or on Ray, and its reporting, stopping and checkpoints."""
