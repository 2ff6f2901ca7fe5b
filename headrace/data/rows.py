"""Turns a batch of a table's columns into checked rows, which have the same layout whatever the file's format."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from headrace.actors.record_checks import are_categories
from headrace.core.specs import LeafSpec, Specs
from headrace.data.cells import MISSING, numbers_in, times_in
from headrace.data.columns import Batch, ColumnsByLeaf, plain
from headrace.data.reading import Reading
from headrace.data.spaces import SpaceFinder, allowed_values

_DONE_NAMES = ("done", "dones")  # Such a column is true for a truncated episode too.


class Joined(NamedTuple):
    """Holds the values of one or more columns side by side."""

    values: np.ndarray  # a single column keeps its shape, and several are flattened
    widths: list[tuple[str, int]]  # each column's name and number of elements
    are_integers: bool

    def column_of(self, element: int) -> str:
        """Returns the name of the column that holds an element of the flattened values."""
        for name, width in self.widths:
            if element < width:
                return name
            element -= width
        return name  # A column whose arrays are all missing has no width of its own.


class Rows(NamedTuple):
    """Holds a batch's rows, and what is needed to name a cell of theirs later."""

    array: np.ndarray  # of `row_dtype`
    # By field, the columns of the action, the reward and the extras, without their values. They may be missing in an
    # episode's last row, so they can be checked only once it is known which rows are steps.
    step_columns: dict[str, Joined]


def row_dtype(specs: Specs) -> np.dtype:
    """Returns the layout of a row. `Stitcher` fills in the fields from `stream` on."""
    observations = [(field, specs.record[field]) for field in specs.obs_fields]
    return np.dtype(
        [
            *observations,
            *((f"next_{field}", dtype) for field, dtype in observations),
            *((field, specs.record[field]) for field in specs.extra_fields.values()),
            ("action", "float64", (math.prod(specs.action.shape),)),
            ("reward", "float32"),
            ("terminated", "bool"),
            ("truncated", "bool"),
            ("counter", "int64"),  # the value of the column `step`
            ("time", "float64"),
            ("batch", "int32"),  # this and the next two say where the row came from
            ("step_in_row", "int32"),
            ("row", "int64"),
            ("stream", "int64"),
            ("episode", "int64"),
            ("segment", "int64"),
            ("index_in_episode", "int32"),
            ("index_in_segment", "int32"),
        ],
        align=True,
    )


def rows_of(batch: Batch, finder: SpaceFinder, reading: Reading) -> Rows:
    """Returns a batch's rows, or raises an `InputError` that names the first cell which does not fit."""
    roles = batch.roles
    observations = {path: _joined(batch, names, reading) for path, names in roles.obs.items()}
    action = _joined(batch, roles.action, reading)
    if finder.lacks_shapes:
        by_path = {path: joined.values for path, joined in observations.items()}
        finder.see_shapes(by_path, action.values, action.are_integers)
    specs = finder.working_specs()
    rows = np.zeros(len(batch.rows), row_dtype(specs))
    rows["row"] = batch.rows
    rows["step_in_row"] = batch.steps

    for leaf, field in zip(specs.leaves, specs.obs_fields, strict=True):
        path = _path_for(leaf, roles.obs, specs, batch, reading)
        rows[field] = _observations(observations[path], leaf, batch)
        if roles.next_obs:
            rows[f"next_{field}"] = _observations(_joined(batch, roles.next_obs[path], reading), leaf, batch)

    step_columns = {"action": action, "reward": _joined(batch, roles.reward, reading)}
    for name, field in zip(roles.extras, specs.extra_fields.values(), strict=True):
        step_columns[field] = _joined(batch, [name], reading)
    for field, joined in step_columns.items():
        what = f"the {field}" if field in ("action", "reward") else "the extra field"
        with np.errstate(over="ignore"):
            rows[field] = _shaped(joined, rows.dtype[field].shape, what, batch, any_shape=True)

    for role in ("terminated", "truncated"):
        if names := getattr(roles, role):
            rows[role] = _truth_values(_joined(batch, names, reading), batch, may_be_missing=np.isnan(rows["reward"]))
    if roles.terminated and plain(roles.terminated[0]) in _DONE_NAMES:
        rows["terminated"] &= ~rows["truncated"]
    if roles.step:
        counter = _joined(batch, roles.step, reading)
        values = _shaped(counter, (), "the step's number", batch)
        _require(np.isfinite(values) & (values == np.rint(values)), counter, batch, "is not a whole number")
        rows["counter"] = values
    if roles.time:
        times = Joined(times_in(batch, roles.time[0], reading), [(roles.time[0], 1)], are_integers=False)
        rows["time"] = _shaped(times, (), "the time", batch)
        _require(np.isfinite(rows["time"]), times, batch, "is not a time")
    return Rows(rows, {field: joined._replace(values=np.zeros(0)) for field, joined in step_columns.items()})


