"""A user's env, with a sibling import and a data file. Only the head is given a copy."""

import time
from pathlib import Path

import gymnasium as gym
from whereami import host_number


class Guess(gym.Env):
    observation_space = gym.spaces.Dict(shown=gym.spaces.Discrete(3), host=gym.spaces.Discrete(3, start=10))
    action_space = gym.spaces.Discrete(3)

    def __init__(self, config):
        self.length, self.host = int(Path("episode_length.txt").read_text()), host_number()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t = 0
        return self._show(), {}

    def step(self, action):
        time.sleep(0.004)
        self.t += 1
        reward = float(action == self.shown)
        return self._show(), reward, False, self.t == self.length, {}

    def _show(self):
        self.shown = int(self.np_random.integers(3))
        return {"shown": self.shown, "host": self.host}
