"""Runs an algorithm's policy on the CPU, for env runners and for saved policies alike."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import Any, cast

import jax
import numpy as np

from headrace.actors.policy.acting import observation_of, policy_output
from headrace.actors.policy.numpy_policy import MAX_NUMPY_PRODUCTS, NumpyInference
from headrace.actors.policy.translation import UnsupportedInNumpy, check_translation, translate
from headrace.configs.schema.common import Settings
from headrace.core.imports import sparing_the_gpu
from headrace.core.messages import Block, PolicySnapshot, Weights
from headrace.core.specs import LeafSpec, Specs
from headrace.learner.algorithms.base import build_algorithm
from headrace.learner.batches import blank_normaliser, for_device, padded, to_batch
from headrace.learner.compiling import cpu_convolution_options
from headrace.learner.devices import inference_device
from headrace.learner.trees import from_arrays
from headrace.learner.types import PRNGKey, PyTree

# Priorities are computed for this many transitions at a time, so that they are compiled for one size only.
PRIORITY_BATCH_SIZE = 64
# A `NumpyPolicy` must act as XLA does on this many random inputs.
NUMPY_CHECK_TRIALS = 16


def weight_shapes(settings: Settings, specs: Specs) -> PyTree:
    """Returns the tree of the policy's weights with only their shapes and dtypes, without initialising a network."""
    algorithm = build_algorithm(settings, specs)
    key_shape = jax.ShapeDtypeStruct((2,), np.uint32)
    return jax.eval_shape(lambda key: algorithm.weights(algorithm.init(key)), key_shape)


