"""Many updates in one jitted call, on donated state."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from headrace.learner.algorithm import Algorithm, Clock, Metrics
from headrace.learner.batches import to_batch
from headrace.messages import Block
from headrace.specs import Specs


class TrainState(NamedTuple):
    algorithm: Any
    key: jax.Array  # fixed; an update's own key is this one folded with its number
    updates: jax.Array


class Outcome(NamedTuple):
    """Arrays of their own, never part of the state, so the host may hold them while the state is donated."""

    weights: jax.Array
    priorities: jax.Array
    metrics: Metrics  # summed over the updates


class FusedUpdate:
    """The number of updates is an argument, so a short block costs neither a compilation nor wasted steps."""

    def __init__(self, algorithm: Algorithm, specs: Specs, frame_stack: int) -> None:
        self.compilations = 0
        self._algorithm = algorithm
        self._specs = specs
        self._frame_stack = frame_stack
        self.init = jax.jit(self._init)
        self.run = jax.jit(self._run, donate_argnums=0)

    def _init(self, key: jax.Array) -> TrainState:
        # Jitted: each output then has a buffer of its own, even if the algorithm returns one array twice.
        init_key, key = jax.random.split(key)
        return TrainState(self._algorithm.init(init_key), key, jnp.uint32(0))

    def _run(
        self, state: TrainState, batches: Block, count: Any, env_steps: Any, normaliser: Any
    ) -> tuple[TrainState, Outcome]:
        """Each array of `batches` is [updates, batch, ...]."""
        self.compilations += 1

        def update(index: Any, learned: Any) -> tuple[Any, jax.Array, Metrics]:
            rows = jax.tree.map(lambda array: array[index], batches)
            number = state.updates + index + 1
            batch = to_batch(rows, self._specs, self._frame_stack, normaliser)
            return self._algorithm.update(
                learned, batch, jax.random.fold_in(state.key, number), Clock(number, env_steps)
            )

        def step(index: Any, carry: Any) -> Any:
            learned, priorities, sums = carry
            learned, row_priorities, metrics = update(index, learned)
            return learned, priorities.at[index].set(row_priorities), jax.tree.map(jnp.add, sums, metrics)

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(update, jnp.uint32(0), state.algorithm)[2])
        start = state.algorithm, jnp.zeros_like(batches.reward), zeros
        learned, priorities, sums = jax.lax.fori_loop(jnp.uint32(0), count, step, start)
        leaves = jax.tree.leaves(self._algorithm.weights(learned))
        weights = jnp.concatenate([leaf.ravel() for leaf in leaves], dtype=jnp.float32)
        return TrainState(learned, state.key, state.updates + count), Outcome(weights, priorities.ravel(), sums)
