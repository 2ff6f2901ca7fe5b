"""Saves a replay shard into a checkpoint, and loads it again.

Each chunk is written as its raw bytes. The rows, their priorities and any recurrent states share one safetensors file.
"""

from collections.abc import Iterator, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
from typing_extensions import TypedDict  # before Python 3.12, pydantic cannot validate the one in `typing`

from headrace.buffer.contents import Contents, Index
from headrace.buffer.layout import Layout
from headrace.core.checked_files import CheckedFiles
from headrace.core.specs import Specs

_INDEX_FILE = "rows.safetensors"
_INDEX_ARRAYS = ("rows", "masses")


class ShardEntry(TypedDict):
    """Describes one saved shard in a checkpoint's manifest, as plain JSON."""

    folder: str
    """Where the shard's files are, relative to the checkpoint."""
    layout: dict[str, Any]
    """The fields of the table's `Layout`, except for the specs, which all shards share."""
    chunk_records: int
    """The number of records in a full chunk."""
    chunks: list[int]
    """The numbers of the saved chunks."""
    sealed: int
    """Chunks with a lower number than this are full, and never change."""
    index: dict[str, Any]
    """The fields of the table's `Index`, except for its arrays."""


def save_shard(contents: Contents, shard: int, files: CheckedFiles, earlier: CheckedFiles | None) -> ShardEntry:
    """Writes a shard's files, and returns its entry for the manifest.

    A sealed chunk that the `earlier` checkpoint holds already is hard-linked instead of written.
    """
    folder = f"replay/{shard}"
    full_chunk_bytes = contents.chunk_records * contents.layout.specs.record.itemsize
    chunk_numbers = list(contents.chunks)
    for number in chunk_numbers:
        name = _chunk_name(folder, number)
        is_sealed = number < contents.sealed
        if earlier and is_sealed and files.link(name, earlier, full_chunk_bytes):
            continue
        files.write(name, contents.chunks[number])

    index = contents.row_index._asdict()
    arrays = {name: index.pop(name) for name in _INDEX_ARRAYS}
    if (states := index.pop("states")) is not None:
        arrays["states"] = states
    files.write_arrays(f"{folder}/{_INDEX_FILE}", arrays)
    layout = {field.name: getattr(contents.layout, field.name) for field in fields(Layout) if field.name != "specs"}
    return ShardEntry(
        folder=folder,
        layout=layout,
        chunk_records=contents.chunk_records,
        chunks=chunk_numbers,
        sealed=contents.sealed,
        index=index,
    )


def load_shard(entry: ShardEntry, files: CheckedFiles, specs: Specs) -> Contents:
    """Returns the contents of a saved shard. Its index is read now, and each chunk when it is asked for."""
    arrays = files.read_arrays(f"{entry['folder']}/{_INDEX_FILE}")
    return Contents(
        layout=Layout(specs, **entry["layout"]),
        chunk_records=entry["chunk_records"],
        chunks=_ChunkFiles(entry, files, specs.record.itemsize),
        sealed=entry["sealed"],
        row_index=Index(rows=arrays["rows"], masses=arrays["masses"], states=arrays.get("states"), **entry["index"]),
    )


class _ChunkFiles(Mapping[int, np.ndarray]):
    """Reads a chunk when it is asked for, so that a replay is never in memory twice."""

    def __init__(self, entry: ShardEntry, files: CheckedFiles, record_bytes: int) -> None:
        self._entry = entry
        self._files = files
        self._record_bytes = record_bytes

    def __getitem__(self, number: int) -> np.ndarray:
        data = self._files.read(_chunk_name(self._entry["folder"], number))
        return np.frombuffer(data, np.uint8).reshape(-1, self._record_bytes)

    def __iter__(self) -> Iterator[int]:
        return iter(self._entry["chunks"])

    def __len__(self) -> int:
        return len(self._entry["chunks"])


def _chunk_name(folder: str, number: int) -> str:
    return f"{folder}/chunk_{number:09d}.bin"
