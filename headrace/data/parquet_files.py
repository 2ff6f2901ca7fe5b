"""Reads a Parquet file that has a step in each row, or one of RLlib's that has an episode in each."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from headrace.data import limits
from headrace.data.columns import Batch, Origin, find_roles
from headrace.data.reading import Reading
from headrace.data.rllib_rows import EPISODE_COLUMN, episode_batches
from headrace.data.sources import Source, open_bytes

_MAX_BATCH_ROWS = 65_536
_MAX_PACKED_ROWS = 512  # The file does not say how large a compressed array is.
_EPISODES_PER_READ = 16
_BUFFER_BYTES = 1 << 18  # Without a buffer, pyarrow reads each column of a whole row group at once.


def parquet_batches(source: Source, reading: Reading, extras: Sequence[str]) -> Iterator[Batch]:
    """Yields the needed columns of a few thousand steps at a time."""
    with open_bytes(source) as opened, pq.ParquetFile(opened, buffer_size=_BUFFER_BYTES, pre_buffer=False) as file:
        schema = file.schema_arrow
        if schema.names == [EPISODE_COLUMN]:
            reads = file.iter_batches(_EPISODES_PER_READ, use_threads=False)
            cells = (cell for read in reads for cell in read.column(0).to_pylist())
            yield from episode_batches(cells, source.name, reading, extras)
            return
        if not file.metadata.num_rows:
            return
        empty = _flattened(pa.Table.from_batches([], schema))
        roles = find_roles(empty.column_names, source.name, reading, extras)
        needed = [top for top in schema.names if any(f"{name}.".startswith(f"{top}.") for name in roles.names)]
        batch_rows = _batch_rows(file.metadata, needed)
        observation_types = [empty.column(name).type for names in roles.obs.values() for name in names]
        if any("string" in str(type_) or "binary" in str(type_) for type_ in observation_types):
            batch_rows = min(batch_rows, _MAX_PACKED_ROWS)
        first_row = 1
        for read in file.iter_batches(batch_rows, columns=needed, use_threads=False):
            table = _flattened(pa.Table.from_batches([read]))
            rows = np.arange(first_row, first_row + len(table))
            first_row += len(table)
            columns = {name: table.column(name).chunk(0) for name in roles.names}
            yield Batch(Origin(source.name), roles, columns, rows, np.zeros_like(rows))


def _flattened(table: pa.Table) -> pa.Table:
    """Returns the table with a column such as `obs.arm` for each field of a struct."""
    while any(pa.types.is_struct(field.type) for field in table.schema):
        table = table.flatten()
    return table


def _batch_rows(metadata: pq.FileMetaData, needed: list[str]) -> int:
    """Returns the number of rows whose values make a piece, at eight bytes each."""
    groups = (metadata.row_group(index) for index in range(metadata.num_row_groups))
    group = next(each for each in groups if each.num_rows)
    chunks = [group.column(index) for index in range(group.num_columns)]
    prefixes = tuple(f"{name}." for name in needed)
    values = sum(chunk.num_values for chunk in chunks if f"{chunk.path_in_schema}.".startswith(prefixes))
    return min(max(limits.PIECE_BYTES * group.num_rows // (8 * values), 1), _MAX_BATCH_ROWS)
