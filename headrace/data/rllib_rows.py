"""Reads the files in which one row holds many steps: RLlib's JSON lines, and its Parquet files of episodes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from headrace.core import nested
from headrace.data import limits
from headrace.data.columns import Batch, Origin, Roles, expected_names, find_roles, plain
from headrace.data.packed import PACKED_PREFIX, Unreadable, unpack_array, unpack_episode
from headrace.data.reading import Reading
from headrace.data.sources import Source, open_text
from headrace.errors import InputError

EPISODE_COLUMN = "item"
_BYTES_PER_VALUE = 32  # of a float in a Python list

Row = tuple[int, dict[str, Any]]  # a row's number, and its columns


def json_batches(source: Source, reading: Reading, extras: Sequence[str]) -> Iterator[Batch]:
    """Yields the steps of a file in which each line is one of RLlib's sample batches, or one step."""
    origin = Origin(source.name, "line")
    with open_text(source) as file:
        lines = ((number, _columns_in(line, number, origin)) for number, line in enumerate(file, 1) if line.strip())
        yield from _batches(lines, origin, reading, extras)


def episode_batches(cells: Iterable[Any], file: str, reading: Reading, extras: Sequence[str]) -> Iterator[Batch]:
    """Yields the steps of RLlib's packed episodes, under RLlib's names for the columns."""
    origin = Origin(file)
    rows = ((number, _episode_columns(cell, number, origin)) for number, cell in enumerate(cells, 1))
    yield from _batches((row for row in rows if row[1]["rewards"]), origin, reading, extras)


def _columns_in(line: str, number: int, origin: Origin) -> dict[str, Any]:
    try:
        columns = json.loads(line)
    except (ValueError, RecursionError) as error:
        problem = f"is not valid JSON: {getattr(error, 'msg', error)}. Each line must be one whole object."
        raise InputError(f"{origin.file}, line {number}: {problem}") from None
    if isinstance(columns, dict) and isinstance(policies := columns.get("policy_batches"), dict):
        if len(policies) != 1:
            problem = f"holds the steps of {len(policies)} policies, and Headrace trains a single agent."
            raise InputError(f"{origin.file}, line {number}: {problem}")
        (columns,) = policies.values()
    if not isinstance(columns, dict):
        raise InputError(f"{origin.file}, line {number}: must be a JSON object that maps each column to its values.")
    return columns


def _episode_columns(cell: Any, number: int, origin: Origin) -> dict[str, Any]:
    """Returns the columns of an episode, or of the part of one that a row holds."""

    def values_in(buffer: dict[str, Any]) -> list[Any]:
        """Returns a value for each step, without the lookback, which repeats steps of the episode's previous part."""
        data = buffer["data"]
        if not buffer.get("finalized") and isinstance(data, list):
            data = [_with_named_parts(step) for step in data]
        elif isinstance(data := _with_named_parts(data), dict):  # one array for each part
            flat = nested.flatten(data, ".")
            data = [dict(zip(flat, values, strict=True)) for values in zip(*flat.values(), strict=True)]
        return list(data[buffer["lookback"] :])

    try:
        state = unpack_episode(cell)
        observations = values_in(state["observations"])
        rewards = values_in(state["rewards"])
        is_last = [step == len(rewards) - 1 for step in range(len(rewards))]
        return {
            **{name: values_in(buffer) for name, buffer in (state.get("extra_model_outputs") or {}).items() if buffer},
            "eps_id": [state["id_"]] * len(rewards),
            "obs": observations[:-1],
            "new_obs": observations[1:],
            "actions": values_in(state["actions"]),
            "rewards": rewards,
            "terminateds": [last and bool(state["is_terminated"]) for last in is_last],
            "truncateds": [last and bool(state["is_truncated"]) for last in is_last],
        }
    except Unreadable as error:
        raise origin.error(number, 0, EPISODE_COLUMN, str(error)) from None
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        problem = f"is not the state of one of RLlib's single-agent episodes ({error!r})."
        raise origin.error(number, 0, EPISODE_COLUMN, problem) from None


