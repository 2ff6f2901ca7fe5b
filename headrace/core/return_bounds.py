"""Bounds the Q-values that a set of transitions can justify.

A target is y = r + d Q', where r is the n-step reward and d its discount. If Q' is at most max_i r_i / (1 - d_i), so is
y, and likewise for the minimum. So exact Q-learning never leaves that range, whatever the policy.
"""

import numpy as np

ReturnBounds = tuple[float, float]  # the lowest and the highest


def is_undiscounted(gamma: float) -> bool:
    """Returns whether gamma is 1 in the precision in which transitions hold their discounts."""
    return bool(np.float32(gamma) == 1)


def bounds_of(reward: np.ndarray, discount: np.ndarray, gamma: float) -> ReturnBounds:
    """Returns the range of r / (1 - d) over the transitions. Without discounting, it is that of the rewards alone."""
    returns = reward if is_undiscounted(gamma) else np.divide(reward, 1 - discount, dtype=np.float64)
    return float(returns.min()), float(returns.max())


def widened(bounds: ReturnBounds | None, other: ReturnBounds) -> ReturnBounds:
    """Returns the smallest range that holds both."""
    return (min(bounds[0], other[0]), max(bounds[1], other[1])) if bounds else other
