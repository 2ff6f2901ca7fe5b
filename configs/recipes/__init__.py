"""Chooses a config from an env's spaces, the cost of its step and the machine, for `recipe: auto`."""
