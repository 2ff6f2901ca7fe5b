"""Writes, finds, opens and removes checkpoints.

A checkpoint is a directory with a manifest, arrays in safetensors files, and the replay's chunks. It holds no pickle.
"""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from pydantic import ValidationError

from headrace.buffer.contents import Contents
from headrace.buffer.snapshot import load_shard
from headrace.checkpoint.manifest import Manifest, read_manifest
from headrace.configs.schema.common import Settings
from headrace.configs.schema.own_algorithms import settings_class
from headrace.core import imports
from headrace.core.checked_files import CheckedFiles, Damaged
from headrace.core.messages import CoordinatorState
from headrace.core.naming import Named
from headrace.core.paths import (
    Location,
    copy_file,
    file_names,
    is_remote,
    remove_tree,
    replace_contents,
    sync_folder,
    to_path,
    write_durably,
)
from headrace.core.running_stats import RunningMeanStd
from headrace.core.specs import Specs
from headrace.errors import InputError, RunError

MANIFEST = "manifest.json"
LEARNER = "learner.safetensors"
POLICY = "policy.safetensors"
FILTER = "filter.safetensors"
NORMALISER = "normaliser.safetensors"  # replaces the filter in a checkpoint that is only a policy
BEST = "best"  # the folder, in a run directory, of the policy that evaluated best
MAX_READ_ATTEMPTS = 10
_CHECKPOINT_NAME = re.compile(r"checkpoint_\d+(_step_\d+)?")
_DRAFT_NAME = re.compile(r"\.checkpoint_.*\.partial")
_ARRAYS_FILE = re.compile(r"(learner|policy|filter|normaliser)\.safetensors|replay/\d+/[^/]+")

T = TypeVar("T")
log = logging.getLogger("headrace")


@dataclass(frozen=True)
class Checkpoint:
    """Gives access to one checkpoint. Its files are read, and checked against the manifest, when they are asked for."""

    manifest: Manifest
    files: CheckedFiles

    @property
    def path(self) -> Path:
        return self.files.directory

    @property
    def specs(self) -> Specs:
        return self.manifest.specs

    @property
    def resumable(self) -> bool:
        """Whether the checkpoint holds the learner's state, which those in `best/` do not."""
        return LEARNER in self.files.listing

    @property
    def settings(self) -> Settings:
        """The saved config as settings. This imports the algorithm, if it is the user's own.

        The callbacks are left out, since only training uses them.
        """
        run = self.manifest.run
        config = {key: value for key, value in self.manifest.config.items() if key not in ("env", "callbacks")}
        if imports.is_import_path(run) and not isinstance(run, Named):
            imports.look_in(self.manifest.source_directory)
        try:
            return settings_class(run).model_validate(config)
        except imports.NotFound as error:
            raise InputError(f"{self.path}: run: {error}") from None
        except ValidationError as errors:
            keys = ", ".join(".".join(map(str, error["loc"])) for error in errors.errors())
            raise InputError(f"{self.path}: the Settings of {run} no longer take the saved {keys}.") from None

    def shards(self) -> list[Contents]:
        """Returns the contents of each replay shard, or an empty list if the replay was not saved."""
        return [load_shard(entry, self.files, self.specs) for entry in self.manifest.replay]

    def replay(self) -> list[Contents]:
        """Returns the shards as `shards` does, but raises `InputError` if there are none."""
        if not self.manifest.replay:
            reason = "store_buffer_in_checkpoints was false" if self.resumable else "it is only a policy"
            raise InputError(f"{self.path}: holds no replay, since {reason}.")
        return self.shards()

    def normaliser(self) -> np.ndarray | None:
        """Returns the offset and the scale that normalise observations, or None if the run has no filter."""
        if NORMALISER in self.files.listing:
            return self.files.read_arrays(NORMALISER)["normaliser"]
        obs_stats = self.obs_stats()
        return obs_stats.normaliser(self.specs) if obs_stats else None

    def obs_stats(self) -> RunningMeanStd | None:
        """Returns the running statistics of the observation filter, or None if they were not saved."""
        if FILTER not in self.files.listing:
            return None
        arrays = self.files.read_arrays(FILTER)
        return RunningMeanStd(int(arrays["observations"]), arrays["mean"], arrays["squares"])

    def coordinator_state(self) -> CoordinatorState:
        """Returns the state from which the coordinator resumes."""
        counts = self.manifest.coordinator_counts
        if counts is None:
            raise InputError(f"{self.path}: is only a policy, and a run cannot resume from it. Name a full checkpoint.")
        return CoordinatorState(dict(counts), self.obs_stats())


def checkpoint_name(iteration: int, rolling_at_step: int | None = None) -> str:
    """Returns the name of a checkpoint's directory.

    A rolling checkpoint is taken in the middle of an iteration, so it is named after the one before, and its env step.
    """
    if rolling_at_step is None:
        return f"checkpoint_{iteration:06d}"
    return f"checkpoint_{iteration - 1:06d}_step_{rolling_at_step}"


def position_of(path: Path) -> tuple[int, ...]:
    """Returns the numbers in a checkpoint's name, by which checkpoints are ordered."""
    return tuple(map(int, re.findall(r"\d+", path.name)))


def is_rolling(path: Path) -> bool:
    """Tells whether a checkpoint was taken on a timer, in the middle of an iteration."""
    return len(position_of(path)) > 1


def checkpoints_in(run: Path) -> list[Path]:
    """Returns the complete checkpoints in a directory, oldest first."""
    named = [path for path in _entries(run) if _CHECKPOINT_NAME.fullmatch(path.name)]
    return sorted((path for path in named if not _is_unfinished(path)), key=position_of)


