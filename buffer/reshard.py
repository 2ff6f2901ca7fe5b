"""Fits saved shards to a run that has more shards, fewer, or another capacity.

It copies only the records that the kept transitions read, one chunk at a time. `table.py` defines the terms.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, pairwise
from typing import TypeVar

import numpy as np

from headrace.buffer.contents import LENGTH_BITS, LENGTH_MASK, Contents, Index
from headrace.buffer.layout import Layout

# A new shard gets its rows as this many spans of consecutive ones. It then has rows of every age, and few records
# have to be copied to two shards.
SPANS_PER_SHARD = 16

NumberedChunks = Iterable[tuple[int, np.ndarray]]
_Mass = TypeVar("_Mass", float, np.ndarray)


def fits_as_it_is(saved: Sequence[Contents], layouts: Sequence[Layout]) -> bool:
    """Returns whether each saved shard can be restored into the layout of the same index without moving a record."""
    saved_sizes = [(contents.layout.capacity, contents.chunk_records) for contents in saved]
    return saved_sizes == [(layout.capacity, layout.chunk_records) for layout in layouts]


def reshard(saved: Sequence[Contents], layouts: Sequence[Layout]) -> Iterator[tuple[NumberedChunks, Index]]:
    """Yields the chunks and the index to restore into each layout. If not all rows fit, the oldest are dropped."""
    alpha = layouts[0].alpha
    masses = [_masses_for(contents, alpha) for contents in saved]
    max_mass = max(_rescale(contents.row_index.max_mass, contents, alpha) for contents in saved)
    if fits_as_it_is(saved, layouts):
        for contents, shard_masses in zip(saved, masses, strict=True):
            yield contents.chunks.items(), contents.row_index._replace(masses=shard_masses, max_mass=max_mass)
        return

    indexes = [contents.row_index for contents in saved]
    sizes = [len(index.rows) for index in indexes]
    all_rows = np.concatenate([index.rows for index in indexes])
    all_masses = np.concatenate(masses)
    source_of_row = np.repeat(np.arange(len(saved)), sizes)
    states = [index.states for index in indexes if index.states is not None]
    all_states = np.concatenate(states) if states else None
    capacities = [layout.max_rows for layout in layouts]
    kept = _oldest_first(sizes)[-sum(capacities) :]
    target_of_kept = _assign_shards(len(kept), capacities)
    sources = [_SavedShard(contents) for contents in saved]

    for shard, layout in enumerate(layouts):
        chosen = kept[target_of_kept == shard]
        rows, pieces = _merge(sources, all_rows[chosen], source_of_row[chosen])
        # The first shard carries on the counters of all the saved ones.
        counted = indexes if shard == 0 else []
        new_index = Index(
            first_id=max(index.first_id for index in indexes),
            rows=rows,
            masses=all_masses[chosen] if layout.alpha else all_masses,
            max_mass=max_mass,
            incomplete_rows_dropped=sum(index.incomplete_rows_dropped for index in counted),
            late_priorities_dropped=sum(index.late_priorities_dropped for index in counted),
            states=None if all_states is None else all_states[chosen],
        )
        yield enumerate(_cut_into_chunks(pieces, layout.chunk_records)), new_index


def compacted(contents: Contents) -> tuple[np.ndarray, np.ndarray]:
    """Returns the records that a table's rows read, as one array, and the rows with their slots in that array."""
    dtype = contents.layout.specs.record
    source = _SavedShard(contents)
    is_needed, rows = source.select(np.asarray(contents.row_index.rows), first_slot=0)
    pieces = [np.zeros((0, dtype.itemsize), np.uint8), *source.copy_records(is_needed)]
    return np.concatenate(pieces).view(dtype)[:, 0], rows


