"""Turns one column of a batch into numbers, times or episode ids, and reports a cell that does not fit."""

import re
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from headrace.data.columns import Batch
from headrace.data.packed import PACKED_PREFIX, Unreadable, unpack_array
from headrace.data.reading import Reading

MISSING = "the value is missing."
_MISSING_WORDS = ["", "na", "n/a", "#n/a", "nan", "null", "none"]
# A spreadsheet writes truth values in its user's language.
_TRUE_WORDS = ["true", "t", "yes", "y", "wahr", "vrai", "verdadero", "vero", "verdadeiro", "waar"]
_FALSE_WORDS = ["false", "f", "no", "n", "falsch", "faux", "falso", "onwaar"]
_NUMBER = r"^-?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)$"
_SPACES = "[ \N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]"
_SPACED_THOUSANDS = rf"^-?\d{{1,3}}({_SPACES}\d{{3}})+(\.\d*)?$"
_PROBLEM_BY_ID_PATTERN = {
    "^$": MISSING,
    r"^\d([.,]\d+)?E\+\d+$": "a spreadsheet has rounded this id. Save it as text.",
    r"(?i)^((grand |sub)?totals?|sum|summe|gesamt|average|mean):?$": "this is a row of totals, not a step. Remove it.",
}
_DATE = re.compile(r"\d+[-./]\d+[-./]\d+|\d+:\d+")  # how a date or a time of day begins, in any notation
_MAX_SHOWN_CHARACTERS = 40


class Numbers(NamedTuple):
    """Holds a column's values, with one row for each step. A missing value is NaN."""

    values: np.ndarray
    are_integers: bool  # by the column's type, or in text by how they are written


def numbers_in(batch: Batch, name: str, reading: Reading) -> Numbers:
    """Returns a column of numbers, truth values or arrays, or raises an `InputError` that names the cell."""
    column = batch.columns[name]
    if isinstance(column, list):
        return _from_objects(column, batch, name)
    if isinstance(column.type, pa.BaseExtensionType):
        values, are_integers = numbers_in(batch._replace(columns={name: column.storage}), name, reading)
        return Numbers(values.reshape(len(values), *getattr(column.type, "shape", values.shape[1:])), are_integers)
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_binary(column.type) or pa.types.is_large_binary(column.type):
        return _from_objects(column.to_pylist(), batch, name)
    if column.type in (pa.string(), pa.large_string(), pa.string_view()):
        return _from_text(column.cast(pa.string()), batch, name, reading)
    return _from_arrow(column, batch, name)


def times_in(batch: Batch, name: str, reading: Reading) -> np.ndarray:
    """Returns a column of numbers as it is, and one of dates and times in seconds. A missing value is NaN."""
    column = batch.columns[name]
    if not isinstance(column, list) and pa.types.is_temporal(column.type):
        if pa.types.is_duration(column.type):
            in_microseconds = pa.duration("us")
        else:
            in_microseconds = pa.time64("us") if pa.types.is_time(column.type) else pa.timestamp("us")
        return column.cast(in_microseconds, safe=False).cast(pa.int64()).to_numpy(zero_copy_only=False) / 1e6
    first = column[0] if isinstance(column, list) else column[0].as_py()
    if not (isinstance(first, str) and _DATE.match(first.strip())):
        return numbers_in(batch, name, reading).values

    seconds = np.full(len(column), np.nan)
    for index, cell in enumerate(column if isinstance(column, list) else column.to_pylist()):
        if text := str(cell or "").strip():
            try:
                time = datetime.fromisoformat(text)
            except ValueError:
                problem = f"{_shown(text)} is not a time in ISO 8601, such as 2025-01-31 14:30:00."
                raise batch.error(index, name, problem) from None
            seconds[index] = (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()
    return seconds


def episode_ids_in(batch: Batch) -> tuple[list[str], np.ndarray]:
    """Returns the distinct episode ids of a batch as text, and each step's index among them."""
    parts = []
    for name in batch.roles.episode:
        column = batch.columns[name]
        if isinstance(column, list):
            column = pa.array([None if value is None else str(value) for value in column], pa.string())
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), None, column)
        try:
            column = pc.utf8_trim_whitespace(column.cast(pa.string())).fill_null("")
        except pa.ArrowException:  # bytes, such as a UUID's, or a list
            column = pa.array(["" if value is None else str(value) for value in column.to_pylist()])
        encoded = column.dictionary_encode()
        for pattern, problem in _PROBLEM_BY_ID_PATTERN.items():
            is_bad = _flags(pc.match_substring_regex(encoded.dictionary, pattern))
            if is_bad.any():
                raise batch.error(int(is_bad[encoded.indices.to_numpy()].argmax()), name, problem)
        parts.append(column)
    if len(parts) > 1:
        encoded = pc.binary_join_element_wise(*parts, "\0").dictionary_encode()
    return encoded.dictionary.to_pylist(), encoded.indices.to_numpy()


