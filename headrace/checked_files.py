"""A folder whose files are written durably, and read back only if their size and checksum still hold."""

import os
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from headrace.errors import InputError

Listing = dict[str, dict[str, int]]  # by relative name: bytes and crc32


class CheckedFiles:
    def __init__(self, directory: Path, listing: Listing | None = None) -> None:
        self.directory = directory
        self.listing = listing or {}

    def write(self, name: str, data: Any) -> None:
        view = memoryview(data).cast("B")
        write_durably(self.directory / name, view)
        self.listing[name] = {"bytes": len(view), "crc32": zlib.crc32(view)}

    def write_arrays(self, name: str, arrays: dict[str, np.ndarray]) -> None:
        self.write(name, safetensors.numpy.save(arrays))

    def read(self, name: str) -> bytes:
        path = self.directory / name
        try:
            data = path.read_bytes()
        except OSError as error:
            raise InputError(f"{path}: cannot be read: {error.strerror}. The checkpoint is incomplete.") from None
        if self.listing.get(name) != {"bytes": len(data), "crc32": zlib.crc32(data)}:
            raise InputError(f"{path}: is damaged: its size or checksum is not the one that was written.")
        return data

    def read_arrays(self, name: str) -> dict[str, np.ndarray]:
        return safetensors.numpy.load(self.read(name))


def write_durably(path: Path, data: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
