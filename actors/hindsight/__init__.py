"""Hindsight experience replay (Andrychowicz et al., 2017): the env runner's half. `buffer/goals.py` has the other."""
