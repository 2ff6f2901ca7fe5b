"""Calls an env's `compute_reward` and `compute_terminated` on batches of goals, wherever the env is."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np

from headrace.actors.envs.unwrapping import layers_of

REWARD = "compute_reward"
TERMINATED = "compute_terminated"

# It takes a method's name, the achieved goals, the desired goals and the steps' infos, as an array of dicts. It returns
# one value for each step, or None if the env has no such method.
GoalFunctions = Callable[[str, np.ndarray, np.ndarray, np.ndarray], np.ndarray | None]


def find_method(env: Any, name: str) -> Callable[..., Any] | None:
    """Returns the method of the outermost wrapper or env that has one of this name."""
    methods = (getattr(layer, name, None) for layer in _layers_with_jax_env(env))
    return next(filter(callable, methods), None)


def _layers_with_jax_env(env: Any) -> Iterator[Any]:
    for layer in layers_of(env):
        yield layer
        yield from layers_of(getattr(layer, "jax_env", None))


class LocalGoalFunctions:
    """The `GoalFunctions` of an env in this process.

    Gymnasium-Robotics and SB3 ask for a `compute_reward` that takes batches, but many envs' methods take one goal, as
    all of Gymnasium-Robotics's `compute_terminated` do. A method that fails on a batch is called once for each goal.
    """

    def __init__(self, env: Any) -> None:
        self._method_named = cache(partial(find_method, env))
        self._batch_failures: dict[str, str] = {}  # For each method that takes one goal, what it raised on a batch.

    def __call__(self, name: str, achieved: np.ndarray, desired: np.ndarray, infos: np.ndarray) -> np.ndarray | None:
        method = self._method_named(name)
        if method is None:
            return None
        if name not in self._batch_failures:
            try:
                return _call_on_batch(method, achieved, desired, infos)
            except Exception as error:
                self._batch_failures[name] = f"{type(error).__name__}: {error}"
        try:
            values = np.array([method(*arguments) for arguments in zip(achieved, desired, infos, strict=True)])
        except NotImplementedError:  # The env has only inherited an abstract method.
            return None
        except Exception as error:  # If the method takes only batches, its fault is in the earlier error.
            error.add_note(f"That call had one goal. With a batch, {name} had raised {self._batch_failures[name]}")
            raise
        return one_for_each_goal(values, len(achieved), name)


def in_subprocesses(vector_env: Any) -> GoalFunctions:
    """Returns the `GoalFunctions` of the first env of an `AsyncVectorEnv` that Headrace has started."""
    return lambda *arguments: vector_env.call("goal_functions", *arguments)[0]


def one_for_each_goal(values: Any, count: int, name: str) -> np.ndarray:
    """Returns a method's results as floats of shape [count], or raises `ValueError` if there are more or fewer."""
    numbers = np.asarray(values, np.float64)
    if numbers.size != count:
        raise ValueError(f"{name} must give one number for each goal, and gave {numbers.size} for {count}.")
    return numbers.reshape(count)


def _call_on_batch(method: Callable[..., Any], *arguments: np.ndarray) -> np.ndarray:
    """Calls a method once for all goals, and raises `ValueError` unless it gives a value for each.

    A method that takes one goal may give a value for each of its elements. So that this cannot be mistaken for a value
    for each goal, a short batch is repeated until it is longer than any axis of a goal.
    """
    count, *goal_shape = arguments[0].shape
    padded_count = max(count, max(goal_shape, default=1) + 1)
    rows = np.arange(padded_count) % count
    values = method(*(argument[rows] for argument in arguments))
    return one_for_each_goal(values, padded_count, "the method")[:count]
