"""Calls a JAX env's `compute_reward` and `compute_terminated`, which are written for one goal, through `jax.vmap`."""

from functools import partial
from typing import Any

import jax
import numpy as np

from headrace.actors.envs.jax_envs.kinds import on_the_cpu
from headrace.actors.hindsight.goal_functions import REWARD, TERMINATED, find_method, one_for_each_goal

GOALS_PER_CALL = 1024  # Every call has this size, so that each method is compiled once.


class JaxGoalFunctions:
    """The `GoalFunctions` of a JAX env. Its `info` is empty, since the steps' own never leave the compiled loop."""

    def __init__(self, env: Any) -> None:
        methods = {name: find_method(env, name) for name in (REWARD, TERMINATED)}
        self._batched = {
            name: jax.jit(jax.vmap(partial(_with_empty_info, method))) for name, method in methods.items() if method
        }

    def __call__(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray | None:
        if name not in self._batched:
            return None
        count = len(achieved)
        parts = []
        with on_the_cpu():
            for start in range(0, count, GOALS_PER_CALL):
                rows = np.arange(start, start + GOALS_PER_CALL) % count
                values = self._batched[name](achieved[rows], desired[rows])
                parts.append(one_for_each_goal(values, GOALS_PER_CALL, name))
        return np.concatenate(parts)[:count]


def _with_empty_info(method: Any, achieved: jax.Array, desired: jax.Array) -> Any:
    return method(achieved, desired, {})
