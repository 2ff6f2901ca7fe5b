"""Converts whole episodes between a table's records and the named arrays of an `.npz` file. It needs only NumPy.

Demonstrations and saved replay buffers are read and written in this form.
"""

import io
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from headrace.buffer.contents import LENGTH_BITS, LENGTH_MASK, Contents
from headrace.buffer.reshard import compacted
from headrace.core.paths import is_remote
from headrace.core.specs import ActionSpec, LeafPath, LeafSpec, Specs, StepType, storage_dtype

FORMAT_VERSION = 1
# Arrays are named `observations` or `observations/<path>`, and `extras/<name>`.
OBSERVATIONS = "observations"
EXTRAS = "extras"
_PER_STEP = ("actions", "rewards")
_PER_EPISODE = ("episode_lengths", "terminated")
_OPTIONAL = ("sampled", "paths", "format_version")

Arrays = Mapping[str, np.ndarray]


class Mismatch(ValueError):
    """Arrays do not fit the format or the env's spaces. The message names the array."""


class Episodes(NamedTuple):
    """Holds the records of whole episodes, one episode after another."""

    records: np.ndarray
    # For each step, whether a transition starts at it. The other steps only complete the n-step windows and the frame
    # stacks of their neighbours.
    sampled: np.ndarray

    @property
    def rows(self) -> int:
        """The number of transitions that a table gets from these episodes."""
        return int(self.sampled.sum())

    def split(self, rows: Sequence[int]) -> list["Episodes"]:
        """Splits them into parts with these numbers of transitions. An episode that is cut goes into both parts."""
        is_start = self.records["kind"] == StepType.START
        # The index of each episode's first record and of its first step, with a last entry for the end.
        first_record = np.append(np.flatnonzero(is_start), len(is_start))
        first_step = first_record - np.arange(len(first_record))
        episode_of_step = (np.cumsum(is_start) - 1)[~is_start]
        parts = []
        for steps in np.split(np.flatnonzero(self.sampled), np.cumsum(rows)[:-1]):
            first_episode = episode_of_step[steps[0]] if len(steps) else 0
            end_episode = episode_of_step[steps[-1]] + 1 if len(steps) else 0
            sampled = np.zeros(first_step[end_episode] - first_step[first_episode], bool)
            sampled[steps - first_step[first_episode]] = True
            records = self.records[first_record[first_episode] : first_record[end_episode]]
            parts.append(Episodes(records, sampled))
        return parts

    def pieces(self, piece_bytes: int) -> Iterator["Episodes"]:
        """Yields them as whole episodes of about this size at a time."""
        first_records = np.flatnonzero(self.records["kind"] == StepType.START)
        _, firsts = np.unique(first_records * self.records.itemsize // piece_bytes, return_index=True)
        records = np.split(self.records, first_records[firsts[1:]])
        sampled = np.split(self.sampled, first_records[firsts[1:]] - firsts[1:])
        yield from (Episodes(*piece) for piece in zip(records, sampled, strict=True) if len(piece[0]))


def joined(parts: Sequence[Episodes]) -> Episodes:
    """Returns the episodes of all the parts, in order."""
    records = np.concatenate([part.records for part in parts], dtype=parts[0].records.dtype)
    return Episodes(records, np.concatenate([part.sampled for part in parts]))


def episodes_in(contents: Contents) -> Episodes:
    """Returns all of a table's transitions as episodes. An episode whose end is not stored is marked as truncated."""
    records, rows = compacted(contents)
    # The streams are interleaved, so the records are sorted by their episode.
    episode_starts = _first_record_of_episode(records)
    order = np.argsort(episode_starts, kind="stable")
    is_start = episode_starts[order] == order
    records = records[order]
    records["kind"][is_start] = StepType.START
    is_last = np.roll(is_start, -1)
    records["kind"][is_last & (records["kind"] == StepType.STEP)] = StepType.TRUNCATED

    window_ends = np.argsort(order)[rows >> LENGTH_BITS]
    lengths = rows & LENGTH_MASK
    window_starts = window_ends - lengths + 1
    sampled = np.zeros(len(records), bool)
    for step in range(contents.layout.item.stride):  # A sequence has a transition for each of its steps.
        sampled[window_starts[step < lengths] + step] = True
    return Episodes(records, sampled[~is_start])


def to_arrays(episodes: Episodes, specs: Specs) -> dict[str, np.ndarray]:
    """Returns the named arrays that an `.npz` file holds for these episodes."""
    records = episodes.records
    step_types = records["kind"]
    is_step = step_types != StepType.START
    last_records = np.flatnonzero(step_types > StepType.STEP)
    paths = {observation_name(leaf): leaf.path for leaf in specs.leaves}
    return {
        **{name: records[field] for name, field in _observation_fields(specs).items()},
        **{name: records[field][is_step] for name, field in _step_fields(specs).items()},
        "episode_lengths": np.diff(last_records, prepend=-1) - 1,
        "terminated": step_types[last_records] == StepType.TERMINATED,
        "sampled": episodes.sampled,
        "paths": np.array(json.dumps(paths, default=str)),
        "format_version": np.array(FORMAT_VERSION),
    }


def from_arrays(arrays: Arrays, specs: Specs, first_step: int = 0, first_episode: int = 0) -> Episodes:
    """Returns the episodes in these arrays, or raises `Mismatch`. Extra fields that the specs lack are ignored.

    If the arrays are a piece of a file, messages count their rows on from `first_step` and `first_episode`.
    """
    observation_fields = _observation_fields(specs)
    step_fields = _step_fields(specs)
    _check_names(arrays, [*observation_fields, *step_fields, *_PER_EPISODE])
    lengths = arrays["episode_lengths"]
    if lengths.ndim != 1 or lengths.dtype.kind not in "iu" or not len(lengths) or lengths.min() < 1:
        raise Mismatch("episode_lengths must be one whole number of at least 1 for each episode")
    num_steps = sum(lengths.tolist())  # Python's ints cannot overflow.

    def read(
        name: str, count: int, dtype: np.dtype, reason: str = "one for each step", first: int = first_step
    ) -> np.ndarray:
        shape = arrays[name].shape
        if shape[:1] != (count,):
            raise Mismatch(f"{name} has shape {shape}, and episode_lengths asks for {count} rows: {reason}")
        return _convert(name, arrays[name], dtype, first)

    # These are read first, so that nothing is allocated for a `num_steps` that the arrays do not bear out.
    step_columns = {field: read(name, num_steps, specs.record[field]) for name, field in step_fields.items()}
    terminated = read("terminated", len(lengths), np.dtype(bool), "one for each episode", first_episode)

    lengths = lengths.astype(np.int64)
    last_records = np.cumsum(lengths + 1) - 1
    records = np.zeros(num_steps + len(lengths), specs.record)
    records["kind"] = StepType.STEP
    records["kind"][last_records - lengths] = StepType.START
    records["kind"][last_records] = np.where(terminated, StepType.TERMINATED, StepType.TRUNCATED)
    is_step = records["kind"] != StepType.START
    for field, values in step_columns.items():
        records[field][is_step] = values
    for name, field in observation_fields.items():
        reason = "one for each step, and one more for each episode"
        records[field] = read(name, len(records), specs.record[field], reason, first_step + first_episode)
    sampled = read("sampled", num_steps, np.dtype(bool)) if "sampled" in arrays else np.ones(num_steps, bool)
    return Episodes(records, sampled)


def specs_in(arrays: Arrays) -> Specs:
    """Infers specs from the arrays. They give shapes and dtypes, but no bounds, categories or action mask."""
    observation_names = [name for name in arrays if name.partition("/")[0] == OBSERVATIONS] or [OBSERVATIONS]
    extra_names = [name for name in arrays if _is_extra(name)]
    _check_names(arrays, [*observation_names, *_PER_STEP, *_PER_EPISODE])
    for name in (*observation_names, "actions", *extra_names):
        if arrays[name].dtype.kind not in "biuf" or not arrays[name].size:
            raise Mismatch(f"{name} must be numbers, not {arrays[name].dtype} of shape {arrays[name].shape}")

    stated_paths = _stated_paths(arrays)
    leaves = []
    for name in observation_names:
        path = tuple(stated_paths[name]) if name in stated_paths else _path_in_name(name)
        leaves.append(LeafSpec(path, arrays[name].shape[1:], storage_dtype(arrays[name].dtype)))
    action = ActionSpec(arrays["actions"].shape[1:], arrays["actions"].dtype.name)
    extras = tuple((name.partition("/")[2], arrays[name].shape[1:]) for name in extra_names)
    return Specs(tuple(leaves), action, mask=None, extras=extras)


def observations_in(arrays: Arrays) -> dict[LeafPath, np.ndarray]:
    """Returns the arrays of observations by their leaves' paths, or raises `Mismatch`."""
    names = [name for name in arrays if name.partition("/")[0] == OBSERVATIONS]
    return {leaf.path: arrays[name] for name, leaf in zip(names, specs_in(arrays).leaves, strict=True)}


def read_npz(path: Path) -> dict[str, np.ndarray]:
    """Returns the arrays of an `.npz` file without unpickling anything, or raises `Mismatch`."""
    arrays = {}
    name = "it"  # An error names the array that was being read, or else the file.
    file = io.BytesIO(path.read_bytes()) if is_remote(path) else path.open("rb")
    try:
        with file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            for name in archive:
                arrays[name] = np.asarray(archive[name])
    except Exception as error:  # zipfile, each decompressor and NumPy's header parser have errors of their own.
        problem = str(error) or type(error).__name__
        raise Mismatch(f"{name} cannot be read as plain arrays of an .npz file: {problem}") from None
    version = arrays.get("format_version", np.array(FORMAT_VERSION))
    if version.shape or version.dtype.kind not in "iuf":
        raise Mismatch(f"format_version must be one number, not {version.dtype} of shape {version.shape}")
    if version != FORMAT_VERSION:
        raise Mismatch(f"format_version is {version}, and this Headrace reads {FORMAT_VERSION}. Upgrade it")
    return arrays


def write_npz(path: Path, arrays: Mapping[str, Any]) -> None:
    """Writes a compressed `.npz` file at exactly this path. Given a name, NumPy would add a suffix to it."""
    with path.open("wb") as file:
        np.savez_compressed(file, **arrays)


def observation_name(leaf: LeafSpec) -> str:
    """Returns the name of the array that holds this leaf of the observations."""
    return "/".join([OBSERVATIONS, *map(str, leaf.path)])


def _first_record_of_episode(records: np.ndarray) -> np.ndarray:
    """Returns, for each record, the index of its episode's first. Each pass doubles the number of links followed."""
    ancestors = np.arange(len(records)) - records["back"]
    while True:
        earlier = ancestors[ancestors]
        if (earlier == ancestors).all():
            return ancestors
        ancestors = earlier


def _observation_fields(specs: Specs) -> dict[str, str]:
    """Maps the name of each array of observations to its field of a record."""
    return {observation_name(leaf): field for leaf, field in zip(specs.leaves, specs.obs_fields, strict=True)}


def _step_fields(specs: Specs) -> dict[str, str]:
    """Maps the name of each array that has one entry for each step to its field of a record."""
    extras = {f"{EXTRAS}/{name}": field for name, field in specs.extra_fields.items()}
    return {"actions": "action", "rewards": "reward", **extras}


def _is_extra(name: str) -> bool:
    return name.startswith(f"{EXTRAS}/")


def _stated_paths(arrays: Arrays) -> dict[str, list[str | int]]:
    """Returns the optional `paths` entry. It is needed for keys that a name cannot show, such as one with a slash."""
    try:
        stated = json.loads(str(arrays.get("paths", "{}")))
        if all(isinstance(path, list) and all(isinstance(key, str | int) for key in path) for path in stated.values()):
            return stated
    except (ValueError, AttributeError, RecursionError):
        pass
    raise Mismatch("paths must be JSON that gives a list of keys for each array of observations")


def _path_in_name(name: str) -> LeafPath:
    """Returns the path that an array's name suggests, such as `("arm", 0)` for `observations/arm/0`."""
    return tuple(int(key) if key.isdecimal() else key for key in name.split("/")[1:])


def _check_names(arrays: Arrays, required: list[str]) -> None:
    """Raises `Mismatch` if a required array is missing, or if there is an unknown one."""
    for name in required:
        if name not in arrays:
            raise Mismatch(f"{name} is missing. There are {', '.join(arrays) or 'no arrays'}")
    for name in arrays:
        if name not in required and name not in _OPTIONAL and not _is_extra(name):
            raise Mismatch(f"{name} is not a known field. The fields are {', '.join(required)}")


def _convert(name: str, values: np.ndarray, field_dtype: np.dtype, first_row: int) -> np.ndarray:
    """Returns the values with the dtype and shape of a record's field, or raises `Mismatch`.

    Axes of length 1 may be missing or extra. No value may change, except that floats may be rounded.
    """
    dtype = field_dtype.base
    shape = field_dtype.shape
    if values.dtype.kind not in "biuf":
        raise Mismatch(f"{name} must be numbers, not {values.dtype}")
    if [length for length in values.shape[1:] if length != 1] != [length for length in shape if length != 1]:
        raise Mismatch(f"{name} has rows of shape {values.shape[1:]}, where {shape} is needed")
    with np.errstate(all="ignore"):
        converted = values.astype(dtype, copy=False)
    is_valid = np.isfinite(converted) if dtype.kind == "f" else converted == values
    if not is_valid.all():
        row = first_row + np.argwhere(~is_valid)[0, 0]
        expected = f"finite {dtype.name}" if dtype.kind == "f" else f"valid {dtype.name}"
        raise Mismatch(f"{name} holds {values[~is_valid][0]} in row {row}, which is not a {expected}")
    return converted.reshape(len(values), *shape)
