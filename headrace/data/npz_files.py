"""Reads an `.npz` file of episodes a few episodes at a time."""

import math
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO

import numpy as np

from headrace.buffer import episodes
from headrace.buffer.episodes import Arrays, Mismatch
from headrace.core.paths import is_remote
from headrace.data import limits

_READ_WHOLE = ("episode_lengths", "terminated", "paths", "format_version")


class _ArrayReader:
    """Reads the rows of one `.npy` member in order."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        np.lib.format.read_magic(file)
        self.shape, is_fortran_order, self._dtype = np.lib.format.read_array_header_1_0(file)
        if is_fortran_order or self._dtype.kind not in "biuf" or not self.shape:
            raise ValueError("the array cannot be read by rows")
        self.row_bytes = math.prod(self.shape[1:]) * self._dtype.itemsize

    def read(self, rows: int) -> np.ndarray:
        return np.frombuffer(self._file.read(rows * self.row_bytes), self._dtype).reshape(rows, *self.shape[1:])


def npz_pieces(path: Path) -> Iterator[Arrays]:
    """Yields the file's arrays for a few whole episodes at a time, or raises `Mismatch`.

    A remote or irregular file comes as one piece, in which `episodes.from_arrays` then finds what is wrong.
    """
    with ExitStack() as stack:
        opened = None
        if not is_remote(path):
            with suppress(Exception):  # `read_npz` meets the same error, and reports it.
                opened = _open_by_rows(path, stack)
        if opened is None:
            yield episodes.read_npz(path)
            return
        whole, readers = opened
        lengths = whole["episode_lengths"].astype(np.int64)
        step_bytes = sum(reader.row_bytes for reader in readers.values())
        piece_of_episode = (np.cumsum(lengths) - lengths) * step_bytes // limits.PIECE_BYTES
        for chosen in np.split(np.arange(len(lengths)), np.flatnonzero(np.diff(piece_of_episode)) + 1):
            piece = {**whole, "episode_lengths": lengths[chosen], "terminated": whole["terminated"][chosen]}
            for name, reader in readers.items():
                try:
                    piece[name] = reader.read(_rows_for(name, lengths[chosen]))
                except Exception as error:  # zipfile and each decompressor have errors of their own.
                    raise Mismatch(f"{name} cannot be read as plain arrays of an .npz file: {error}") from None
            yield piece


def _open_by_rows(path: Path, stack: ExitStack) -> tuple[Arrays, dict[str, _ArrayReader]] | None:
    """Returns the small arrays and a reader for each other one, or None if their lengths do not agree."""
    archive = stack.enter_context(zipfile.ZipFile(path))
    whole = {}
    readers = {}
    for member in archive.namelist():
        name = member.removesuffix(".npy")
        file = stack.enter_context(archive.open(member))
        if name in _READ_WHOLE:
            whole[name] = np.lib.format.read_array(file, allow_pickle=False)
        else:
            readers[name] = _ArrayReader(file)
    lengths = whole["episode_lengths"]
    is_regular = (
        np.array_equal(whole.get("format_version", episodes.FORMAT_VERSION), episodes.FORMAT_VERSION)
        and lengths.dtype.kind in "iu"
        and lengths.min() > 0
        and lengths.shape == whole["terminated"].shape == (len(lengths),)
        and all(reader.shape[0] == _rows_for(name, lengths) for name, reader in readers.items())
    )
    return (whole, readers) if is_regular else None


def _rows_for(name: str, lengths: np.ndarray) -> int:
    """Returns the number of rows that an array has for episodes of these lengths."""
    is_observation = name.partition("/")[0] == episodes.OBSERVATIONS
    return sum(lengths.tolist()) + (len(lengths) if is_observation else 0)
