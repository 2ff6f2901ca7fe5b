"""Reads tables that have a step in each row as one log of episodes.

The first pass counts the steps of every segment (`stitching.py` defines it). In the second, each step's place among the
records is therefore known when it arrives, and a piece is handed on as soon as it is full.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from headrace.buffer.episodes import Episodes
from headrace.core.specs import Specs, StepType
from headrace.data import limits
from headrace.data.reading import Census, Ending, Reading
from headrace.data.sources import Source
from headrace.data.spaces import SpaceFinder, Spaces
from headrace.data.steps import StepReader
from headrace.data.stitching import grown
from headrace.data.summary import counted
from headrace.errors import InputError

_NOT_CHOSEN = -1


class _Counts(NamedTuple):
    """Holds what the first pass finds. The first two are by segment, and the others by episode."""

    segment_steps: np.ndarray
    segment_episodes: np.ndarray
    returns: np.ndarray
    endings: np.ndarray


def _count(reader: StepReader) -> _Counts:
    segment_steps = np.zeros(0, np.int64)
    segment_episodes = np.zeros(0, np.int64)
    returns = np.zeros(0)
    endings = np.zeros(0, np.uint8)
    for steps, ends in reader.read():
        segment_steps = grown(segment_steps, reader.segments)
        segment_episodes = grown(segment_episodes, reader.segments)
        returns = grown(returns, reader.episodes)
        endings = grown(endings, reader.episodes)
        np.add.at(segment_steps, steps["segment"], 1)
        segment_episodes[steps["segment"]] = steps["episode"]
        np.add.at(returns, steps["episode"], steps["reward"].astype(np.float64))
        endings[ends["episode"]] = np.where(ends["terminated"], Ending.TERMINATED, Ending.TRUNCATED)
    segments = slice(reader.segments)
    episodes = slice(reader.episodes)
    return _Counts(segment_steps[segments], segment_episodes[segments], returns[episodes], endings[episodes])


class Log:
    """All the tables among the sources. Making it reads them, to check them and to count their episodes."""

    def __init__(self, sources: Sequence[Source], reading: Reading, finder: SpaceFinder) -> None:
        self.files = len(sources)
        self._sources = sources
        self._reading = reading
        self._name = sources[0].name + (f" and {counted(len(sources) - 1, 'more file')}" if len(sources) > 1 else "")

        self._trusts_ids = reading.settings.separate_files is False
        reader = StepReader(sources, reading, finder, self._trusts_ids)
        counts = _count(reader)
        if reader.shared_ids.cut_episodes and reader.shared_ids.show_one_log:  # which is known only after the last file
            self._trusts_ids = True
            reader = StepReader(sources, reading, finder, self._trusts_ids)
            counts = _count(reader)
        if not reader.episodes:
            raise InputError(f"{self._name}: holds no rows of data.")
        if not counts.segment_steps.any():
            raise InputError(
                f"{self._name}: holds no transition, since no row is followed by the next one of its episode. Check "
                f"{reading.key('columns')}, and that the rows are in the order of time."
            )

        self._segment_steps = counts.segment_steps
        self._segment_episodes = counts.segment_episodes
        lengths = np.bincount(self._segment_episodes, self._segment_steps, reader.episodes).astype(np.int64)
        segments = np.bincount(self._segment_episodes[self._segment_steps > 0], minlength=reader.episodes)
        self._has_transitions = lengths > 0
        census = Census(lengths, counts.returns, counts.endings, segments, lengths + segments)
        self.census = census.only(self._has_transitions)
        self.notes = list(self._notes(reader))

    def pieces(self, specs: Specs, is_chosen: np.ndarray) -> Iterator[Episodes]:
        """Reads the files again, and yields the chosen episodes."""
        piece_of_segment, first_records, piece_records = self._places(specs, is_chosen)
        unwritten = piece_records.copy()
        open_pieces: dict[int, np.ndarray] = {}
        next_piece = 0
        changed = InputError(f"{self._name}: has changed while it was being read.")
        finder = SpaceFinder(Spaces.of(specs), self._reading.settings)
        reader = StepReader(self._sources, self._reading, finder, self._trusts_ids)
        for steps, _ in reader.read():
            if reader.segments > len(self._segment_steps):
                raise changed
            if (steps["index_in_segment"] >= self._segment_steps[steps["segment"]]).any():
                raise changed
            piece_of_step = piece_of_segment[steps["segment"]]
            order = np.argsort(piece_of_step, kind="stable")
            pieces, firsts = np.unique(piece_of_step[order], return_index=True)
            for piece, indices in zip(pieces.tolist(), np.split(order, firsts[1:]), strict=False):
                if piece == _NOT_CHOSEN:
                    continue
                if piece not in open_pieces:
                    open_pieces[piece] = np.zeros(piece_records[piece], specs.record)
                unwritten[piece] -= self._write(steps.take(indices), open_pieces[piece], first_records, specs)
            while next_piece < len(unwritten) and not unwritten[next_piece]:
                records = open_pieces.pop(next_piece)
                next_piece += 1
                yield Episodes(records, np.ones(np.count_nonzero(records["kind"] != StepType.START), bool))
        if next_piece < len(unwritten):
            raise changed

    def _places(self, specs: Specs, is_chosen: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each segment's piece, the index of its first record in that piece, and each piece's length."""
        is_kept = self._has_transitions.copy()
        is_kept[self._has_transitions] = is_chosen
        segments = np.flatnonzero(is_kept[self._segment_episodes] & (self._segment_steps > 0))
        segments = segments[np.argsort(self._segment_episodes[segments], kind="stable")]
        records = self._segment_steps[segments] + 1
        offsets = np.cumsum(records) - records

        # A segment goes into the piece in which its episode begins.
        begins_episode = np.diff(self._segment_episodes[segments], prepend=-1) > 0
        episode_offsets = np.maximum.accumulate(np.where(begins_episode, offsets, 0))
        stretches = episode_offsets * specs.record.itemsize // limits.PIECE_BYTES
        _, first_segments, pieces = np.unique(stretches, return_index=True, return_inverse=True)

        piece_of_segment = np.full(len(self._segment_steps), _NOT_CHOSEN)
        piece_of_segment[segments] = pieces
        first_records = np.zeros(len(self._segment_steps), np.int64)
        first_records[segments] = offsets - offsets[first_segments][pieces]
        return piece_of_segment, first_records, np.add.reduceat(records, first_segments)

    def _write(self, steps: np.ndarray, records: np.ndarray, first_records: np.ndarray, specs: Specs) -> int:
        """Writes steps into their piece, with a START before each segment, and returns the number of records."""
        index_in_segment = steps["index_in_segment"]
        places = first_records[steps["segment"]] + index_in_segment + 1
        is_first = index_in_segment == 0
        is_last = index_in_segment + 1 == self._segment_steps[steps["segment"]]
        last_types = np.where(steps["terminated"], StepType.TERMINATED, StepType.TRUNCATED)
        records["kind"][places] = np.where(is_last, last_types, StepType.STEP)
        records["action"][places] = steps["action"].reshape(len(steps), *specs.action.shape)
        for field in ("reward", *specs.extra_fields.values()):
            records[field][places] = steps[field]
        for field in specs.obs_fields:
            records[field][places] = steps[f"next_{field}"]
            records[field][places[is_first] - 1] = steps[field][is_first]
        return len(steps) + int(is_first.sum())

    def _notes(self, reader: StepReader) -> Iterator[str]:
        """Yields a sentence or two for each thing in the log that the user may not expect."""
        census = self.census
        key = self._reading.key
        if empty := reader.episodes - len(census.lengths):
            yield f"The data has {counted(empty, 'episode')} with no transition, such as one of a single row."
        if gaps := reader.segments - reader.episodes:
            yield (
                f"The data has {counted(gaps, 'gap')} within episodes, where a row does not follow from the one before "
                "it. No transition spans a gap."
            )
        if cut := reader.shared_ids.cut_episodes:
            yield (
                f"The id of an unfinished episode comes again in a later file {counted(cut, 'time')}. It is read as a "
                f"new episode, since each file may number its own. Set {key('separate_files')} to true if so, or to "
                f"false if these episodes go on, or let {key('columns.step')} or {key('columns.time')} tell."
            )
        longest = census.lengths.max()
        at_longest = census.endings[census.lengths == longest]
        is_suspect = longest > 1 and len(at_longest) > 2 and not (census.endings == Ending.TRUNCATED).any()
        if is_suspect and (at_longest == Ending.TERMINATED).all() and not self._reading.settings.time_limit:
            yield (
                f"{len(at_longest):,} episodes are marked as terminated after exactly {longest} steps, and none is "
                f"longer. If a time limit ended them, set {key('time_limit')} to {longest}."
            )
