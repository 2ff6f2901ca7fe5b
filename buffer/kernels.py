"""The table's inner loops, compiled with Numba. They link records into episodes, and read transitions out of them.

`table.py` defines record, slot, stream, row and window. A row packs its window as `last slot << LENGTH_BITS | length`.
This is a row of length 3, with a frame stack of 2:

    record     A  <-  B  <-  C  <-  D  <-  E      each record's `back` is the distance to the one before it
    window                   C      D      E      the reward is that of C + gamma * D + gamma ** 2 * E
    action                   C                    a record holds the action that led to its observation
    obs        A      B
    next_obs                        D      E

Records point backwards only, so a window can cross from one chunk to the next without any full chunk changing.
Chunks are read by address, which keeps the cost independent of their number and of the observation's dtype.
"""

import numpy as np
from numba import njit

from headrace.buffer.addresses import CACHE_LINE, float32_at, memcpy, prefetch, uint8_at, uint32_at
from headrace.buffer.chunks import LogView
from headrace.buffer.compiling import kernel
from headrace.buffer.contents import LENGTH_BITS, LENGTH_MASK
from headrace.core.specs import START_AFTER_LOST_STEP, StepType

NO_EPISODE = -1  # Fills the recent slots of a stream that is between two episodes.

_START = int(StepType.START)
_STEP = int(StepType.STEP)
_TERMINATED = int(StepType.TERMINATED)

# The byte offsets of the first three fields of `Specs.record`.
_REWARD_OFFSET = 0
_BACK_OFFSET = 4
_STEP_TYPE_OFFSET = 8

_PREFETCH_DISTANCE = 8  # The number of rows between the prefetch of a record and its use.
_MAX_PREFETCH_BYTES = 3 * CACHE_LINE


@kernel
def link(
    step_types: np.ndarray,
    streams: np.ndarray,
    first_slot: int,
    length: int,
    stride: int,
    recent_slots: np.ndarray,
    pending_steps: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, int]:
    """Links each new record to the previous one of its stream, and forms the rows whose windows are now complete.

    `length` and `stride` are those of `ItemSpec`. The records will lie in the slots from `first_slot` on. Two arrays
    carry each stream's state from call to call, and are updated in place: `recent_slots[stream]` has its latest slots,
    newest first, and `pending_steps[stream]` counts its steps that have no row yet.

    Returns each record's `back`, the new rows, and the number of steps that get no row: those whose observation the
    env lost, and the pending steps of a stream that started a new episode without ending the old one.
    """
    back = np.zeros(len(step_types), np.uint32)
    rows = np.empty(len(step_types) + pending_steps.sum(), np.int64)
    num_rows = 0
    dropped = 0
    num_recent = recent_slots.shape[1]
    for i in range(len(step_types)):
        stream = streams[i]
        slot = first_slot + i
        if step_types[i] == START_AFTER_LOST_STEP:
            # The old episode's pending windows end at its last record, which is the lost step's own observation.
            while pending_steps[stream] > 0:
                rows[num_rows] = recent_slots[stream, 0] << LENGTH_BITS | pending_steps[stream]
                num_rows += 1
                pending_steps[stream] = max(0, pending_steps[stream] - stride)
            dropped += 1
        if step_types[i] == _START or step_types[i] == START_AFTER_LOST_STEP:
            dropped += pending_steps[stream]
            pending_steps[stream] = 0
            for age in range(num_recent):
                recent_slots[stream, age] = slot
            continue
        if recent_slots[stream, 0] == NO_EPISODE:
            raise ValueError("a step arrived before its episode's first observation")
        back[i] = slot - recent_slots[stream, 0]

        if step_types[i] == _STEP:
            for age in range(num_recent - 1, 0, -1):
                recent_slots[stream, age] = recent_slots[stream, age - 1]
            recent_slots[stream, 0] = slot
            max_pending = length - 1
        else:
            # The episode is over, so every pending step gets its row now, even if its window is short.
            for age in range(num_recent):
                recent_slots[stream, age] = NO_EPISODE
            max_pending = 0

        pending_steps[stream] += 1
        while pending_steps[stream] > max_pending:
            # The window runs from the oldest pending step to this record.
            rows[num_rows] = slot << LENGTH_BITS | pending_steps[stream]
            num_rows += 1
            pending_steps[stream] = max(0, pending_steps[stream] - stride)
    return back, rows[:num_rows], dropped


@kernel
def mark_readers(rows: np.ndarray, first_id: int, lookback: int, log: LogView, last_reader: np.ndarray) -> None:
    """Writes into `last_reader`, for each chunk that these rows read, the id of the newest row that does.

    A chunk can be freed once that row is evicted. This also checks that the rows read only stored chunks, which the
    other kernels rely on.
    """
    addresses, first_chunk, chunk_records, _ = log
    for i in range(len(rows)):
        slot = rows[i] >> LENGTH_BITS
        length = rows[i] & LENGTH_MASK
        for _age in range(length + lookback):
            chunk = _chunk_of(slot, chunk_records) - first_chunk
            if slot < 0 or chunk < 0 or chunk >= len(addresses) or addresses[chunk] == 0:
                raise ValueError("a transition points outside the stored chunks")
            last_reader[chunk] = first_id + i
            slot = _previous_slot(slot, log)


