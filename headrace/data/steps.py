"""Makes one pass over the tables of a log, and yields its checked steps."""

import zipfile
import zlib
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from headrace.data.cells import episode_ids_in
from headrace.data.columns import Batch, Origin
from headrace.data.csv_files import csv_batches
from headrace.data.parquet_files import parquet_batches
from headrace.data.reading import Reading
from headrace.data.rllib_rows import json_batches
from headrace.data.rows import Joined, problem_with, rows_of
from headrace.data.shared_ids import SharedIds
from headrace.data.sources import Source
from headrace.data.spaces import SpaceFinder, allowed_values
from headrace.data.stitching import Stitched, Stitcher
from headrace.errors import InputError

_READERS = {"csv": csv_batches, "parquet": parquet_batches, "json": json_batches}
_DAMAGE = (OSError, EOFError, UnicodeError, zipfile.BadZipFile, zlib.error, pa.ArrowException)


class _SeenBatch(NamedTuple):
    """Holds what is needed to name a cell of a batch whose rows are gone."""

    origin: Origin
    step_columns: dict[str, Joined]


class StepReader:
    """Reads the files in order. The counts are complete once `read` has ended."""

    def __init__(self, sources: Sequence[Source], reading: Reading, finder: SpaceFinder, trusts_ids: bool) -> None:
        """With `trusts_ids`, an episode goes on in another file even if nothing but its id says so."""
        self.episodes = 0
        self.segments = 0
        self.shared_ids = SharedIds()  # of the files that were kept apart only because their ids are not trusted
        self._trusts_ids = trusts_ids
        self._stitcher: Stitcher | None = None
        self._sources = sources
        self._reading = reading
        self._finder = finder
        self._seen: list[_SeenBatch] = []

    def read(self) -> Iterator[Stitched]:
        """Yields the steps that each batch completes, with their actions in the env's units."""
        settings = self._reading.settings
        for file, source in enumerate(self._sources):
            doubted_batches = 0 if self._trusts_ids else len(self._seen)
            for batch in self._batches(source):
                rows, step_columns = rows_of(batch, self._finder, self._reading)
                rows["batch"] = len(self._seen)
                self._seen.append(_SeenBatch(batch.origin, step_columns))
                if self._stitcher is None:
                    self._stitcher = Stitcher(rows.dtype, self._finder.working_specs().obs_fields, settings.time_limit)
                stitched = self._stitcher.add(rows, *self._streams_in(batch, file), batch.roles, doubted_batches)
                self._check_steps(stitched.steps, step_columns)
                self.episodes = self._stitcher.episodes
                self.segments = self._stitcher.segments
                yield stitched

    def _batches(self, source: Source) -> Iterator[Batch]:
        extras = [name for name, _ in self._finder.known.extras]
        try:
            yield from _READERS[source.format](source, self._reading, extras)
        except _DAMAGE as error:
            problem = str(getattr(error, "strerror", None) or error).strip().rstrip(".")
            raise InputError(f"{source.name}: cannot be read as {source.format}: {problem}.") from None

    def _streams_in(self, batch: Batch, file: int) -> tuple[list[Hashable], np.ndarray]:
        """Returns the keys of a batch's streams, and each row's index among them.

        A stream goes on in the next file only if that has the same kinds of columns, and one that can show it.
        """
        roles = batch.roles
        kinds = (bool(roles.episode), bool(roles.next_obs))
        are_separate = self._reading.settings.separate_files is True
        may_go_on = not are_separate and (roles.shows_succession or (bool(roles.episode) and self._trusts_ids))
        scope = (kinds, None if may_go_on else file)
        if not roles.episode:
            return [scope], np.zeros(len(batch.rows), np.int64)
        ids, id_of_row = episode_ids_in(batch)

        def has_ended(earlier_file: int, episode_id: str) -> bool:
            assert self._stitcher
            return self._stitcher.has_ended(((kinds, earlier_file), episode_id))

        if not (may_go_on or are_separate) and len(self._sources) > 1:
            self.shared_ids.see(file, ids, id_of_row, has_ended)
        return [(scope, episode_id) for episode_id in ids], id_of_row

    def _check_steps(self, steps: np.ndarray, step_columns: dict[str, Joined]) -> None:
        """Requires an action, a reward and the extras of every step, and puts the actions into the env's units."""
        for field in step_columns:
            with np.errstate(over="ignore"):
                is_finite = np.isfinite(steps[field].astype(np.float32))
            if not is_finite.all():
                raise self._error(steps, field, *_first_invalid(steps, is_finite), "is not a finite float32")
        actions, is_valid = self._finder.fit_actions(steps["action"], step_columns["action"].are_integers)
        if not is_valid.all():
            index, element = _first_invalid(steps, is_valid)
            raise self._error(steps, "action", index, element, self._out_of_bounds(element))
        steps["action"] = actions

    def _out_of_bounds(self, element: int) -> str:
        action = self._finder.working_specs().action
        if action.discrete:
            return f"is outside the action space, which has {allowed_values(action, element)}"
        bounds = "[-1, 1]" if self._reading.settings.actions_normalized else allowed_values(action, element)
        return (
            f"is outside the action's bounds, {bounds}. To clip such actions, set {self._reading.key('clip_actions')}"
        )

    def _error(self, steps: np.ndarray, field: str, index: int, element: int, problem: str) -> InputError:
        step = steps[index]
        seen = self._seen[step["batch"]]
        column = seen.step_columns[field].column_of(element)
        value = np.ravel(step[field])[element]
        return seen.origin.error(step["row"], step["step_in_row"], column, problem_with(value, problem))


def _first_invalid(steps: np.ndarray, is_valid: np.ndarray) -> tuple[int, int]:
    """Returns the index and the element of the invalid value that comes first in the files."""
    indices, elements = np.nonzero(~is_valid.reshape(len(steps), -1))
    invalid = steps[indices]
    first = np.lexsort((invalid["step_in_row"], invalid["row"], invalid["batch"]))[0]
    return indices[first], elements[first]
