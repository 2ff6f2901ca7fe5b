"""Tiny envs with known answers, for the tests of recipes."""

import time
from typing import ClassVar

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Match(gym.Env):
    """Pays 1 for the action that the observation's sign names, for five steps. The observation's scale is large."""

    observation_space = spaces.Box(-1000, 1000, (1,))
    action_space = spaces.Discrete(2)

    def __init__(self, step_s=0.0, length=5, ends_by="truncation"):
        self.step_s, self.length, self.ends_by = step_s, length, ends_by

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.next_observation(), {}

    def next_observation(self):
        self.sign = self.np_random.choice([-1, 1])
        return np.array([500 + 100 * self.sign], np.float32)

    def step(self, action):
        if self.step_s:
            time.sleep(self.step_s)
        reward = float((self.sign > 0) == action)
        self.steps += 1
        ends = {"mistake": not reward, "nothing": False}.get(self.ends_by, self.steps >= self.length)
        is_truncated = self.ends_by == "truncation"
        return self.next_observation(), reward, ends and not is_truncated, ends and is_truncated, {}


class Scripted(Match):
    """Pays, in one-step episodes, what `RETURNS` lists if it is the evaluation env, and otherwise nothing."""

    RETURNS: ClassVar = [9, 0, 9, 9, 0, 9, 9, 9, 0, 0, 0, 0]

    def __init__(self, evaluates=False):
        super().__init__()
        self.returns = iter(self.RETURNS) if evaluates else None

    def step(self, action):
        return self.next_observation(), next(self.returns) if self.returns else 0, True, False, {}


class WithNote(Match):
    observation_space = spaces.Dict(level=Match.observation_space, note=spaces.Text(5))

    def next_observation(self):
        return {"level": super().next_observation(), "note": "hello"}


gym.register("Match-v0", Match, reward_threshold=5)


class Cue(gym.Env):
    """Shows one of two cues at the start, and pays for repeating it ten steps later. Guessing earns 0."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.cue = 0, self.np_random.integers(2)
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.t += 1
        is_last = self.t == 11
        return np.float32([0, self.t == 10]), float(is_last) * (1 if action == self.cue else -1), is_last, False, {}
