"""The checkpoint format: a manifest, arrays in safetensors files, and the replay's chunks. No pickle."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.checked_files import CheckedFiles, write_durably
from headrace.configs.schema import ALGORITHMS, Settings
from headrace.errors import InputError, RunError
from headrace.specs import Specs

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


@dataclass(frozen=True)
class Checkpoint:
    manifest: dict[str, Any]
    files: CheckedFiles

    @property
    def settings(self) -> Settings:
        config = {key: value for key, value in self.manifest["config"].items() if key != "env"}
        return ALGORITHMS[self.manifest["run"]].model_validate(config)

    @property
    def specs(self) -> Specs:
        return Specs.from_json(self.manifest["specs"])


def checkpoints_in(run: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in run.glob("checkpoint_*") if re.fullmatch(r"checkpoint_\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name.partition("_")[2]))


@contextmanager
def writing_checkpoint(run: Path, iteration: int, manifest: dict[str, Any]) -> Iterator[Checkpoint]:
    """Fill the checkpoint inside the block. It gets its name only once it is complete."""
    final = run / f"checkpoint_{iteration:06d}"
    partial = run / f".{final.name}.partial"
    draft = Checkpoint({"format_version": FORMAT_VERSION, "iteration": iteration, **manifest}, CheckedFiles(partial))
    try:
        yield draft
        content = draft.manifest | {"files": draft.files.listing}
        write_durably(partial / MANIFEST, json.dumps(content | {"crc32": _checksum(content)}, indent=1).encode())
        for folder, _, _ in os.walk(partial):
            _sync_folder(folder)
        partial.rename(final)
        _sync_folder(run)
    except OSError as error:
        raise RunError(f"{final} could not be written: {getattr(error, 'cause', error)}") from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def open_checkpoint(run: str | os.PathLike[str]) -> Checkpoint:
    """A checkpoint directory, or the newest in a run directory."""
    directory = Path(os.path.expanduser(run))
    if not directory.is_dir():
        raise InputError(f"{directory}: is not a directory. Give a run directory or one of its checkpoints.")
    if not (directory / MANIFEST).exists():
        if not (found := checkpoints_in(directory)):
            raise InputError(f"{directory}: holds no checkpoint. Give a run directory or one of its checkpoints.")
        directory = found[-1]
    path = directory / MANIFEST
    try:
        manifest = json.loads(path.read_bytes())
        version = manifest["format_version"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: is damaged: {error!r}.") from None
    if version != FORMAT_VERSION:
        raise InputError(f"{path}: has format version {version}, and this Headrace reads {FORMAT_VERSION}. Upgrade it.")
    if manifest.pop("crc32", None) != _checksum(manifest):
        raise InputError(f"{path}: is damaged: its checksum is not the one that was written.")
    return Checkpoint(manifest, CheckedFiles(directory, manifest["files"]))


def _checksum(content: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(content, sort_keys=True).encode())


def _sync_folder(folder: str | Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
