"""Steps PettingZoo's parallel envs for one shared policy. PettingZoo is imported only to look up an id."""

TURN_BASED = "is a turn-based (AEC) env, and Headrace trains only PettingZoo's parallel envs, whose agents act at once."