def _from_arrow(column: pa.Array, batch: Batch, name: str) -> Numbers:
    """Reads a typed column, which may hold nested lists."""
    values = column
    shape = []
    while pa.types.is_nested(values.type) and hasattr(values.type, "value_type"):
        lengths = pc.min_max(pc.list_value_length(values))
        if values.null_count or lengths["min"] != lengths["max"]:
            return _from_objects(column.to_pylist(), batch, name)
        shape.append(lengths["max"].as_py() or 0)
        values = values.flatten()
    are_integers = pa.types.is_integer(values.type) or pa.types.is_boolean(values.type) or pa.types.is_null(values.type)
    if not (are_integers or pa.types.is_floating(values.type) or pa.types.is_decimal(values.type)):
        raise batch.error(0, name, f"holds values of the type {values.type}, where numbers are needed.")
    if values.null_count or pa.types.is_decimal(values.type):
        values = values.cast(pa.float64(), safe=False)
    return Numbers(values.to_numpy(zero_copy_only=False).reshape(len(column), *shape), are_integers)


def _from_objects(cells: list[Any], batch: Batch, name: str) -> Numbers:
    """Reads Python's values: numbers, nested lists, arrays, or RLlib's compressed arrays."""
    try:
        values = np.array(cells) if not isinstance(cells[0], str | bytes) else None
        if values is not None and values.dtype.kind in "biuf":
            return Numbers(values, values.dtype.kind != "f")
    except ValueError:
        pass  # The rows differ in shape, and the loop below finds the first that does.

    arrays: dict[int, np.ndarray] = {}
    shape = None
    for index, cell in enumerate(cells):
        if cell is None:
            continue
        try:
            is_packed = isinstance(cell, bytes) or (isinstance(cell, str) and cell.startswith(PACKED_PREFIX))
            array = np.asarray(unpack_array(cell) if is_packed else cell)
            if array.dtype.kind == "U" and np.strings.isdecimal(np.strings.lstrip(array, "-")).all():
                array = array.astype(np.int64)
            arrays[index] = array if array.dtype.kind in "biuf" else array.astype(np.float64)
        except Unreadable as error:
            raise batch.error(index, name, str(error)) from None
        except (ValueError, TypeError, OverflowError):
            raise batch.error(index, name, f"{_shown(cell)} is not a number or an array of numbers.") from None
        shape = array.shape if shape is None else shape
        if array.shape != shape:
            raise batch.error(index, name, f"has the shape {array.shape}, and the rows before it have {shape}.")
    are_integers = all(array.dtype.kind != "f" for array in arrays.values())
    absent = np.full(shape or (), np.nan)
    return Numbers(np.stack([arrays.get(index, absent) for index in range(len(cells))]), are_integers)