class Inference(NumpyInference):
    """Holds a policy's weights and normaliser, and computes actions, annotations and initial priorities from them.

    A small policy acts through a `NumpyPolicy`, if that agrees with XLA. The rest is jitted.
    """

    @sparing_the_gpu()
    def __init__(self, settings: Settings, specs: Specs, seed: int = 0, envs: int = 1, samples: bool = False) -> None:
        """Builds a policy with zero weights, which acts on `envs` observations at a time.

        With `samples` it samples its actions, and otherwise it is greedy.
        """
        algorithm = build_algorithm(settings, specs)
        self._specs = specs
        self._samples = samples
        self._shapes = weight_shapes(settings, specs)
        zeros = [np.zeros(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(self._shapes)]
        super().__init__(zeros, blank_normaliser(settings, specs), numpy_policy=None, seed=seed)
        # The weights are passed as a list: walking their tree on every call would cost more than a small network.
        rebuild = partial(jax.tree.unflatten, jax.tree.structure(self._shapes))
        num_weights = len(self._weights)

        def unpack(fixed: list[Any]) -> tuple[PyTree, jax.Array | None]:
            normaliser = fixed[num_weights] if len(fixed) > num_weights else None
            return rebuild(fixed[:num_weights]), normaliser

        def act(fixed: list[Any], obs: Sequence[Any], key: PRNGKey | None = None) -> jax.Array:
            weights, normaliser = unpack(fixed)
            return policy_output(algorithm, weights, observation_of(obs, normaliser, specs), key, specs)

        def priorities(fixed: list[Any], block: Block) -> jax.Array:
            weights, normaliser = unpack(fixed)
            return algorithm.priorities(weights, to_batch(block, specs, settings.frame_stack, normaliser))

        def annotate(fixed: list[Any], obs: Sequence[Any], action: jax.Array, key: PRNGKey) -> dict[str, jax.Array]:
            weights, normaliser = unpack(fixed)
            return cast(Any, algorithm).annotate(weights, observation_of(obs, normaliser, specs), action, key)

        self.annotates = hasattr(algorithm, "annotate")
        self._functions: dict[str, Callable[..., Any]] = {"act": act, "priorities": priorities, "annotate": annotate}
        if envs * sum(leaf.size for leaf in self._weights) <= MAX_NUMPY_PRODUCTS:
            obs = [np.zeros((envs, settings.frame_stack, *leaf.shape), leaf.device_dtype) for leaf in specs.leaves]
            if specs.memory:
                obs.append(np.zeros((envs, specs.memory.carry_size(specs.action)), np.float32))
            with suppress(UnsupportedInNumpy):
                numpy_policy = translate(act, self._fixed(), obs, samples)
                check_translation(numpy_policy, act, samples, self._trials(obs), _cpu())
                self.numpy_policy = numpy_policy
        self._changed()

    def without_jax(self) -> NumpyInference | None:
        """Returns the same policy for a process that has no JAX, or None if acting needs JAX."""
        if self.numpy_policy is None or self.annotates:
            return None
        return NumpyInference(self._weights, self._normaliser, self.numpy_policy, seed=0)

    def seed_noise(self, seed: int) -> None:
        super().seed_noise(seed)
        self._key = np.array([seed, 0], np.uint32)

    def load_arrays(self, arrays: dict[str, np.ndarray]) -> None:
        """Loads weights from the named arrays of a checkpoint."""
        self._weights = jax.tree.leaves(from_arrays(self._shapes, arrays))
        self._changed()

    def policy_snapshot(self) -> PolicySnapshot:
        vector = np.concatenate([leaf.ravel() for leaf in self._weights], dtype=np.float32)
        return PolicySnapshot(Weights(0, vector), self._normaliser)

    def act(self, obs: Sequence[np.ndarray]) -> np.ndarray:
        if self.numpy_policy:
            return super().act(obs)
        key = self._next_key() if self._samples else None
        return np.asarray(self._jitted["act"](self._on_cpu, tuple(obs), key))

    def annotate(self, obs: Sequence[np.ndarray], actions: np.ndarray) -> dict[str, np.ndarray]:
        """Returns the algorithm's extra fields for the actions that were really taken, in the agent's units."""
        if not self.annotates:
            return {}
        actions = actions.astype(np.int32 if self._specs.action.discrete else np.float32)
        return jax.device_get(self._jitted["annotate"](self._on_cpu, tuple(obs), actions, self._next_key()))

    def greedy(self, obs: Sequence[jax.Array]) -> jax.Array:
        """Computes the greedy `policy_output` from the current weights in plain JAX, so that a caller can trace it."""
        return self._functions["act"](self._fixed(), obs)

    def priorities(self, block: Block) -> np.ndarray:
        """Returns the priority of each transition in a block, by the current weights."""
        transitions = len(block.id)
        padded_size = math.ceil(max(transitions, 1) / PRIORITY_BATCH_SIZE) * PRIORITY_BATCH_SIZE
        block = padded(for_device(block, self._specs), padded_size)
        parts = [
            self._jitted["priorities"](self._on_cpu, _priority_batch(block, start))
            for start in range(0, len(block.shift), PRIORITY_BATCH_SIZE)
        ]
        return np.concatenate(parts)[:transitions]

    def _trials(self, obs: list[np.ndarray]) -> Iterator[tuple[list[np.ndarray], list[np.ndarray]]]:
        """Yields random weights and observations, scaled so that activations do not saturate."""
        rng = np.random.default_rng(0)
        for trial in range(NUMPY_CHECK_TRIALS):
            if trial % 4 == 0:  # new weights take longer to generate than new observations
                fixed = [_random_weights(rng, like) for like in self._fixed()]
            frames = [_random_frames(rng, leaf, like) for leaf, like in zip(self._specs.leaves, obs, strict=False)]
            carry = [_random_weights(rng, like) for like in obs[len(frames) :]]
            yield fixed, frames + carry

    def _next_key(self) -> np.ndarray:
        # A key is any two words, and keys that differ give independent streams.
        self._key = self._key + np.array([0, 1], np.uint32)
        return self._key

    @cached_property
    def _jitted(self) -> dict[str, Callable[..., Any]]:
        """The jitted functions, by name. They are made on first use, since a `NumpyPolicy` may do all the work."""
        options = cpu_convolution_options() if any(leaf.image_axes for leaf in self._specs.leaves) else None
        return {name: jax.jit(each, compiler_options=options) for name, each in self._functions.items()}

    @cached_property
    def _on_cpu(self) -> list[jax.Array]:
        return jax.device_put(self._fixed(), _cpu())

    def _changed(self) -> None:
        self.__dict__.pop("_on_cpu", None)
        super()._changed()


@sparing_the_gpu()
def _cpu() -> jax.Device:
    return inference_device()


def _random_weights(rng: np.random.Generator, like: np.ndarray) -> np.ndarray:
    values = rng.standard_normal(like.shape, np.float32)
    if like.ndim > 1 and like.size:
        return np.asarray(values * like.shape[0] ** -0.5, like.dtype)
    # A vector may hold variances. Negative ones would make both results NaN, and so hide any difference.
    return np.asarray(0.1 * np.abs(values), like.dtype)


def _random_frames(rng: np.random.Generator, leaf: LeafSpec, like: np.ndarray) -> np.ndarray:
    values: np.ndarray
    if leaf.classes:
        values = rng.integers(leaf.classes, size=(*like.shape[:2], len(leaf.classes))) + leaf.starts
    elif leaf.numpy_dtype.kind == "f":
        values = rng.normal(size=like.shape) * (rng.random(like.shape) < 0.75)  # with zeros, as a mask has
    else:
        values = rng.integers(round(1 / leaf.scale) + 1, size=like.shape)
    return values.reshape(like.shape).astype(like.dtype)


def _priority_batch(block: Block, start: int) -> Block:
    return jax.tree.map(lambda array: array[start : start + PRIORITY_BATCH_SIZE], block)