def next_checkpoint_path(folder: Path, name: str) -> Path:
    """Returns the path for a checkpoint of this name, with a higher number if it would not be the folder's newest."""
    next_numbers = [position_of(path)[0] + 1 for path in checkpoints_in(folder)]
    return folder / checkpoint_name(max([position_of(Path(name))[0], *next_numbers]))


def remove_unfinished(folder: Path) -> None:
    """Deletes the remains of each checkpoint whose writing or deletion was cut short."""
    for path in _entries(folder):
        if _DRAFT_NAME.fullmatch(path.name) or (_CHECKPOINT_NAME.fullmatch(path.name) and _is_unfinished(path)):
            remove_tree(path)


@contextmanager
def writing_checkpoint(path: Path, manifest: Manifest) -> Iterator[Checkpoint]:
    """Yields a draft, for the block to write its files and to complete its copy of the manifest.

    The draft becomes the checkpoint at `path` only when the block ends without an error. On a local disk it is written
    under a hidden name, synced and renamed. In remote storage it is written in place, with the manifest last.
    """
    remote = is_remote(path)
    draft_path = path if remote else _hidden_path(path)
    draft = Checkpoint(manifest.model_copy(), CheckedFiles(draft_path))
    try:
        _discard(draft_path)
        yield draft
        draft.manifest.files = draft.files.listing
        write_durably(draft_path / MANIFEST, draft.manifest.to_bytes())
        if not remote:
            for folder, _, _ in os.walk(draft_path):
                sync_folder(folder)
            draft_path.rename(path)
            sync_folder(path.parent)
        draft.files.directory = path
    except BaseException as error:
        with suppress(Exception):
            _discard(draft_path)
        if isinstance(error, OSError):
            raise RunError(f"{path} could not be written: {error}") from error
        raise


def replace_saved_keys(path: Path, keys: Mapping[str, Any]) -> None:
    """Gives some keys of a checkpoint's config other values. Copies that link to its files keep the earlier ones."""
    manifest = read_manifest(path / MANIFEST)
    manifest.config.update(keys)
    try:
        replace_contents(path / MANIFEST, manifest.to_bytes())
    except OSError as error:
        raise RunError(f"{path} could not be written: {error}") from error


def remove_checkpoint(path: Path) -> None:
    """Deletes a checkpoint. It is hidden from `checkpoints_in` first, so that a half-deleted one is never opened."""
    _discard(path if is_remote(path) else path.rename(_hidden_path(path)))


def copy_checkpoint(source: Path, target: Path) -> None:
    """Copies a checkpoint in place of any at `target`. The manifest goes last, since it completes the copy."""
    names = file_names(source)
    _discard(target)
    for name in sorted(names, key=lambda name: name == MANIFEST):
        copy_file(source / name, target / name)


def move_checkpoint(source: Path, target: Path) -> None:
    """Moves a checkpoint within its run directory. After a crash it is whole in at least one of the two places."""
    if is_remote(source):  # an object store cannot rename
        copy_checkpoint(source, target)
        remove_checkpoint(source)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        source.rename(target)


def open_checkpoint(directory: Path) -> Checkpoint:
    """Opens the checkpoint in a directory. Only its manifest is read."""
    manifest = read_manifest(directory / MANIFEST)
    return Checkpoint(manifest, CheckedFiles(directory, manifest.files))


def read_from(run: Location, read: Callable[[Checkpoint], T]) -> T:
    """Calls `read` on a checkpoint, or on the newest checkpoint of a run directory that turns out undamaged.

    The run may still be going, and may remove a checkpoint at any time. So the checkpoint's files are held open during
    `read`, and if it has gone all the same, the run's checkpoints are listed again.
    """
    directory = to_path(run)
    remedy = "Give a run directory or one of its checkpoints."
    if not directory.is_dir():
        problem = "is not a directory" if directory.exists() else "does not exist"
        raise InputError(f"{directory}: {problem}. {remedy}")
    for _ in range(MAX_READ_ATTEMPTS):
        candidates = [directory] if (directory / MANIFEST).exists() else checkpoints_in(directory)
        if not candidates:
            raise InputError(f"{directory}: holds no checkpoint. {remedy}")
        while candidates:
            path = candidates.pop()
            try:
                checkpoint = open_checkpoint(path)
                with checkpoint.files.held_open():
                    return read(checkpoint)
            except Damaged as error:
                was_removed = path != directory and path not in checkpoints_in(directory)
                if was_removed:
                    break
                if not candidates:
                    raise
                log.warning(f"{error} Trying {candidates[-1].name}.")
    raise InputError(f"{directory}: the run removes its checkpoints faster than they can be read. Raise num_to_keep.")


def _entries(folder: Path) -> list[Path]:
    return list(folder.iterdir()) if is_remote(folder) or folder.is_dir() else []


def _is_unfinished(path: Path) -> bool:
    """Tells whether a remote checkpoint lacks its manifest, which is written last and deleted first.

    A folder with other files than a checkpoint's is not Headrace's, and counts as a damaged checkpoint, as on a disk.
    """
    if not is_remote(path) or (path / MANIFEST).exists():
        return False
    # The manifest may have arrived since it was looked for, and then the checkpoint is complete.
    return all(_ARRAYS_FILE.fullmatch(name) for name in file_names(path))


def _discard(path: Path) -> None:
    """Deletes a draft, or a remote checkpoint, if it exists."""
    if is_remote(path):
        (path / MANIFEST).unlink(missing_ok=True)
    remove_tree(path)


def _hidden_path(path: Path) -> Path:
    """Returns the path that a local checkpoint has while it is being written or deleted."""
    return path.with_name(f".{path.name}.partial")
