"""Steps PettingZoo's parallel envs for one shared policy. Nothing here imports PettingZoo."""
