"""Turns blocks, as the replay sends them, into the batches that algorithms see."""

import math
import mmap
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from headrace.configs.schema.common import Settings
from headrace.core.messages import Block, TrainBatch
from headrace.core.running_stats import RunningMeanStd
from headrace.core.specs import Specs
from headrace.learner.sequences import to_transitions, with_blank_sequences
from headrace.learner.types import Observation

# Normalised values are clipped to this, so that one that was nearly constant so far cannot swamp the others.
MAX_STANDARD_DEVIATIONS = 10.0
# A smaller array takes less time to fill and to copy than to map.
MIN_MAPPED_BYTES = 1 << 22

# The observation filter, [2, elements]: the mean of each filtered element, and the factor that scales it.
Normaliser: TypeAlias = np.ndarray | jax.Array


def for_device(block: Block, specs: Specs) -> Block:
    """Returns the block without its ids, which stay on the host, and in dtypes that JAX takes without converting."""
    leaves = zip(specs.leaves, block.frames, strict=True)
    frames = tuple(array.astype(leaf.device_dtype, copy=False) for leaf, array in leaves)
    return block._replace(frames=frames, id=None)  # type: ignore[arg-type]


def padded(block: Block, rows: int) -> Block:
    """Returns the block padded with zeros to `rows` transitions, so that one compilation serves blocks of all sizes."""

    def pad(array: np.ndarray) -> np.ndarray:
        if len(array) == rows:
            return array
        longer = _zeros((rows, *array.shape[1:]), array.dtype)
        longer[: len(array)] = array
        return longer

    return jax.tree.map(pad, block)


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Returns zeros, in new pages of memory if there are many.

    The system provides a page only when it is first used, so padding then costs nothing. And XLA on a CPU reads the
    array in place, whereas it copies one that is not aligned to 64 bytes.
    """
    size = math.prod(shape) * dtype.itemsize
    if size < MIN_MAPPED_BYTES:
        return np.zeros(shape, dtype)
    return np.ndarray(shape, dtype, buffer=mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))


def blank_block(specs: Specs, frames_per_row: int) -> Block:
    """Returns a block of no transitions, with the dtypes and trailing shapes of a real one."""
    no_floats = np.zeros(0, np.float32)
    block = Block(
        frames=tuple(np.zeros((0, frames_per_row, *leaf.shape), leaf.dtype) for leaf in specs.leaves),
        shift=np.zeros(0, np.uint8),
        action=np.zeros((0, *specs.action.shape), specs.action.stored_dtype),
        reward=no_floats,
        discount=no_floats,
        weight=no_floats,
        id=np.zeros(0, np.int64),
        extras=tuple(np.zeros((0, *shape), np.float32) for _, shape in specs.extras),
    )
    return with_blank_sequences(block, specs) if specs.memory else block


def blank_normaliser(settings: Settings, specs: Specs) -> np.ndarray | None:
    """Returns the observation filter as it is before any observation, or None if the run has no filter."""
    if settings.observation_filter != "MeanStdFilter":
        return None
    return RunningMeanStd.none(specs).normaliser(specs)


def normalised(obs: Sequence[Any], normaliser: Normaliser | None, specs: Specs) -> Observation:
    """Applies the observation filter. The learner, the env runners and saved policies all use this one function."""
    if normaliser is None:
        return tuple(obs)
    leaves = list(obs)
    start = 0
    for index in specs.filtered:
        shape = specs.leaves[index].shape
        end = start + math.prod(shape)
        mean = normaliser[:1, start:end].reshape(shape)
        factor = normaliser[1:, start:end].reshape(shape)
        leaves[index] = jnp.clip((leaves[index] - mean) * factor, -MAX_STANDARD_DEVIATIONS, MAX_STANDARD_DEVIATIONS)
        start = end
    return tuple(leaves)


def to_batch(block: Block, specs: Specs, frame_stack: int, normaliser: Normaliser | None = None) -> TrainBatch:
    """Filters and stacks a block's frames, and converts its actions from the env's terms to the agent's.

    It is traced into the update, so the work is done on the device and each frame is transferred only once.
    """

    def next_stack(frames: jax.Array) -> jax.Array:
        if frames.shape[1] == frame_stack + 1:
            return frames[:, 1:]
        # With n-step returns, each transition's next stack starts at an offset of its own.
        slice_each = jax.vmap(lambda row, shift: jax.lax.dynamic_slice_in_dim(row, shift, frame_stack))
        return slice_each(frames, block.shift.astype(jnp.int32))

    leaves = normalised(block.frames, normaliser, specs)
    if specs.memory:
        return to_transitions(block, leaves, specs, frame_stack)
    obs = tuple(frames[:, :frame_stack] for frames in leaves)
    next_obs = tuple(next_stack(jnp.asarray(frames)) for frames in leaves)
    return TrainBatch(
        obs=obs,
        action=specs.action.from_env(block.action),
        reward=block.reward,
        discount=block.discount,
        next_obs=next_obs,
        weight=block.weight,
        extras=dict(zip(specs.extra_fields, block.extras, strict=True)),
        is_demonstration=np.zeros(len(block.reward), bool),
    )
