"""Building and stepping envs, exploration, and the env runner."""