def _from_text(column: pa.Array, batch: Batch, name: str, reading: Reading) -> Numbers:
    """Reads text: numbers, truth values, lists in brackets, or RLlib's compressed arrays."""
    text = pc.utf8_trim_whitespace(column).fill_null("")
    if pc.any(pc.starts_with(text, PACKED_PREFIX)).as_py():
        return _from_objects([cell or None for cell in text.to_pylist()], batch, name)
    if pc.any(pc.starts_with(text, "[")).as_py():
        return _from_objects([_list_in(cell) for cell in text.to_pylist()], batch, name)

    other_mark = "," if batch.decimal == "." else "."
    cleaned = text
    if pc.any(pc.match_substring(text, other_mark)).as_py():
        cleaned = _without_thousands(text, other_mark, batch, name, reading)
    if batch.decimal == ",":
        cleaned = pc.replace_substring(cleaned, ",", ".")
    try:
        cleaned[:1].cast(pa.float64())  # Arrow takes long to refuse a whole column.
        values = cleaned.cast(pa.float64())
    except pa.ArrowInvalid:
        cleaned = _words_as_numbers(cleaned)
        is_bad = ~_flags(pc.match_substring_regex(cleaned, _NUMBER).fill_null(True))
        if is_bad.any():
            index = int(is_bad.argmax())
            raise batch.error(index, name, f"{_shown(text[index].as_py())} is not a number.") from None
        values = cleaned.cast(pa.float64())
    are_integers = name in batch.roles.action and not pc.any(pc.match_substring_regex(cleaned, "[.eE]")).as_py()
    return Numbers(values.to_numpy(zero_copy_only=False), are_integers)


def _without_thousands(text: pa.Array, separator: str, batch: Batch, name: str, reading: Reading) -> pa.Array:
    """Removes the separators of thousands. Unless the decimal mark is stated, 1,234 alone is refused as ambiguous."""
    groups = rf"^[+-]?[1-9]\d{{0,2}}([{separator}]\d{{3}})+"
    fraction = rf"([{batch.decimal}]\d*)"
    pattern = f"{groups}{fraction}{'?' if reading.settings.decimal else ''}$"
    looks_numeric = pc.match_substring_regex(text, rf"^[\d.,eE+-]*[{separator}][\d.,eE+-]*$")
    is_grouped = pc.match_substring_regex(text, pattern)
    is_bad = _flags(looks_numeric) & ~_flags(is_grouped)
    if is_bad.any():
        index = int(is_bad.argmax())
        problem = (
            f'{_shown(text[index].as_py())} is unclear in a file whose decimal mark is taken as "{batch.decimal}".'
        )
        raise batch.error(index, name, f"{problem} Correct the value, or set {reading.key('decimal')}.")
    return pc.if_else(is_grouped, pc.replace_substring(text, separator, ""), text)


def _words_as_numbers(text: pa.Array) -> pa.Array:
    """Returns the text in lower case, with 1 and 0 for truth values, null for missing ones, and plain numbers."""
    text = pc.utf8_ltrim(pc.replace_substring(pc.utf8_lower(text), "\N{MINUS SIGN}", "-"), "+")
    is_spaced = pc.match_substring_regex(text, _SPACED_THOUSANDS)
    text = pc.if_else(is_spaced, pc.replace_substring_regex(text, _SPACES, ""), text)
    for words, number in ((_TRUE_WORDS, "1"), (_FALSE_WORDS, "0"), (_MISSING_WORDS, None)):
        text = pc.if_else(pc.is_in(text, pa.array(words)), pa.scalar(number, pa.string()), text)
    return text


def _list_in(cell: str) -> Any:
    """Returns the numbers of a cell such as `[1, 2]` or `[0.5 0.25]`, or else the cell itself."""
    if not cell:
        return None
    words = cell.replace("[", " ").replace("]", " ").replace(",", " ").split()
    try:
        return [int(word) if word.lstrip("-").isdecimal() else float(word) for word in words]
    except ValueError:
        return cell


def _flags(array: pa.Array) -> np.ndarray:
    return array.to_numpy(zero_copy_only=False)


def _shown(cell: Any) -> str:
    text = repr(cell)
    return text if len(text) <= _MAX_SHOWN_CHARACTERS else f"{text[:_MAX_SHOWN_CHARACTERS]}..."
