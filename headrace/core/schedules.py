"""Evaluates schedules, which are values that change with the run's env steps."""

from typing import Any

import numpy as np

Schedule = list[tuple[int, float]]  # points of (env step, value)
Rates = dict[str, float | Schedule]  # learning rates, by config key


def value_at(env_steps: float | np.ndarray, schedule: Schedule) -> Any:
    """Returns the schedule's value at an env step, or at each of an array of them.

    It is linear between two points, and constant before the first and after the last.
    """
    steps = [step for step, _ in schedule]
    values = [value for _, value in schedule]
    return np.interp(env_steps, steps, values)
