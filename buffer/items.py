"""Says what a table's rows stand for: n-step transitions, or sequences for a recurrent agent.

Either kind is a window of an episode's steps, and `Layout.item` says when one is complete and how far back it reads.
The functions here gather the records of such windows into a block. `table.py` defines the terms.
"""

import numpy as np

from headrace.buffer import kernels
from headrace.buffer.chunks import LogView
from headrace.buffer.contents import LENGTH_MASK
from headrace.buffer.goals import relabel
from headrace.buffer.layout import Layout
from headrace.core.messages import Block, Sequences
from headrace.core.specs import StepType

XLA_ALIGNMENT = 64  # JAX on a CPU uses an array without copying it if its address is a multiple of this.


def gather_transitions(
    layout: Layout,
    log: LogView,
    rows: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    goal_rng: np.random.Generator | None,
) -> Block:
    """Builds the n-step transitions of these rows from their records. With `goal_rng`, most get a hindsight goal."""
    frame_addresses, action_addresses, shifts, rewards, discounts = kernels.walk(
        rows, float(layout.gamma), layout.frame_stack, layout.frames_per_row, log
    )
    block = Block(
        frames=tuple(_copy_field(layout, name, frame_addresses) for name in layout.specs.obs_fields),
        shift=shifts,
        action=_copy_field(layout, "action", action_addresses),
        reward=rewards,
        discount=discounts,
        weight=weights,
        id=ids,
        extras=tuple(_copy_field(layout, name, action_addresses) for name in layout.specs.extra_fields.values()),
    )
    if goal_rng:
        relabel(block, action_addresses, layout, goal_rng)
    return block


def gather_sequences(
    layout: Layout,
    log: LogView,
    rows: np.ndarray,
    ids: np.ndarray,
    weights: np.ndarray,
    states: np.ndarray,
    n_steps: np.ndarray | int,
) -> Block:
    """Builds the sequences of these rows, each with an n-step transition for every step that is learned from.

    `states` has the rows' stored recurrent states. `n_steps` is one n for all, or a column with one for each row. A
    window is cut at its sequence's end. A short sequence is filled up by going through its own steps again, so that
    every entry is a real transition.
    """
    memory = layout.specs.memory
    assert memory
    frame_addresses = kernels.walk_sequences(rows, layout.item.lookback, layout.frames_per_row, log)
    # These are the records of the observations that the network is unrolled over.
    addresses = frame_addresses[:, layout.frame_stack - 1 :].copy()
    step_types = _copy_field(layout, "kind", addresses)
    rewards = _copy_field(layout, "reward", addresses)

    lengths = (rows & LENGTH_MASK)[:, None]
    steps = np.arange(memory.length) % lengths
    window_lengths = np.minimum(n_steps, lengths - steps)
    # A step's action and reward are in the record of the observation that they led to.
    first_records = memory.burn_in + steps + 1
    last_records = first_records + window_lengths - 1
    n_step_rewards = np.zeros(steps.shape)
    for age in range(layout.n_step):
        reward = np.take_along_axis(rewards, np.minimum(first_records + age, last_records), axis=1)
        n_step_rewards += np.where(age < window_lengths, layout.gamma**age * reward, 0)
    is_terminal = np.take_along_axis(step_types, last_records, axis=1) == StepType.TERMINATED
    action_addresses = np.take_along_axis(addresses, first_records, axis=1)

    sequences = Sequences(
        length=lengths[:, 0].astype(np.int32),
        is_first=step_types == StepType.START,
        prev_action=_copy_field(layout, "action", addresses),
        prev_reward=rewards,
        state=states,
    )
    return Block(
        frames=tuple(_copy_field(layout, name, frame_addresses) for name in layout.specs.obs_fields),
        shift=window_lengths.astype(np.uint8),
        action=_copy_field(layout, "action", action_addresses),
        reward=n_step_rewards.astype(np.float32),
        discount=np.where(is_terminal, 0, layout.gamma**window_lengths).astype(np.float32),
        weight=weights,
        id=ids,
        extras=tuple(_copy_field(layout, name, action_addresses) for name in layout.specs.extra_fields.values()),
        sequences=tuple(sequences),
    )


def _copy_field(layout: Layout, name: str, record_addresses: np.ndarray) -> np.ndarray:
    """Returns one field of the records at these addresses, as a new array that is aligned for JAX."""
    dtype, offset = layout.specs.record.fields[name][:2]  # type: ignore[index]
    nbytes = record_addresses.size * dtype.itemsize
    memory = np.empty(nbytes + XLA_ALIGNMENT, np.uint8)
    address = memory.ctypes.data
    padding = -address % XLA_ALIGNMENT
    kernels.copy_field(record_addresses.reshape(-1), offset, dtype.itemsize, address + padding)
    return memory[padding : padding + nbytes].view(dtype.base).reshape(record_addresses.shape + dtype.shape)
