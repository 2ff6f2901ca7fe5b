"""A float64 tree of priorities with sums and minima. A leaf of 0 is empty."""

import numpy as np
from numba import njit

from headrace.buffer.addresses import prefetch
from headrace.buffer.layout import TREE_FANOUT as FANOUT


class SumTree:
    """Levels lie root first in one array. Parents are summed afresh, so rounding never accumulates."""

    def __init__(self, size: int) -> None:
        widths = [size]
        while widths[0] > 1 or len(widths) == 1:
            widths.insert(0, -(-widths[0] // FANOUT))
        padded = [-(-width // FANOUT) * FANOUT for width in widths]
        self._widths = np.array(widths)
        self._offsets = np.cumsum([0, *padded[:-1]])
        self._sums = _line_aligned_zeros(sum(padded))
        self._minima = np.full(self._offsets[-1], np.inf)
        self.leaves = self._sums[self._offsets[-1] :][:size]

    @property
    def total(self) -> float:
        return float(self._sums[0])

    @property
    def smallest(self) -> float:
        """The least leaf that is not empty."""
        return float(self._minima[0])

    @property
    def nbytes(self) -> int:
        return self._sums.nbytes + self._minima.nbytes

    def set(self, indices: np.ndarray, values: np.ndarray) -> None:
        """Of duplicate indices, the last wins."""
        _set(self._sums, self._minima, self._offsets, self._widths, indices, values)

    def find(self, masses: np.ndarray) -> np.ndarray:
        """For each mass, the leaf at which the running sum passes it. Never an empty leaf."""
        return _find(self._sums, self._offsets, masses.copy())


def _line_aligned_zeros(length: int) -> np.ndarray:
    spare = np.zeros(length + FANOUT)
    return spare[-spare.ctypes.data % 64 // 8 :][:length]


@njit(cache=True, nogil=True)
def _set(
    sums: np.ndarray,
    minima: np.ndarray,
    offsets: np.ndarray,
    widths: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
) -> None:
    deepest = len(offsets) - 1
    for i in range(len(indices)):
        sums[offsets[deepest] + indices[i]] = values[i]
        prefetch(np.int64(minima.ctypes.data) + 8 * (offsets[deepest - 1] + indices[i] // FANOUT))
    nodes = indices.copy()
    count = len(nodes)
    for level in range(deepest, 0, -1):
        if count > widths[level - 1]:
            # More nodes than this level has parents, so it is cheaper to sum them all once.
            count = widths[level - 1]
            nodes[:count] = np.arange(count) * FANOUT
        parents = 0
        for i in range(count):
            parent = nodes[i] // FANOUT
            if parents > 0 and nodes[parents - 1] == parent:
                continue
            nodes[parents] = parent
            parents += 1
            first = offsets[level] + parent * FANOUT
            total, least = 0.0, np.inf
            for child in range(FANOUT):
                value = sums[np.uint64(first + child)]  # unsigned, which spares the test for a negative index
                total += value
                low = minima[np.uint64(first + child)] if level < deepest else value if value > 0 else np.inf
                least = low if low < least else least
            sums[offsets[level - 1] + parent] = total
            minima[offsets[level - 1] + parent] = least
        count = parents


@njit(cache=True, nogil=True)
def _find(sums: np.ndarray, offsets: np.ndarray, masses: np.ndarray) -> np.ndarray:
    nodes = np.zeros(len(masses), np.int64)
    # Level by level and without branches, so that the cache misses of different draws overlap.
    for level in range(1, len(offsets)):
        for i in range(len(masses)):
            first = offsets[level] + nodes[i] * FANOUT
            mass, running, before, chosen = masses[i], 0.0, 0.0, 0
            for child in range(FANOUT):
                value = sums[np.uint64(first + child)]
                reached = (running <= mass) & (value > 0)
                chosen = child if reached else chosen
                before = running if reached else before
                running += value
            masses[i] = mass - before
            nodes[i] = nodes[i] * FANOUT + chosen
            if level + 1 < len(offsets):
                prefetch(np.int64(sums.ctypes.data) + 8 * (offsets[level + 1] + nodes[i] * FANOUT))
    return nodes
