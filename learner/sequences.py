"""Turns a block's sequences into a batch of transitions for a recurrent agent, and their TD errors into priorities.

Kapturowski et al., 2019, "Recurrent Experience Replay in Distributed Reinforcement Learning" (R2D2).

    priority = 0.9 max_t |error_t| + 0.1 mean_t |error_t|
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from headrace.core.messages import Block, Sequences, TrainBatch
from headrace.core.specs import Specs
from headrace.learner.networks.recurrent import History, with_history
from headrace.learner.types import Observation

PRIORITY_MAX_SHARE = 0.9


def with_blank_sequences(block: Block, specs: Specs) -> Block:
    """Returns an empty block of transitions as an empty block of sequences."""
    memory = specs.memory
    assert memory

    def for_each_step(array: np.ndarray, steps: int = memory.length) -> np.ndarray:
        return np.zeros((0, steps, *array.shape[1:]), array.dtype)

    sequences = Sequences(
        length=np.zeros(0, np.int32),
        is_first=np.zeros((0, memory.observations), bool),
        prev_action=for_each_step(block.action, memory.observations),
        prev_reward=for_each_step(block.reward, memory.observations),
        state=np.zeros((0, memory.stored_size), np.float32),
    )
    return block._replace(
        shift=for_each_step(block.shift),
        action=for_each_step(block.action),
        reward=for_each_step(block.reward),
        discount=for_each_step(block.discount),
        extras=tuple(map(for_each_step, block.extras)),
        sequences=tuple(sequences),
    )


def to_transitions(block: Block, frames: Observation, specs: Specs, frame_stack: int) -> TrainBatch:
    """Returns one transition for each step of each sequence, with the history of its two observations.

    `frames` are the block's, after the observation filter. The entries that only fill up a short sequence get a weight
    of 0, and the others are scaled so that a weighted mean over the batch is a mean over the real steps.
    """
    memory = specs.memory
    assert memory
    sequences = Sequences(*block.sequences)
    num_sequences = len(sequences.length)

    def stacked(leaf: jax.Array) -> jax.Array:
        shifted = [leaf[:, age : age + memory.observations] for age in range(frame_stack)]
        return jnp.stack(shifted, axis=2)

    stacks = tuple(map(stacked, frames))
    history = History(
        obs=tuple(leaf.swapaxes(0, 1) for leaf in stacks),
        previous=_previous_inputs(sequences, specs).swapaxes(0, 1),
        state=jnp.asarray(sequences.state) if memory.stored_size else None,
        is_first=jnp.transpose(sequences.is_first),
    )

    def observation_at(steps: jax.Array) -> Observation:
        index = np.arange(num_sequences)[:, None], memory.burn_in + steps
        leaves = tuple(_as_rows(leaf[index]) for leaf in stacks)
        return with_history(leaves, history._replace(steps=steps))

    steps = jnp.arange(memory.length) % jnp.maximum(sequences.length, 1)[:, None]
    is_real = _is_real(sequences, memory.length)
    return TrainBatch(
        obs=observation_at(steps),
        action=specs.action.from_env(_as_rows(block.action)),
        reward=_as_rows(block.reward),
        discount=_as_rows(block.discount),
        next_obs=observation_at(steps + block.shift),
        weight=_as_rows(block.weight[:, None] * is_real / is_real.mean()),
        extras={name: _as_rows(values) for name, values in zip(specs.extra_fields, block.extras, strict=True)},
        is_demonstration=np.zeros(block.reward.size, bool),
    )


def sequence_priorities(priorities: jax.Array, block: Block) -> jax.Array:
    """Returns each sequence's priority, from those of the transitions that `to_transitions` made of it."""
    sequences = Sequences(*block.sequences)
    by_step = jnp.abs(priorities).reshape(block.reward.shape)
    by_step = jnp.where(_is_real(sequences, by_step.shape[1]), by_step, 0)
    mean = by_step.sum(axis=1) / sequences.length
    return PRIORITY_MAX_SHARE * by_step.max(axis=1) + (1 - PRIORITY_MAX_SHARE) * mean


def _previous_inputs(sequences: Sequences, specs: Specs) -> jax.Array:
    """Returns the action and reward before each observation, [sequences, time, values]. An episode starts with none."""
    assert specs.memory
    actions = _as_rows(sequences.prev_action)
    parts = specs.memory.previous_inputs(specs.action, actions, _as_rows(sequences.prev_reward), jnp)
    values = jnp.concatenate([jnp.zeros((len(actions), 0)), *parts], axis=1)
    values = values.reshape(*sequences.is_first.shape, values.shape[1])
    return jnp.where(sequences.is_first[..., None], 0, values)


def _is_real(sequences: Sequences, length: int) -> jax.Array:
    return jnp.arange(length) < sequences.length[:, None]


def _as_rows(array: Any) -> jax.Array:
    """Joins the axes of sequences and of time."""
    return array.reshape(-1, *array.shape[2:])
