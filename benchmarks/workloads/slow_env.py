import time
from typing import Any

import gymnasium as gym


class Sleeping(gym.Wrapper):
    """Stands in for a simulator that takes 5 ms a step on a core of its own."""

    def step(self, action: Any) -> Any:
        time.sleep(0.005)
        return self.env.step(action)
