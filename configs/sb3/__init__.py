"""Reads the hyperparameters of Stable-Baselines3 (SB3), as RL Zoo's files give them."""