@kernel
def shorten(rows: np.ndarray, max_lengths: np.ndarray, log: LogView) -> None:
    """Cuts each row's window, in place, to at most its entry of `max_lengths`. The window keeps its first step."""
    for i in range(len(rows)):
        slot = rows[i] >> LENGTH_BITS
        length = rows[i] & LENGTH_MASK
        for _ in range(length - max_lengths[i]):
            slot = _previous_slot(slot, log)
        rows[i] = slot << LENGTH_BITS | min(length, max_lengths[i])


@kernel
def walk(rows: np.ndarray, gamma: float, frame_stack: int, frames_per_row: int, log: LogView) -> tuple[np.ndarray, ...]:
    """Walks back through each row's records, to find its frames and action and to sum its n-step reward.

    Returns five arrays, each with one entry for each row:

    - the addresses of the records of its frames, oldest first. A frame that is in both stacks is listed once;
    - the address of the record that holds its action;
    - its shift: `obs` is the first `frame_stack` frames, and `next_obs` is as many from this index on;
    - its reward, which is the discounted sum over its window;
    - its discount, which is `gamma ** length`, or 0 if the window ends in a terminal state.
    """
    frame_addresses = np.empty((len(rows), frames_per_row), np.int64)
    action_addresses = np.empty(len(rows), np.int64)
    shifts = np.empty(len(rows), np.uint8)
    rewards = np.empty(len(rows), np.float32)
    discounts = np.empty(len(rows), np.float32)
    for i in range(len(rows)):
        if i + 2 * _PREFETCH_DISTANCE < len(rows):
            # This takes two stages, since a row's last record must be in the cache to find the one before it.
            later_slot = rows[i + 2 * _PREFETCH_DISTANCE] >> LENGTH_BITS
            sooner_slot = rows[i + _PREFETCH_DISTANCE] >> LENGTH_BITS
            _prefetch_record(later_slot, log)
            _prefetch_record(_previous_slot(sooner_slot, log), log)

        slot = rows[i] >> LENGTH_BITS
        length = rows[i] & LENGTH_MASK
        shift = min(length, frame_stack)
        reward = 0.0
        discount = 1.0
        for age in range(length + frame_stack):  # The window's last record has age 0.
            address = _address(slot, log)
            if age == 0:
                if uint8_at(address + _STEP_TYPE_OFFSET) == _TERMINATED:
                    discount = 0.0
                # A short window leaves some frames unused. They are copied too, so they need a valid address.
                for unused in range(shift + frame_stack, frames_per_row):
                    frame_addresses[i, unused] = address
            if age < length:
                # The record is a step of the window, and may be a frame of `next_obs`.
                reward = float32_at(address + _REWARD_OFFSET) + gamma * reward
                discount *= gamma
                action_addresses[i] = address  # The window's first step is the last to write this.
                if age < frame_stack:
                    frame_addresses[i, shift + frame_stack - 1 - age] = address
            else:
                # The record comes before the window, and is a frame of `obs`.
                frame_addresses[i, frame_stack - 1 - (age - length)] = address
            if age + 1 < length + frame_stack:
                # An episode's first record has a `back` of 0, which repeats it to fill the stack.
                slot -= uint32_at(address + _BACK_OFFSET)
        shifts[i] = shift
        rewards[i] = reward
        discounts[i] = discount
    return frame_addresses, action_addresses, shifts, rewards, discounts


@kernel
def walk_sequences(rows: np.ndarray, lookback: int, frames_per_row: int, log: LogView) -> np.ndarray:
    """Returns the addresses of each row's records, oldest first: `lookback` before its window, and then the window's.

    An episode's first record is repeated where they would reach back further, and a short window's last is repeated.
    """
    addresses = np.empty((len(rows), frames_per_row), np.int64)
    for i in range(len(rows)):
        slot = rows[i] >> LENGTH_BITS
        last = lookback + (rows[i] & LENGTH_MASK) - 1
        for position in range(frames_per_row - 1, -1, -1):
            if position < last:
                slot = _previous_slot(slot, log)
            addresses[i, position] = _address(slot, log)
    return addresses


@kernel
def copy_field(record_addresses: np.ndarray, offset: int, size: int, target: int) -> None:
    """Copies the `size` bytes at `offset` in each record to consecutive memory, starting at the address `target`."""
    for i in range(len(record_addresses)):
        if i + 2 * _PREFETCH_DISTANCE < len(record_addresses):
            prefetch(record_addresses[i + 2 * _PREFETCH_DISTANCE] + offset)
        memcpy(target + i * size, record_addresses[i] + offset, size)


@njit(inline="always")
def _chunk_of(slot: int, chunk_records: int) -> int:
    """Returns `slot // chunk_records`. Dividing floats is several times faster, and exact for slots below 2**53."""
    return int(np.float64(slot) / np.float64(chunk_records))


@njit(inline="always")
def _address(slot: int, log: LogView) -> int:
    """Returns the memory address of the record in this slot."""
    addresses, first_chunk, chunk_records, record_bytes = log
    chunk = _chunk_of(slot, chunk_records)
    return addresses[chunk - first_chunk] + (slot - chunk * chunk_records) * record_bytes


@njit(inline="always")
def _previous_slot(slot: int, log: LogView) -> int:
    """Returns the slot of the previous record of the same episode, or the same slot for an episode's first."""
    return slot - uint32_at(_address(slot, log) + _BACK_OFFSET)


@njit(inline="always")
def _prefetch_record(slot: int, log: LogView) -> None:
    """Starts to load the first few cache lines of a record."""
    address = _address(slot, log)
    record_bytes = log[3]
    for offset in range(0, min(record_bytes, _MAX_PREFETCH_BYTES) + CACHE_LINE - 1, CACHE_LINE):
        prefetch(address + offset)
