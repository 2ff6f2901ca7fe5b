"""Bit flipping with random goals (Andrychowicz et al., 2017), which needs no extra."""

from typing import Any

import gymnasium as gym
import numpy as np


class BitFlipping(gym.Env):
    """Each action flips one bit. The reward is -1 until the bits equal the goal, within as many steps as bits.

    Like Stable-Baselines3's env of this name it has no `compute_terminated`, so both libraries relabel alike.
    """

    def __init__(self, bits: int = 20) -> None:
        keys = ("observation", "achieved_goal", "desired_goal")
        self.observation_space = gym.spaces.Dict({key: gym.spaces.MultiBinary(bits) for key in keys})
        self.action_space = gym.spaces.Discrete(bits)
        self._length = bits

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[dict, dict]:
        super().reset(seed=seed)
        self._bits, self._goal = self.np_random.integers(2, size=(2, self._length), dtype=np.int8)
        self._steps = 0
        return self._observe(), {}

    def step(self, action: int) -> tuple[dict, float, bool, bool, dict]:
        self._bits[action] ^= 1
        self._steps += 1
        reward = float(self.compute_reward(self._bits, self._goal, {}))
        is_success = reward == 0
        return self._observe(), reward, is_success, self._steps == self._length, {"is_success": is_success}

    def compute_reward(self, achieved_goal: np.ndarray, desired_goal: np.ndarray, info: Any) -> np.ndarray:
        return -(achieved_goal != desired_goal).any(axis=-1).astype(np.float32)

    def _observe(self) -> dict[str, np.ndarray]:
        return {"observation": self._bits.copy(), "achieved_goal": self._bits.copy(), "desired_goal": self._goal.copy()}


gym.register("BitFlipping-v0", BitFlipping)
