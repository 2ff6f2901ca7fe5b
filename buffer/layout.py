"""A table's settings, and the sizes that follow from them. A row is one stored n-step transition, or one sequence."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from headrace.core.specs import Specs

MAX_CHUNK_BYTES = 32 << 20
MIN_CHUNKS = 32  # Memory is freed a chunk at a time, so even a small table is cut into this many.
TREE_FANOUT = 8  # The float64 children of a node of the sum tree fill one cache line.
MAX_N_STEP = 255  # A row keeps its window's length in one byte.
# Each episode stores one more observation than it has steps. Memory estimates assume this many extra for each row.
EXPECTED_STARTS_PER_ROW = 0.02

_ROW_BYTES = 8  # A row is an int64.
_MASS_BYTES = 8  # A node of the sum tree is a float64.
_FLOAT_BYTES = 4


class ItemSpec(NamedTuple):
    """Says how an episode is cut into rows, each of which is a window of its steps."""

    length: int  # The steps in a full window. Those at the end of an episode may be shorter.
    stride: int  # The steps from the start of one window to the start of the next.
    lookback: int  # The records before a window that its row reads too.


@dataclass(frozen=True)
class Layout:
    """Describes what a table stores and how it samples."""

    specs: Specs
    capacity: int  # In transitions.
    n_step: int = 1
    gamma: float = 0.99
    frame_stack: int = 1
    alpha: float = 0.0  # The exponent of prioritized replay. With 0, sampling is uniform.
    eps: float = 1e-6  # It is added to each priority, so that every transition can be sampled.
    shortest_n_step: int | None = None  # If set, each sampled transition gets a random n, from this to `n_step`.

    @cached_property
    def item(self) -> ItemSpec:
        """A transition starts at every step, whereas the sequences of a recurrent agent follow one another."""
        if memory := self.specs.memory:
            return ItemSpec(memory.length, stride=memory.length, lookback=memory.burn_in + self.frame_stack)
        return ItemSpec(self.n_step, stride=1, lookback=self.frame_stack)

    @cached_property
    def max_rows(self) -> int:
        """The number of rows in a full table."""
        return math.ceil(self.capacity / self.item.stride)

    @property
    def state_size(self) -> int:
        """The size of the recurrent state that is stored with each row."""
        return self.specs.memory.stored_size if self.specs.memory else 0

    @property
    def chunk_records(self) -> int:
        """The number of records in a full chunk."""
        return max(1, min(self.capacity // MIN_CHUNKS, MAX_CHUNK_BYTES // self.specs.record.itemsize))

    @property
    def chunk_bytes(self) -> int:
        return self.chunk_records * self.specs.record.itemsize

    @property
    def frames_per_row(self) -> int:
        """The number of frames that cover both `obs` and `next_obs` of a transition, whose stacks may overlap."""
        if self.specs.memory:
            return self.item.lookback + self.item.length
        return self.frame_stack + min(self.n_step, self.frame_stack)

    @property
    def sampled_row_bytes(self) -> int:
        """The approximate size of one row in a sampled block, which holds none of a step's other goals."""
        frame_bytes = self.specs.record.itemsize - self.specs.relabelled_bytes
        return self.frames_per_row * frame_bytes + self.state_size * _FLOAT_BYTES

    def chunks_bytes(self, starts_per_row: float = EXPECTED_STARTS_PER_ROW) -> int:
        """Estimates the size of a full table's chunks.

        It adds one chunk, because the newest is only partly written and the oldest is partly evicted.
        """
        num_records = self.capacity * (1 + starts_per_row)
        return int(num_records * self.specs.record.itemsize) + self.chunk_bytes

    def total_bytes(self, starts_per_row: float = EXPECTED_STARTS_PER_ROW) -> int:
        """Estimates the size of a full table: its chunks, its rows and its sum tree."""
        # Each row has a leaf, and the tree's inner nodes each hold a sum and a minimum.
        tree_bytes_per_row = _MASS_BYTES * (1 + 2 / (TREE_FANOUT - 1)) if self.alpha else 0
        bytes_per_row = _ROW_BYTES + tree_bytes_per_row + self.state_size * _FLOAT_BYTES
        return self.chunks_bytes(starts_per_row) + int(self.max_rows * bytes_per_row)
