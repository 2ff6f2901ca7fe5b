"""Experiment files: reading them, RLlib's names, the schema, and the shipped experiments."""