def _with_named_parts(value: Any) -> Any:
    """Returns a value in which each tuple, which msgpack has made a list, is a dict with keys such as `[0]`."""
    if isinstance(value, list) and not all(isinstance(part, float) for part in value):
        value = {f"[{index}]": part for index, part in enumerate(value)}
    return {key: _with_named_parts(part) for key, part in value.items()} if isinstance(value, dict) else value


def _batches(rows: Iterable[Row], origin: Origin, reading: Reading, extras: Sequence[str]) -> Iterator[Batch]:
    """Gathers the steps of consecutive rows into batches."""
    expected = expected_names(reading) | set(map(plain, extras))
    parents = expected | {name.partition(".")[0] for name in expected}
    names: list[str] = []
    wanted_keys: dict[str, bool] = {}
    gathered: _Gathered | None = None
    for number, raw in rows:
        columns: dict[str, Any] = {}
        for key, value in raw.items():
            if key not in wanted_keys:
                wanted_keys[key] = plain(key) in parents
            columns |= _opened(key, value, number, origin) if wanted_keys[key] else {key: value}
        if gathered is None or list(columns) != names or gathered.size >= limits.PIECE_BYTES:
            if gathered and gathered.rows:
                yield gathered.batch()
            names = list(columns)
            gathered = _Gathered(
                origin, find_roles(names, f"{origin.file}, {origin.row_word} {number}", reading, extras)
            )
        gathered.add(number, columns)
    if gathered and gathered.rows:
        yield gathered.batch()


def _opened(name: str, value: Any, number: int, origin: Origin) -> dict[str, Any]:
    """Returns a row's column unpacked, and as several columns such as `obs.arm` if it holds dicts."""
    if isinstance(value, str) and value.startswith(PACKED_PREFIX):
        try:
            value = unpack_array(value)
        except Unreadable as error:
            raise origin.error(number, 0, name, str(error)) from None
    if isinstance(value, list) and value and all(isinstance(step, dict) for step in value):
        steps = [nested.flatten(step, ".") for step in value]
        value = {key: [step.get(key) for step in steps] for key in steps[0]}
    return nested.flatten({name: value}, ".") if isinstance(value, dict) else {name: value}


class _Gathered:
    """Collects the steps of rows that have the same columns."""

    def __init__(self, origin: Origin, roles: Roles) -> None:
        self._origin = origin
        self._roles = roles
        self._columns: dict[str, list[Any]] = {name: [] for name in roles.names}
        self._steps: list[int] = []
        self._step_bytes = 0
        self.rows: list[int] = []

    @property
    def size(self) -> int:
        return len(self.rows) * self._step_bytes

    def add(self, number: int, columns: dict[str, Any]) -> None:
        """Adds one row. It is a single step if its reward is a single number."""
        (reward,) = self._roles.reward
        is_one_step = not _is_sequence(columns[reward])
        count = 1 if is_one_step else len(columns[reward])
        for name, cells in self._columns.items():
            values = [columns[name]] if is_one_step else columns[name]
            if not _is_sequence(values) or len(values) != count:
                raise self._origin.error(number, 0, name, f"must have {count} values, as {reward} has.")
            cells.extend(values)
        self.rows += [number] * count
        self._steps += [0] if count == 1 else range(1, count + 1)
        if self.rows and not self._step_bytes:
            self._step_bytes = _BYTES_PER_VALUE * sum(_count_values(cells[0]) for cells in self._columns.values())

    def batch(self) -> Batch:
        return Batch(self._origin, self._roles, self._columns, np.array(self.rows), np.array(self._steps))


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _count_values(cell: Any) -> int:
    return sum(map(_count_values, cell)) if isinstance(cell, list) else getattr(cell, "size", 1)
