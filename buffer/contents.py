"""Describes what a table holds, as plain data, so that checkpoints can be read and written without Numba."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace.buffer.layout import Layout

# A row, which is a transition or a sequence, is the int64 `slot of its last record << LENGTH_BITS | its length`.
LENGTH_BITS = 8
LENGTH_MASK = (1 << LENGTH_BITS) - 1


class Index(NamedTuple):
    """Holds all of a table's state except its records."""

    first_id: int  # The id of the oldest row.
    rows: np.ndarray  # Oldest first.
    masses: np.ndarray  # Each row's (|priority| + eps) ** alpha. It is empty when sampling is uniform.
    max_mass: float  # The highest so far, which new rows get unless they come with a priority.
    incomplete_rows_dropped: int = 0
    late_priorities_dropped: int = 0
    random_state: dict[str, Any] | None = None  # That of the sampler's NumPy bit generator.
    states: np.ndarray | None = None  # Each row's recurrent state, if the rows are sequences that store one.


class Contents(NamedTuple):
    """Holds a snapshot of one table: its records, in chunks, and the rows that point into them."""

    layout: Layout
    chunk_records: int
    chunks: Mapping[int, Any]  # By number, uint8 arrays of [records, bytes]. The last may be short.
    sealed: int  # Chunks with a lower number are full, and never change.
    row_index: Index
