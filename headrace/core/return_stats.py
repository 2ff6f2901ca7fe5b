"""Tracks the running discounted return, by whose spread `scale_rewards` divides the rewards, in NumPy alone.

Each env keeps G = gamma (1 - done) G + r, where `done` is that of the same step and includes truncation. Env runners
report the statistics of G with each fragment, the coordinator merges them, and the learner gets them with each block.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from headrace.core.specs import StepType

# Returns count as constant while their standard deviation is below this fraction of the largest one.
SMALLEST_RELATIVE_STD = 1e-6


class ReturnStats(NamedTuple):
    """Holds the statistics of the running return G over some env steps. They are plain numbers, as JSON has them."""

    steps: int = 0
    mean: float = 0.0
    squares: float = 0.0  # the sum of squared deviations
    largest: float = 0.0  # of |G|

    @classmethod
    def of(cls, returns: np.ndarray) -> "ReturnStats":
        if not len(returns):
            return cls()
        return cls(len(returns), float(returns.mean()), float(returns.var() * len(returns)), float(abs(returns).max()))

    def merged(self, other: "ReturnStats | None") -> "ReturnStats":
        """Returns the statistics of both sets of steps together, by Chan's parallel algorithm."""
        if other is None or not other.steps:
            return self
        steps = self.steps + other.steps
        fraction = other.steps / steps
        delta = other.mean - self.mean
        squares = self.squares + other.squares + delta**2 * self.steps * fraction
        return ReturnStats(steps, self.mean + delta * fraction, squares, max(self.largest, other.largest))

    def reward_scale(self, max_scaled_return: float | None) -> float:
        """Returns what rewards are divided by: std G, but at least the largest |G| over `max_scaled_return`.

        A constant G has no spread to divide by, so its size is used, or 1 while every reward has been 0.
        """
        std = math.sqrt(self.squares / max(self.steps, 1))
        if std <= SMALLEST_RELATIVE_STD * self.largest:
            std = self.largest or 1.0
        return max(std, self.largest / max_scaled_return) if max_scaled_return else std


class RunningReturns:
    """Follows the running return of each of one runner's envs from fragment to fragment."""

    def __init__(self, gamma: float) -> None:
        # By the kind of a step's record, the factor on the return before it. The start of an episode is no step.
        self._discounts: dict[int, float] = {StepType.STEP: gamma, StepType.TRUNCATED: 0.0, StepType.TERMINATED: 0.0}
        self._by_env: defaultdict[int, float] = defaultdict(float)

    def add(self, records: np.ndarray, env_indices: np.ndarray) -> ReturnStats:
        """Takes the envs' next records, and returns the statistics of the running returns after their steps."""
        by_env = self._by_env
        discounts = self._discounts
        returns = []
        columns = (env_indices.tolist(), records["kind"].tolist(), records["reward"].tolist())
        for env, kind, reward in zip(*columns, strict=True):
            if kind in discounts:
                by_env[env] = discounts[kind] * by_env[env] + reward
                returns.append(by_env[env])
        return ReturnStats.of(np.array(returns))
