"""Reads the sources that hold whole episodes: an `.npz` file, a Minari dataset, or a run's replay."""

from collections.abc import Iterable, Iterator

import numpy as np

from headrace.actors.record_checks import are_categories
from headrace.buffer import episodes
from headrace.buffer.episodes import Arrays, Episodes, Mismatch
from headrace.checkpoint.store import Checkpoint, read_from
from headrace.core.specs import Specs, StepType
from headrace.data import limits
from headrace.data.minari_datasets import minari_pieces, minari_specs
from headrace.data.npz_files import npz_pieces
from headrace.data.reading import Census, Ending, Reading
from headrace.data.sources import Source
from headrace.data.spaces import SpaceFinder, Spaces
from headrace.errors import InputError


class Recording:
    """One source of whole episodes. Making it reads the source once, to check and count them."""

    files = 1

    def __init__(self, source: Source, reading: Reading, finder: SpaceFinder) -> None:
        self._source = source
        self._reading = reading
        self._replay: list[Arrays] = []
        self.notes: list[str] = []
        if source.format == "run":
            # The replay is kept, because a run that is still going may have replaced its checkpoint by the next pass.
            assert source.path is not None
            specs, self._replay = read_from(source.path, lambda saved: (saved.specs, list(_replay_pieces(saved))))
            finder.adopt(specs)
        counts = [_census_of(piece) for piece in self._checked_pieces(finder)]
        if not sum(census.lengths.sum() for census in counts):
            problem = "sampled is false for every step" if counts else "holds no steps"
            raise InputError(f"{source.name}: {problem}.")
        census = Census.joined(counts)
        self._all_records = census.records
        self._has_transitions = census.lengths > 0
        self.census = census.only(self._has_transitions)

    def pieces(self, specs: Specs, is_chosen: np.ndarray) -> Iterator[Episodes]:
        """Reads the source again, and yields the chosen episodes."""
        is_kept = self._has_transitions.copy()
        is_kept[self._has_transitions] = is_chosen
        changed = InputError(f"{self._source.name}: has changed while it was being read.")
        first = 0
        for piece in self._checked_pieces(SpaceFinder(Spaces.of(specs), self._reading.settings)):
            records = _census_of(piece).records
            span = slice(first, first + len(records))
            first = span.stop
            if not np.array_equal(records, self._all_records[span]):
                raise changed
            if is_kept[span].all():
                yield piece
            elif is_kept[span].any():
                kept_records = np.compress(np.repeat(is_kept[span], records), piece.records)
                yield Episodes(kept_records, piece.sampled[np.repeat(is_kept[span], records - 1)])
        if first != len(is_kept):
            raise changed

    def _checked_pieces(self, finder: SpaceFinder) -> Iterator[Episodes]:
        """Yields the source's episodes in the finder's spaces, or raises an `InputError` that names the source."""
        first_step = 0
        first_episode = 0
        try:
            for arrays in self._arrays(finder):
                are_integers = "actions" in arrays and arrays["actions"].dtype.kind in "biu"
                if finder.lacks_shapes:
                    finder.see_shapes(episodes.observations_in(arrays), arrays["actions"], are_integers)
                specs = finder.working_specs()
                piece = episodes.from_arrays(arrays, specs, first_step, first_episode)
                _fit_actions(piece.records, finder, are_integers, first_step)
                _check_categories(piece.records, specs, first_step + first_episode)
                if self._reading.settings.time_limit:
                    _apply_time_limit(piece.records, self._reading.settings.time_limit)
                first_step += len(piece.sampled)
                first_episode += len(piece.records) - len(piece.sampled)
                yield piece
        except (Mismatch, OSError) as error:
            message = f"{self._source.name}: {getattr(error, 'strerror', None) or error}."
            if self._source.format == "npz" and not self._source.name.lower().endswith(".npz"):
                message += f" If it is not an .npz file, set {self._reading.key('format')}."
            raise InputError(message) from None

    def _arrays(self, finder: SpaceFinder) -> Iterable[Arrays]:
        source = self._source
        if source.format == "run":
            return self._replay
        if source.format == "npz":
            assert source.path is not None
            return npz_pieces(source.path)
        if finder.lacks_shapes and (stated := minari_specs(source)):
            finder.adopt(stated)
        return minari_pieces(source, [name for name, _ in finder.known.extras])


def replay_arrays(checkpoint: Checkpoint) -> Arrays:
    """Returns the episodes in a checkpoint's replay, as the arrays of an `.npz` file of episodes."""
    by_shard = [episodes.episodes_in(shard) for shard in checkpoint.replay()]
    return episodes.to_arrays(episodes.joined(by_shard), checkpoint.specs)


def _replay_pieces(checkpoint: Checkpoint) -> Iterator[Arrays]:
    """Yields the episodes in a checkpoint's replay, a few at a time."""
    for shard in checkpoint.replay():
        for piece in episodes.episodes_in(shard).pieces(limits.PIECE_BYTES):
            yield episodes.to_arrays(piece, checkpoint.specs)


def _census_of(piece: Episodes) -> Census:
    """Counts the episodes of a piece. Steps that are not sampled add neither to a length nor to a return."""
    step_types = piece.records["kind"]
    is_start = step_types == StepType.START
    episode_of_step = (np.cumsum(is_start) - 1)[~is_start]
    is_terminated = step_types[step_types > StepType.STEP] == StepType.TERMINATED
    return Census(
        lengths=np.bincount(episode_of_step, piece.sampled).astype(np.int64),
        returns=np.bincount(episode_of_step, piece.records["reward"][~is_start] * piece.sampled),
        endings=np.where(is_terminated, Ending.TERMINATED, Ending.TRUNCATED).astype(np.uint8),
        segments=np.ones(len(is_terminated), np.int64),
        records=np.bincount(episode_of_step) + 1,
    )


def _fit_actions(records: np.ndarray, finder: SpaceFinder, are_integers: bool, first_row: int) -> None:
    """Puts the records' actions into the env's units, or raises `Mismatch` if one lies outside its space."""
    is_step = records["kind"] != StepType.START
    logged = records["action"][is_step]
    actions, is_valid = finder.fit_actions(logged.reshape(len(logged), -1).astype(np.float64), are_integers)
    _require_all(is_valid, "actions", logged, first_row)
    records["action"][is_step] = actions.reshape(logged.shape)


def _check_categories(records: np.ndarray, specs: Specs, first_row: int) -> None:
    for leaf, field in zip(specs.leaves, specs.obs_fields, strict=True):
        if leaf.classes:
            is_valid = are_categories(records[field], leaf)
            _require_all(is_valid, episodes.observation_name(leaf), records[field], first_row)


def _require_all(is_valid: np.ndarray, name: str, values: np.ndarray, first_row: int) -> None:
    """Raises `Mismatch` for the first row of the array `values` that is not valid."""
    if not is_valid.all():
        row = np.argwhere(~is_valid)[0, 0]
        value = values[row].tolist()
        raise Mismatch(f"{name} holds {value} in row {first_row + row}, which is outside the env's space")


def _apply_time_limit(records: np.ndarray, time_limit: int) -> None:
    """Marks each episode of at least `time_limit` steps as truncated."""
    last_records = np.flatnonzero(records["kind"] > StepType.STEP)
    lengths = np.diff(last_records, prepend=-1) - 1
    records["kind"][last_records[lengths >= time_limit]] = StepType.TRUNCATED
