"""A table in a checkpoint: each chunk as its raw bytes, and the rows with their priorities."""

from dataclasses import fields
from pathlib import Path
from typing import Any

import numpy as np

from headrace.buffer.layout import Layout
from headrace.buffer.table import Contents, Table
from headrace.checked_files import CheckedFiles, Listing
from headrace.specs import Specs

FOLDER = "replay/0"


def save_table(table: Table, directory: Path) -> tuple[dict[str, Any], Listing]:
    """Returns what the manifest must say of the table, and the files written."""
    files, contents = CheckedFiles(directory), table.contents()
    for number, chunk in contents.chunks.items():
        files.write(_chunk_name(FOLDER, number), chunk)
    files.write_arrays(f"{FOLDER}/rows.safetensors", {"rows": contents.rows, "masses": contents.masses})
    entry = {
        "folder": FOLDER,
        "layout": {field.name: getattr(table.layout, field.name) for field in fields(Layout) if field.name != "specs"},
        "chunk_records": table.layout.chunk_records,
        "chunks": list(contents.chunks),
        "first_id": contents.first_id,
        "max_mass": contents.max_mass,
    }
    return entry, files.listing


def load_table(entry: dict[str, Any], files: CheckedFiles, specs: Specs, seed: int | None = None) -> Table:
    folder = entry["folder"]
    chunks = {
        number: np.frombuffer(files.read(_chunk_name(folder, number)), np.uint8).reshape(-1, specs.record.itemsize)
        for number in entry["chunks"]
    }
    arrays = files.read_arrays(f"{folder}/rows.safetensors")
    table = Table(Layout(specs, **entry["layout"]), streams=1, seed=seed)
    table.restore(
        Contents(chunks, entry["chunk_records"], entry["first_id"], arrays["rows"], arrays["masses"], entry["max_mass"])
    )
    return table


def _chunk_name(folder: str, number: int) -> str:
    return f"{folder}/chunk_{number:09d}.bin"
