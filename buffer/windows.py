"""Compiled code that links records into episodes and reads n-step windows and frame stacks out of them.

A row is one int64: the slot of its window's last record, and in the low byte the window's length.
Records point backwards only, so a window crosses chunk edges without any sealed chunk changing.
Chunks are read by address, which keeps the cost independent of their number and of the observation's type.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from headrace.buffer.contents import LENGTH_BITS
from headrace.specs import Kind

CLOSED = -1  # in a stream's history: no episode is under way
_START, _STEP, _TERMINATED = int(Kind.START), int(Kind.STEP), int(Kind.TERMINATED)
_REWARD_AT, _BACK_AT, _KIND_AT = 0, 4, 8  # the header of `Specs.record`


def _loader(dtype: Any) -> Any:
    def load(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            loaded = context.get_value_type(dtype)
            return builder.load(builder.inttoptr(args[0], loaded.as_pointer()), align=1)

        return dtype(types.int64), generate

    return intrinsic(load)


_float32_at, _uint32_at, _uint8_at = _loader(types.float32), _loader(types.uint32), _loader(types.uint8)


@intrinsic
def _memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        to, since = (builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in args[:2])
        cgutils.raw_memcpy(builder, to, since, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@njit(cache=True, nogil=True)
def link(
    kinds: np.ndarray, streams: np.ndarray, first_slot: int, n_step: int, history: np.ndarray, owed: np.ndarray
) -> tuple[np.ndarray, np.ndarray, int]:
    """Follow each stream through new records. Returns their `back`, the rows completed, and those lost.

    `history[s]` is stream s's latest slots, newest first. `owed[s]` counts its steps that have no row yet.
    """
    back = np.zeros(len(kinds), np.uint32)
    rows = np.empty(len(kinds) + owed.sum(), np.int64)
    count = lost = 0
    for i in range(len(kinds)):
        stream, slot = streams[i], first_slot + i
        if kinds[i] == _START:
            lost += owed[stream]
            owed[stream] = 0
            for age in range(history.shape[1]):
                history[stream, age] = slot
            continue
        if history[stream, 0] == CLOSED:
            raise ValueError("a step arrived before its episode's first observation")
        back[i] = slot - history[stream, 0]
        for age in range(history.shape[1] - 1, -1, -1):
            history[stream, age] = CLOSED if kinds[i] != _STEP else history[stream, age - 1] if age else slot
        owed[stream] += 1
        while owed[stream] > (n_step - 1 if kinds[i] == _STEP else 0):
            rows[count] = slot << LENGTH_BITS | owed[stream]
            count += 1
            owed[stream] -= 1
    return back, rows[:count], lost


@njit(cache=True, nogil=True)
def mark_readers(rows: np.ndarray, first_id: int, stack: int, log: Any, last_reader: np.ndarray) -> None:
    """Note, for every chunk that these rows read, the newest of them that does."""
    addresses, first_chunk, chunk_records, record_bytes = log
    for i in range(len(rows)):
        slot = rows[i] >> LENGTH_BITS
        for _ in range((rows[i] & 0xFF) + stack):
            chunk = slot // chunk_records - first_chunk
            if chunk < 0 or chunk >= len(addresses) or addresses[chunk] == 0:
                raise ValueError("a row points outside the stored chunks")
            last_reader[chunk] = first_id + i
            slot -= _uint32_at(addresses[chunk] + slot % chunk_records * record_bytes + _BACK_AT)


@njit(cache=True, nogil=True)
def shorten(rows: np.ndarray, lengths: np.ndarray, log: Any) -> None:
    """Cut each window to at most its length, keeping its start."""
    addresses, first_chunk, chunk_records, record_bytes = log
    for i in range(len(rows)):
        slot, length = rows[i] >> LENGTH_BITS, rows[i] & 0xFF
        for _ in range(length - lengths[i]):
            address = addresses[slot // chunk_records - first_chunk] + slot % chunk_records * record_bytes
            slot -= _uint32_at(address + _BACK_AT)
        rows[i] = slot << LENGTH_BITS | min(length, lengths[i])


@njit(cache=True, nogil=True)
def walk(rows: np.ndarray, gamma: float, stack: int, frames_per_row: int, log: Any) -> tuple[np.ndarray, ...]:
    """Per row: the addresses of its frames and of its action's record, its shift, reward and discount."""
    addresses, first_chunk, chunk_records, record_bytes = log
    frames = np.empty((len(rows), frames_per_row), np.int64)
    acted = np.empty(len(rows), np.int64)
    shifts = np.empty(len(rows), np.uint8)
    rewards = np.empty(len(rows), np.float32)
    discounts = np.empty(len(rows), np.float32)
    for i in range(len(rows)):
        slot, length = rows[i] >> LENGTH_BITS, rows[i] & 0xFF
        shift = min(length, stack)
        reward, discount = 0.0, 1.0
        for age in range(length + stack):
            address = addresses[slot // chunk_records - first_chunk] + slot % chunk_records * record_bytes
            if age == 0:
                discount = 0.0 if _uint8_at(address + _KIND_AT) == _TERMINATED else 1.0
                for unused in range(shift + stack, frames_per_row):
                    frames[i, unused] = address
            if age < length:
                reward = _float32_at(address + _REWARD_AT) + gamma * reward
                discount *= gamma
                acted[i] = address
                if age < stack:
                    frames[i, shift + stack - 1 - age] = address
            else:
                frames[i, stack - 1 - (age - length)] = address
            if age + 1 < length + stack:
                # An episode's first record points at itself, which repeats it to fill the stack.
                slot -= _uint32_at(address + _BACK_AT)
        shifts[i], rewards[i], discounts[i] = shift, reward, discount
    return frames, acted, shifts, rewards, discounts


@njit(cache=True, nogil=True)
def copy_field(records: np.ndarray, offset: int, size: int, target: int) -> None:
    """Copy `size` bytes from `offset` in each of these records to consecutive places at `target`."""
    for i in range(len(records)):
        _memcpy(target + i * size, records[i] + offset, size)