def problem_with(value: float, problem: str) -> str:
    """Returns the sentence about a value that is not valid. NaN stands for a missing one."""
    return MISSING if np.isnan(value) else f"{value:.9g} {problem}."


def _joined(batch: Batch, names: Sequence[str], reading: Reading) -> Joined:
    columns = [numbers_in(batch, name, reading) for name in names]
    flat = [column.values.reshape(len(batch.rows), math.prod(column.values.shape[1:])) for column in columns]
    return Joined(
        values=columns[0].values if len(columns) == 1 else np.concatenate(flat, axis=1),
        widths=[(name, values.shape[1]) for name, values in zip(names, flat, strict=True)],
        are_integers=all(column.are_integers for column in columns),
    )


def _path_for(leaf: LeafSpec, columns: ColumnsByLeaf, specs: Specs, batch: Batch, reading: Reading) -> tuple:
    """Returns the key under which the config or the file has a leaf's columns."""
    by_text = {".".join(map(str, path)): path for path in columns}
    wanted = [".".join(map(str, each.path)) for each in specs.leaves]
    if set(by_text) != set(wanted):
        name = next(iter(columns.values()))[0]
        if wanted == [""]:
            raise batch.error(0, name, f"the observation is one array, so {reading.key('columns.obs')} must be a list.")
        remedy = f"Map each of them to its columns in {reading.key('columns.obs')}."
        raise batch.error(0, name, f"the observation has the parts {', '.join(wanted)}. {remedy}")
    return by_text[".".join(map(str, leaf.path))]


def _observations(joined: Joined, leaf: LeafSpec, batch: Batch) -> np.ndarray:
    """Returns the values in the leaf's shape and dtype. No value may change, except that floats may be rounded."""
    values = _shaped(joined, leaf.shape, leaf.name, batch)
    with np.errstate(all="ignore"):
        converted = values.astype(leaf.dtype, copy=False)
    if leaf.numpy_dtype.kind == "f":
        _require(np.isfinite(converted), joined, batch, f"is not a finite {leaf.dtype}")
    else:
        _require(converted == values, joined, batch, f"is not a valid {leaf.dtype}")
    if leaf.classes and not (is_valid := are_categories(converted, leaf)).all():
        allowed = allowed_values(leaf, np.argwhere(~is_valid)[0, 1])
        _require(is_valid, joined, batch, f"is outside the observation space, which has {allowed}")
    return converted


def _truth_values(joined: Joined, batch: Batch, may_be_missing: np.ndarray) -> np.ndarray:
    values = _shaped(joined, (), "a flag", batch)
    _require((values == 0) | (values == 1) | (np.isnan(values) & may_be_missing), joined, batch, "is not true or false")
    return values == 1


def _shaped(joined: Joined, shape: tuple[int, ...], what: str, batch: Batch, any_shape: bool = False) -> np.ndarray:
    """Returns the values with rows of this shape. They may come flat, or with more or fewer axes of length 1."""
    found = joined.values.shape[1:]
    long_axes = [length for length in found if length != 1]
    is_alike = any_shape or len(long_axes) < 2 or long_axes == [length for length in shape if length != 1]
    if math.prod(found) == math.prod(shape) and is_alike:
        return joined.values.reshape(len(batch.rows), *shape)
    if joined.values.size and np.isnan(joined.values).all():  # Missing arrays have no shape of their own.
        return np.full((len(batch.rows), *shape), np.nan)
    names = ", ".join(name for name, _ in joined.widths)
    raise batch.error(0, names, f"has the shape {found or (1,)}, and {what} needs {shape or (1,)}.")


def _require(is_valid: np.ndarray, joined: Joined, batch: Batch, problem: str) -> None:
    """Raises an `InputError` for the first cell that is not valid."""
    if not is_valid.all():
        index, element = np.argwhere(~is_valid.reshape(len(is_valid), -1))[0]
        value = joined.values[index].reshape(-1).take(element, mode="clip")
        raise batch.error(index, joined.column_of(element), problem_with(value, problem))
