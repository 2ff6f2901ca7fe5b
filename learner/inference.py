"""An algorithm's policy on the CPU, for runners and for saved policies alike."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import numpy as np

from headrace.configs.schema import Settings
from headrace.learner.algorithm import build_algorithm
from headrace.learner.batches import blank_normaliser, for_device, normalised, padded, to_batch
from headrace.learner.trees import from_arrays
from headrace.messages import Block, Published, Weights
from headrace.specs import Specs

PRIORITY_ROWS = 64  # rows to a call: one size, so one compilation


def weight_shapes(settings: Settings, specs: Specs) -> Any:
    algorithm = build_algorithm(settings, specs)
    return jax.eval_shape(lambda key: algorithm.weights(algorithm.init(key)), jax.ShapeDtypeStruct((2,), np.uint32))


class Inference:
    def __init__(self, settings: Settings, specs: Specs, seed: int = 0) -> None:
        algorithm = build_algorithm(settings, specs)
        self._specs = specs
        self._cpu = jax.local_devices(backend="cpu")[0]
        self._key = np.array([seed, 0], np.uint32)
        self._shapes = weight_shapes(settings, specs)
        self._weights: list[jax.Array] = []
        # Weights are passed as a list: walking their tree on every call would cost more than a small network.
        rebuild = partial(jax.tree.unflatten, jax.tree.structure(self._shapes))

        def act(weights: list[jax.Array], normaliser: Any, obs: Any, key: Any) -> jax.Array:
            return algorithm.act(rebuild(weights), normalised(obs, normaliser, specs), key)

        def priorities(weights: list[jax.Array], normaliser: Any, block: Block) -> jax.Array:
            return algorithm.priorities(rebuild(weights), to_batch(block, specs, settings.frame_stack, normaliser))

        self._act, self._priorities = jax.jit(act), jax.jit(priorities)
        self.load_normaliser(blank_normaliser(settings, specs))
        self.load_vector(np.zeros(sum(leaf.size for leaf in jax.tree.leaves(self._shapes)), np.float32))

    def load_vector(self, vector: np.ndarray) -> None:
        """Take weights as the learner publishes them."""
        shapes = jax.tree.leaves(self._shapes)
        parts = np.split(vector, np.cumsum([leaf.size for leaf in shapes])[:-1])
        self._load([part.reshape(leaf.shape).astype(leaf.dtype) for part, leaf in zip(parts, shapes, strict=True)])

    def load_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """Take weights as a checkpoint holds them."""
        self._load(jax.tree.leaves(from_arrays(self._shapes, arrays)))

    def published(self) -> Published:
        vector = np.concatenate([np.ravel(leaf) for leaf in self._weights], dtype=np.float32)
        return Published(Weights(0, vector), jax.device_get(self._normaliser))

    def load_normaliser(self, normaliser: np.ndarray | None) -> None:
        self._normaliser = jax.device_put(normaliser, self._cpu)

    def act(self, obs: Sequence[np.ndarray], sample: bool) -> np.ndarray:
        """The agent's actions for leaves of [batch, frame stack, ...]."""
        if sample:
            # A key is any two words, and keys that differ give independent streams.
            self._key += np.array([0, 1], np.uint32)
        return np.asarray(self._act(self._weights, self._normaliser, tuple(obs), self._key if sample else None))

    def priorities(self, block: Block) -> np.ndarray:
        rows = len(block.id)
        block = padded(for_device(block, self._specs), -(-max(rows, 1) // PRIORITY_ROWS) * PRIORITY_ROWS)
        parts = [
            self._priorities(self._weights, self._normaliser, _rows(block, start))
            for start in range(0, len(block.shift), PRIORITY_ROWS)
        ]
        return np.concatenate(parts)[:rows]

    def _load(self, leaves: list[np.ndarray]) -> None:
        self._weights = jax.device_put(leaves, self._cpu)


def _rows(block: Block, start: int) -> Any:
    return jax.tree.map(lambda array: array[start : start + PRIORITY_ROWS], block)
