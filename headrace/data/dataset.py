"""Opens logged data as one dataset, whose episodes can then be read in pieces.

The data is read twice. The first pass checks every value, infers the spaces and counts the episodes, so that a table of
the right size can be made. The second yields the episodes a piece at a time, so that they are never all in memory
beside that table.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from headrace.buffer.episodes import Episodes
from headrace.configs.schema.data import ColumnSettings, ReadingSettings
from headrace.core import imports
from headrace.core.specs import Specs
from headrace.data.reading import Census, Part, Reading
from headrace.data.recordings import Recording
from headrace.data.sources import TABLE_FORMATS, Source, find_sources
from headrace.data.spaces import SpaceFinder, Spaces
from headrace.data.summary import Summary

_NOTHING_KNOWN = Spaces()


@dataclass(frozen=True)
class Dataset:
    """Gives access to checked data, or to some of its episodes. `open_dataset` makes one."""

    specs: Specs
    _parts: Sequence[Part]
    _notes: tuple[str, ...]
    _is_chosen: np.ndarray  # for each episode of all the parts, whether it belongs to this dataset

    @cached_property
    def summary(self) -> Summary:
        return Summary.of(self._census, sum(part.files for part in self._parts), self.specs, self._notes)

    @property
    def rows(self) -> int:
        """The number of transitions, which is the capacity that a table needs."""
        return int(self._census.lengths.sum())

    @property
    def records(self) -> int:
        """The number of records in all the pieces."""
        return int(self._census.records.sum())

    @property
    def begins_episode(self) -> np.ndarray:
        """For each START record of the pieces, whether it begins an episode. The others follow a gap in the log."""
        segments = self._census.segments
        begins = np.zeros(segments.sum(), bool)
        begins[np.cumsum(segments) - segments] = True
        return begins

    def pieces(self) -> Iterator[Episodes]:
        """Reads the data again, and yields its episodes a few megabytes at a time. No episode is cut in two."""
        first = 0
        for part in self._parts:
            is_chosen = self._is_chosen[first : first + len(part.census.lengths)]
            first += len(is_chosen)
            if is_chosen.any():
                yield from part.pieces(self.specs, is_chosen)

    def load(self) -> Episodes:
        """Returns all the episodes in one array."""
        records = np.zeros(self.records, self.specs.record)
        sampled = []
        filled = 0
        for piece in self.pieces():
            records[filled : filled + len(piece.records)] = piece.records
            filled += len(piece.records)
            sampled.append(piece.sampled)
        return Episodes(records, np.concatenate(sampled))

    def hold_out(self, fraction: float, seed: int) -> tuple["Dataset", "Dataset | None"]:
        """Returns the episodes to train on, and a random `fraction` of them that is held out.

        Each side gets at least one episode. Nothing is held out if `fraction` is 0, or if there is only one.
        """
        episodes = np.flatnonzero(self._is_chosen)
        if not fraction or len(episodes) < 2:
            return self, None
        count = min(max(round(fraction * len(episodes)), 1), len(episodes) - 1)
        is_held_out = np.zeros_like(self._is_chosen)
        is_held_out[np.random.default_rng(seed).permutation(episodes)[:count]] = True
        return replace(self, _is_chosen=self._is_chosen & ~is_held_out), replace(self, _is_chosen=is_held_out)

    @cached_property
    def _census(self) -> Census:
        return Census.joined([part.census for part in self._parts]).only(self._is_chosen)


def open_dataset(
    sources: Sequence[str],
    settings: ReadingSettings,
    spaces: Spaces = _NOTHING_KNOWN,
    directory: Path | None = None,
    section: str = "input_config",
) -> Dataset:
    """Reads and checks the data of one or more sources, or raises an `InputError` that names the file.

    What `spaces` leaves open is inferred. A relative path is also looked up in `directory`. `section` is the config's
    name for `settings`, by which messages refer to its keys.
    """
    reading = Reading(settings, section)
    found = [each for source in sources for each in find_sources(source, directory, reading)]
    finder = SpaceFinder(spaces, settings)
    parts: list[Part] = [Recording(source, reading, finder) for source in found if source.format not in TABLE_FORMATS]
    # All the tables make one log, since an episode may go on from one file to the next.
    if tables := [source for source in found if source.format in TABLE_FORMATS]:
        for module in ("pyarrow", "lz4"):
            imports.import_extra(module, tables[0].name, "offline")
        from headrace.data.logs import Log

        parts.append(Log(tables, reading, finder))
    specs = finder.specs()
    notes = [note for part in parts for note in part.notes] + finder.notes()
    notes += _unused_keys(reading, found, has_bounds=bool(finder.known.action and not specs.action.discrete))
    episodes = sum(len(part.census.lengths) for part in parts)
    return Dataset(specs, parts, tuple(notes), np.ones(episodes, bool))


def _unused_keys(reading: Reading, sources: Sequence[Source], has_bounds: bool) -> Iterator[str]:
    """Yields a note for each setting that had nothing to act on in this data."""
    settings = reading.settings
    formats = {source.format for source in sources}
    if formats.isdisjoint(TABLE_FORMATS) and settings.columns != ColumnSettings():
        yield f"{reading.key('columns')} has no effect, since no source is a table."
    if settings.decimal and "csv" not in formats:
        yield f"{reading.key('decimal')} has no effect, since no source is a CSV file."
    for key in ("actions_normalized", "clip_actions"):
        if getattr(settings, key) and not has_bounds:
            yield f"{reading.key(key)} has no effect without a continuous action space whose bounds are given."
