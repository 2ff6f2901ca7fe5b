"""Measures how a policy and its critics fit logged transitions that they were not trained on.

    TD error        = sqrt(mean((r + d Q(s', pi(s')) - Q(s, a))^2))
    action distance = sqrt(mean((pi(s) - a)^2)), with actions in [-1, 1], or for discrete ones mean(pi(s) != a)

Here pi is the greedy policy, and Q is the algorithm's `action_values`. `algorithms/losses.py` defines the symbols.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from headrace.core.messages import Block
from headrace.core.specs import Specs
from headrace.learner.algorithms.base import Algorithm
from headrace.learner.algorithms.discrete_actions import select_by_action
from headrace.learner.batches import Normaliser, for_device, padded, to_batch
from headrace.learner.types import Observation, PyTree

SLICE_TRANSITIONS = 512  # The networks take this many at a time, which bounds their memory.


class Fit(NamedTuple):
    """The errors of a policy on some transitions."""

    td_error: float | None  # None for an algorithm without Q-values
    action_distance: float


class GreedyPolicy:
    """Runs an algorithm's greedy policy and its critics over logged transitions, from the learner's own state."""

    def __init__(self, algorithm: Algorithm, specs: Specs, frame_stack: int) -> None:
        self._algorithm: Any = algorithm
        self._specs = specs
        self._frame_stack = frame_stack
        self._has_values = hasattr(algorithm, "action_values")
        self._jitted_actions = jax.jit(self._actions)
        self._jitted_errors = jax.jit(self._squared_errors)

    def actions(self, state: PyTree, normaliser: Normaliser | None, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """Returns the policy's actions for each transition's observation, and for its next one."""
        parts = [self._jitted_actions(state, normaliser, part) for part in self._slices(block)]
        action_t, action_tp1 = _joined(parts, len(block.reward))
        return action_t, action_tp1

    def fit(self, state: PyTree, normaliser: Normaliser | None, block: Block) -> Fit:
        """Returns the TD error and the action distance over a block of transitions."""
        parts = [self._jitted_errors(state, normaliser, part) for part in self._slices(block)]
        squared_td_error, squared_distance = (
            float(each.mean(dtype=float)) for each in _joined(parts, len(block.reward))
        )
        return Fit(
            td_error=math.sqrt(squared_td_error) if self._has_values else None,
            action_distance=squared_distance if self._specs.action.discrete else math.sqrt(squared_distance),
        )

    def _slices(self, block: Block) -> Iterator[Block]:
        """Yields the block in parts of one size, so that each function is compiled once."""
        block = for_device(block, self._specs)
        for start in range(0, len(block.reward), SLICE_TRANSITIONS):
            part = jax.tree.map(lambda array, start=start: array[start : start + SLICE_TRANSITIONS], block)
            yield padded(part, SLICE_TRANSITIONS)

    def _actions(self, state: PyTree, normaliser: Normaliser | None, block: Block) -> tuple[jax.Array, jax.Array]:
        batch = to_batch(block, self._specs, self._frame_stack, normaliser)
        weights = self._algorithm.weights(state)
        return self._algorithm.act(weights, batch.obs, None), self._algorithm.act(weights, batch.next_obs, None)

    def _squared_errors(
        self, state: PyTree, normaliser: Normaliser | None, block: Block
    ) -> tuple[jax.Array, jax.Array]:
        """Returns each transition's squared TD error, which is 0 without critics, and its squared action distance."""
        batch = to_batch(block, self._specs, self._frame_stack, normaliser)
        action_t, action_tp1 = self._actions(state, normaliser, block)
        if self._specs.action.discrete:
            distance = (action_t != batch.action).astype(jnp.float32)
        else:
            distance = jnp.square(action_t - batch.action).mean(axis=-1)
        if not self._has_values:
            return jnp.zeros_like(distance), distance
        target_t = batch.reward + batch.discount * self._q(state, batch.next_obs, action_tp1)
        return jnp.square(target_t - self._q(state, batch.obs, batch.action)), distance

    def _q(self, state: PyTree, obs: Observation, action: jax.Array) -> jax.Array:
        """Returns the Q-value of one action for each observation."""
        field = getattr(self._algorithm, "critics_field", None)
        if field is None:
            critics = self._algorithm.weights(state)
        else:
            critics = state[field] if isinstance(state, dict) else getattr(state, field)
        if self._specs.action.discrete:
            return select_by_action(self._algorithm.action_values(critics, obs, None), action)
        return self._algorithm.action_values(critics, obs, action)


def _joined(parts: list[tuple[jax.Array, jax.Array]], transitions: int) -> list[np.ndarray]:
    """Joins each of a function's results over the slices, without the padding."""
    return [np.concatenate(arrays)[:transitions] for arrays in zip(*parts, strict=True)]