class _SavedShard:
    """Picks records out of a saved shard.

    The saved chunks may have gaps in their numbers. A record's position is what its slot would be without the gaps.
    """

    def __init__(self, contents: Contents) -> None:
        self._contents = contents
        self._chunk_numbers = np.array(sorted(contents.chunks), np.int64)
        chunk_records = contents.chunk_records
        # By position, the position of the episode's previous record, or the record's own if none was saved.
        self._previous = np.arange(len(self._chunk_numbers) * chunk_records)
        for index, number in enumerate(self._chunk_numbers.tolist()):
            back = self._as_records(contents.chunks[number])["back"]
            previous_slots = number * chunk_records + np.arange(len(back)) - back
            linked = np.flatnonzero(np.isin(previous_slots // chunk_records, self._chunk_numbers))
            self._previous[index * chunk_records + linked] = self._positions(previous_slots[linked])

    def select(self, rows: np.ndarray, first_slot: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns a mask, by position, of the records that these rows read, and the rows with new slots.

        The new slots are right once just those records are stored, in order, from `first_slot` on.
        """
        last_positions = self._positions(rows >> LENGTH_BITS)
        lengths = rows & LENGTH_MASK
        records_read = lengths + self._contents.layout.item.lookback
        is_needed = np.zeros(len(self._previous), bool)
        positions = last_positions
        for age in range(records_read.max(initial=0)):
            is_needed[positions[age < records_read]] = True
            positions = self._previous[positions]
        new_slots = first_slot + np.cumsum(is_needed)[last_positions] - 1
        return is_needed, new_slots << LENGTH_BITS | lengths

    def copy_records(self, is_needed: np.ndarray) -> Iterator[np.ndarray]:
        """Yields the needed records of each chunk, as bytes, with each `back` changed to suit the new slots."""
        chunk_records = self._contents.chunk_records
        new_slots = np.cumsum(is_needed)
        for index, number in enumerate(self._chunk_numbers.tolist()):
            start = index * chunk_records
            offsets = np.flatnonzero(is_needed[start : start + chunk_records])
            if not len(offsets):
                continue
            piece = self._contents.chunks[number][offsets]
            positions = start + offsets
            previous = self._previous[positions]
            distances = new_slots[positions] - new_slots[previous]
            self._as_records(piece)["back"] = np.where(is_needed[previous], distances, 0)
            yield piece

    def _positions(self, slots: np.ndarray) -> np.ndarray:
        chunk_records = self._contents.chunk_records
        return np.searchsorted(self._chunk_numbers, slots // chunk_records) * chunk_records + slots % chunk_records

    def _as_records(self, chunk: np.ndarray) -> np.ndarray:
        return chunk.view(self._contents.layout.specs.record)[:, 0]


def _merge(
    sources: Sequence[_SavedShard], rows: np.ndarray, source_of_row: np.ndarray
) -> tuple[np.ndarray, Iterator[np.ndarray]]:
    """Returns rows of several saved shards as rows of one new shard, and the records of that shard in pieces."""
    new_rows = rows.copy()
    pieces = []
    next_slot = 0
    for number, source in enumerate(sources):
        is_from_source = source_of_row == number
        is_needed, moved_rows = source.select(rows[is_from_source], first_slot=next_slot)
        new_rows[is_from_source] = moved_rows
        pieces.append(source.copy_records(is_needed))
        next_slot += int(is_needed.sum())
    return new_rows, chain.from_iterable(pieces)


def _oldest_first(sizes: list[int]) -> np.ndarray:
    """Returns the order by age of the concatenated rows of shards of these sizes.

    Shards keep no times, so a row's age is taken to be its relative position in its own shard.
    """
    relative_positions = [(np.arange(size) + 0.5) / max(size, 1) for size in sizes]
    return np.argsort(np.concatenate(relative_positions), kind="stable")


def _assign_shards(num_rows: int, capacities: list[int]) -> np.ndarray:
    """Returns the new shard of each row, oldest first. The shards end up equally full."""
    boundaries = [num_rows * capacity // sum(capacities) for capacity in accumulate(capacities, initial=0)]
    counts = [end - start for start, end in pairwise(boundaries)]
    shards = np.repeat(np.arange(len(counts)), counts)
    spans = np.concatenate([np.arange(count) * SPANS_PER_SHARD // max(count, 1) for count in counts])
    return shards[np.argsort(spans, kind="stable")]


def _cut_into_chunks(pieces: Iterable[np.ndarray], chunk_records: int) -> Iterator[np.ndarray]:
    """Yields the records of these pieces as full chunks, and then the rest as a short one."""
    rest = None
    for piece in pieces:
        rest = piece if rest is None else np.concatenate([rest, piece])
        while len(rest) >= chunk_records:
            yield rest[:chunk_records].copy()
            rest = rest[chunk_records:]
    if rest is not None and len(rest):
        yield rest


def _masses_for(contents: Contents, alpha: float) -> np.ndarray:
    """Returns a saved shard's masses under a new `alpha`. The rows of a uniform shard all get a mass of 1."""
    if not alpha:
        return np.zeros(0)
    if not contents.layout.alpha:
        return np.ones(len(contents.row_index.rows))
    return _rescale(contents.row_index.masses, contents, alpha)


def _rescale(mass: _Mass, contents: Contents, alpha: float) -> _Mass:
    """Converts a mass from the saved shard's `alpha` to a new one."""
    return mass ** (alpha / contents.layout.alpha) if contents.layout.alpha else mass
