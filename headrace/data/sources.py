"""Finds the files that a source names, and the format of each."""

import glob
import gzip
import io
import json
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple

from headrace.checkpoint.store import MANIFEST, checkpoints_in
from headrace.core.paths import file_names, is_remote, to_path
from headrace.data.reading import Reading
from headrace.errors import InputError

MINARI = "minari:"
TABLE_FORMATS = ("csv", "parquet", "json")
_FORMAT_BY_SUFFIX = {
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".json": "json",
    ".jsonl": "json",
    ".ndjson": "json",
    ".npz": "npz",
}
_WORKBOOK_SUFFIXES = (".xls", ".xlsx", ".ods")
_RUN_FILES = (MANIFEST, "params.json")


class Source(NamedTuple):
    """Names one file, one member of a zip archive, one Minari dataset or one run."""

    name: str  # for messages
    format: str  # csv, parquet, json, npz, minari or run
    path: Path | None  # None for a Minari dataset that is named by its id
    member: str | None = None


def find_sources(source: str, directory: Path | None, reading: Reading) -> list[Source]:
    """Returns what a path, a folder, a glob or `minari:ID` stands for. A path may also be relative to `directory`."""
    if source.startswith(MINARI):
        return [Source(source, "minari", None)]
    try:
        path = to_path(source)
        folders = [Path()] if is_remote(path) or directory is None else [Path(), directory]
        for candidate in [path] if is_remote(path) else [folder / path for folder in folders]:
            if candidate.exists():
                return _sources_at(candidate, source, reading)
        for folder in [] if is_remote(path) else folders:
            if matches := glob.glob(str(path), root_dir=folder, recursive=True):
                paths = [folder / match for match in sorted(matches, key=_natural_order)]
                found = [each for match in paths for each in _sources_at(match, str(match), reading)]
                return list({(each.path, each.member): each for each in found}.values())  # `**` finds files twice
    except OSError as error:
        raise InputError(f"{source}: {error.strerror or error}.") from None
    raise InputError(f"{source}: No such file or directory.")


def open_bytes(source: Source) -> IO[bytes]:
    """Opens a file, and decompresses it as it is read. A remote file is downloaded whole."""
    assert source.path is not None
    file: Any = io.BytesIO(source.path.read_bytes()) if is_remote(source.path) else source.path
    if source.member:
        with zipfile.ZipFile(file) as archive:
            return archive.open(source.member)  # which keeps the archive's file open until it is closed itself
    if source.path.suffix.lower() == ".gz":
        return gzip.open(file)  # type: ignore[return-value]
    return file if isinstance(file, io.BytesIO) else file.open("rb")


def open_text(source: Source) -> IO[str]:
    """Opens a file of UTF-8 or UTF-16. Other bytes become escapes, so unneeded text can be in any encoding."""
    file = open_bytes(source)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    return io.TextIOWrapper(file, encoding, errors="backslashreplace")


def _sources_at(path: Path, name: str, reading: Reading) -> list[Source]:
    """Returns the sources in a file or a folder that exists."""
    if not path.is_dir():
        return list(_sources_in_file(path, name, reading))
    for folder in (path / "data", path):
        if (folder / "metadata.json").is_file() and _holds_minari_data(folder):
            if is_remote(folder):
                raise InputError(
                    f"{name}: is a Minari dataset, which can be read only from a local disk. Download it first."
                )
            return [Source(name, "minari", folder)]
    if any((path / file).exists() for file in _RUN_FILES) or checkpoints_in(path):
        return [Source(name, "run", path)]
    files = [path / file for file in _data_files(file_names(path), reading, with_archives=True)]
    if not files:
        formats = reading.settings.format or "CSV, Parquet, JSON or .npz"
        raise InputError(f"{name}: holds no checkpoint, and no {formats} file.")
    return [each for file in files for each in _sources_in_file(file, str(file), reading)]


def _holds_minari_data(folder: Path) -> bool:
    """Tells a Minari dataset from a folder of logs that has a `metadata.json` of its own."""
    return b'"total_episodes"' in (folder / "metadata.json").read_bytes()


def _sources_in_file(path: Path, name: str, reading: Reading) -> Iterator[Source]:
    """Yields the file itself, or each data file in it if it is a zip archive."""
    suffix = path.suffix.lower()
    stated_format = reading.settings.format
    if suffix in _WORKBOOK_SUFFIXES:
        raise InputError(f"{name}: is a spreadsheet's workbook. Save its sheet as CSV.")
    if suffix != ".zip" or stated_format == "npz":
        yield Source(name, stated_format or _format_of(path.name) or ("csv" if suffix == ".txt" else "npz"), path)
        return
    try:
        with open_bytes(Source(name, "zip", path)) as file, zipfile.ZipFile(file) as archive:
            members = archive.namelist()
    except zipfile.BadZipFile as error:
        raise InputError(f"{name}: cannot be read as a zip archive: {error}.") from None
    if "episode_lengths.npy" in members:
        yield Source(name, "npz", path)
        return
    tables = [member for member in _data_files(members, reading) if _format_of(member) in TABLE_FORMATS]
    if not tables:
        raise InputError(f"{name}: holds no {stated_format or 'CSV, Parquet or JSON'} file.")
    for member in tables:
        yield Source(f"{name}/{member}", str(_format_of(member)), path, member)


def _data_files(names: list[str], reading: Reading, with_archives: bool = False) -> list[str]:
    """Returns those of a folder's or an archive's files that hold data, in order. Hidden files are left out."""
    formats = [reading.settings.format] if reading.settings.format else _FORMAT_BY_SUFFIX.values()
    chosen = [
        name
        for name in names
        if (_format_of(name) in formats or (with_archives and name.lower().endswith(".zip")))
        and not any(part.startswith((".", "_")) for part in name.split("/"))
    ]
    return sorted(chosen, key=_natural_order)


def _format_of(name: str) -> str | None:
    return _FORMAT_BY_SUFFIX.get(PurePosixPath(name.lower().removesuffix(".gz")).suffix)


def _natural_order(name: str) -> list[str | int]:
    """Returns a key that sorts `part-2` before `part-10`."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]
