"""What a table holds, apart from the table itself, so that checkpoints are read and written without Numba."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from headrace.buffer.layout import Layout

LENGTH_BITS = 8  # a row is the slot of its window's last record, and in these low bits the window's length


class Index(NamedTuple):
    """All but the records."""

    first_id: int
    rows: np.ndarray  # oldest first
    masses: np.ndarray  # (|priority| + eps) ** alpha per row; empty when sampling is uniform
    max_mass: float
    incomplete_rows_dropped: int = 0
    late_priorities_dropped: int = 0
    random_state: dict[str, Any] | None = None


class Contents(NamedTuple):
    layout: Layout
    chunk_records: int
    chunks: Mapping[int, Any]  # by number: uint8 [records, bytes], of which the last may be short
    sealed: int  # chunks with a lower number are full, and never change
    row_index: Index
