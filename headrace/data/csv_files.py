"""Reads a CSV file as a program or a spreadsheet saves it. Rows are numbered as a spreadsheet shows them."""

import csv
import itertools
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from headrace.data import limits
from headrace.data.columns import Batch, Origin, expected_names, find_roles, plain
from headrace.data.reading import Reading
from headrace.data.sources import Source, open_text
from headrace.errors import InputError

_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 100
_ROWS_FOR_DECIMAL_MARK = 10_000


class _Header(NamedTuple):
    """Describes the row that names a file's columns."""

    names: list[str]
    delimiter: str
    row: int
    lines: int  # the lines up to its end, which are more than `row` if a cell holds a line break


def csv_batches(source: Source, reading: Reading, extras: Sequence[str]) -> Iterator[Batch]:
    """Yields the rows under the header as text, without the empty ones."""
    with open_text(source) as file:
        header = _find_header(list(itertools.islice(file, _MAX_TITLE_LINES)), source, reading)
        roles = find_roles(header.names, source.name, reading, extras)
        file.seek(0)
        for _ in range(header.lines):
            file.readline()
        decimal = reading.settings.decimal
        next_row = header.row + 1
        while text := _read_whole_rows(file):
            table, rows, next_row = _parse(text, header, next_row, source)
            columns = {name: table.column(header.names.index(name)).combine_chunks() for name in roles.names}
            is_filled = np.zeros(len(rows), bool)
            for column in table.columns:
                if not is_filled.all():
                    is_filled |= pc.not_equal(pc.utf8_trim_whitespace(column), "").to_numpy()
            if not is_filled.any():
                continue
            if not is_filled.all():
                columns = {name: column.filter(is_filled) for name, column in columns.items()}
                rows = rows[is_filled]
            numeric = [column for name, column in columns.items() if name not in roles.episode]
            decimal = decimal or _decimal_mark(numeric, header.delimiter)  # type: ignore[assignment]
            yield Batch(Origin(source.name), roles, columns, rows, np.zeros_like(rows), str(decimal))


def _find_header(lines: list[str], source: Source, reading: Reading) -> _Header:
    """Returns the first row, under any delimiter, that has the most of the expected names, or else the most cells."""
    expected = expected_names(reading)
    candidates = []
    for delimiter in _DELIMITERS:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        try:
            for row, names in enumerate(rows, 1):
                candidates.append(_Header([name.strip() for name in names], delimiter, row, rows.line_num))
        except csv.Error:  # a cell too long for Python's parser, which only the header has to pass
            continue
    if not any(name for header in candidates for name in header.names):
        raise InputError(f"{source.name}: is empty.")

    def merit(header: _Header) -> tuple[int, int, int]:
        found = len(expected.intersection(map(plain, header.names)))
        words = sum(any(map(str.isalpha, name)) for name in header.names)
        return found, 0 if found else words, -header.row

    return max(candidates, key=merit)


def _read_whole_rows(file: IO[str]) -> str:
    """Returns the next piece of the file, up to the end of a line that is not inside quotes."""
    parts = [file.read(limits.PIECE_BYTES // 2) + file.readline()]
    quotes = parts[0].count('"')
    while quotes % 2 and (line := file.readline()):
        parts.append(line)
        quotes += line.count('"')
    return "".join(parts)


def _parse(text: str, header: _Header, first_row: int, source: Source) -> tuple[pa.Table, np.ndarray, int]:
    """Returns a piece's cells as text, the number of each of its rows, and the number of the row after it."""
    uneven_rows = []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        uneven_rows.append(row)
        return "skip"

    data = text.encode()
    names = [str(index) for index in range(len(header.names))]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(data),
        read_options=pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
        parse_options=pyarrow.csv.ParseOptions(
            delimiter=header.delimiter, newlines_in_values=True, ignore_empty_lines=False, invalid_row_handler=set_aside
        ),
        convert_options=pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
    )
    for row in uneven_rows:
        if row.text.replace(header.delimiter, "").strip():
            has_spare_commas = header.delimiter == "," and row.actual_columns > len(names)
            advice = " A number with a decimal comma needs quotes, or semicolons between cells." * has_spare_commas
            raise InputError(
                f"{source.name}, row {first_row + row.number - 1}: has {row.actual_columns} cells, and the header in "
                f"row {header.row} has {len(names)}.{advice}"
            )
    end_row = first_row + len(table) + len(uneven_rows)
    rows = np.delete(np.arange(first_row, end_row), [row.number - 1 for row in uneven_rows])
    return table, rows, end_row


def _decimal_mark(columns: list[pa.Array], delimiter: str) -> str:
    """Returns the mark that more of the first numbers use, leaving out those like 1,234 that could have either.

    If none tells, a file with semicolons has decimal commas, since that is why spreadsheets write semicolons.
    """
    cells = pc.utf8_trim_whitespace(pa.concat_arrays([column[:_ROWS_FOR_DECIMAL_MARK] for column in columns]))
    cells = cells.filter(pc.invert(pc.match_substring_regex(cells, r"^[+-]?[1-9]\d{0,2}([.,]\d{3})$")))
    points, commas = (
        pc.sum(pc.match_substring_regex(cells, rf"^[+-]?[\d{other}]*[{mark}]\d*([eE][+-]?\d+)?$"), min_count=0).as_py()
        for mark, other in (".,", ",.")
    )
    if points == commas:
        return "," if delimiter == ";" else "."
    return "." if points > commas else ","
