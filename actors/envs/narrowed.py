"""Lets a policy that took its action bounds from logged data act in an env whose own bounds are wider."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np


class NarrowedActions(gym.Wrapper[Any, Any, Any, Any]):
    """States these bounds as the action space, if the env's own Box contains them. Actions pass through unchanged."""

    def __init__(self, env: gym.Env[Any, Any], low: Sequence[float], high: Sequence[float]) -> None:
        super().__init__(env)
        space = env.action_space
        if isinstance(space, gym.spaces.Box) and space.low.size == len(low):
            lowest, highest = (np.reshape(bound, space.shape).astype(np.float32) for bound in (low, high))
            if (space.low <= lowest).all() and (highest <= space.high).all():
                self.action_space = gym.spaces.Box(lowest, highest)
