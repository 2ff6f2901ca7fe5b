"""Writes checkpoints in the background, one at a time, and removes those that are not to be kept."""

import logging
import math
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from headrace.buffer.storage import save_shard
from headrace.checked_files import CheckedFiles, Listing
from headrace.checkpoint import FILTER, checkpoints_in, open_checkpoint, remove_checkpoint, writing_checkpoint
from headrace.cluster import machine
from headrace.configs.sections import CheckpointSettings
from headrace.errors import RoleLost, RunError
from headrace.run.directory import RunDirectory
from headrace.run.pipeline import Snapshot

log = logging.getLogger("headrace")


class Saver:
    def __init__(
        self, directory: RunDirectory, settings: CheckpointSettings, earlier: CheckedFiles | None, patience_s: float
    ) -> None:
        """`earlier` is a checkpoint whose sealed chunks are still the replay's."""
        self._directory, self._settings, self._earlier, self._patience_s = directory, settings, earlier, patience_s
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None
        self._scores: dict[str, float | None] = {}  # by checkpoint
        self._written: Listing = {}  # of the save that is under way
        self._progress = 0, 0.0  # how many files that was, and since when

    def start(self, manifest: dict[str, Any], snapshot: Snapshot, score: Callable[[], float | None]) -> Path:
        path = self._directory.path / f"checkpoint_{manifest['iteration']:06d}"

        def save() -> None:
            try:
                self._write(path, manifest, snapshot, score)
            except BaseException as error:
                self._error = error
                return
            try:
                self._prune()
            except Exception as error:  # one that cannot be read just now may be the best
                log.warning(f"Older checkpoints are all kept for now: {error}")

        self._written, self._progress = {}, (0, time.monotonic())
        self._thread = threading.Thread(target=save, name="checkpoint", daemon=True)
        self._thread.start()
        return path

    def is_free(self, wait_s: float, must_have_worked: bool = False) -> bool:
        """Whether no save is under way. One that has failed is told of here, and stops the run only if it must."""
        if self._thread:
            self._thread.join(wait_s)
            if self._thread.is_alive():
                self._check_progress()
                return False
        error, self._error, self._thread = self._error, None, None
        if error and (must_have_worked or isinstance(error, RoleLost) or type(error) is not RunError):
            raise error
        if error:
            log.warning(f"{error}\nTraining goes on, and the earlier checkpoints are whole.")
        return True

    def _check_progress(self) -> None:
        if len(self._written) != self._progress[0]:
            self._progress = len(self._written), time.monotonic()
        elif time.monotonic() - self._progress[1] > self._patience_s:
            self._thread = None
            raise RunError(
                f"the driver waits for a checkpoint in {self._directory.path}, of which no file has been written for "
                f"{self._patience_s:g} s (stall_timeout_s)."
            )

    def _write(
        self, path: Path, manifest: dict[str, Any], snapshot: Snapshot, score: Callable[[], float | None]
    ) -> None:
        with writing_checkpoint(path, manifest | {"tally": snapshot.tally.counts}) as draft:
            self._written = draft.files.listing
            for name, arrays in snapshot.arrays.items():
                draft.files.write_arrays(f"{name}.safetensors", arrays)
            if moments := snapshot.tally.moments:
                draft.files.write_arrays(FILTER, {name: np.asarray(value) for name, value in moments._asdict().items()})
            draft.manifest["replay"] = [
                save_shard(contents, index, draft.files, self._earlier)
                for index, contents in enumerate(snapshot.shards)
            ]
            snapshot.shards.clear()
            snapshot.arrays.clear()
            machine.return_free_memory()
            draft.manifest["score"] = score()
            # The logs first, so that no checkpoint is newer than they are.
            self._directory.flush()
        self._earlier = draft.files

    def _prune(self) -> None:
        if not (keep := self._settings.num_to_keep):
            return
        found = checkpoints_in(self._directory.path)
        older = found[:-1]
        if self._settings.checkpoint_score_attribute:
            found = sorted(found, key=self._merit)
        for path in set(older) - set(found[-keep:]):
            remove_checkpoint(path)

    def _merit(self, path: Path) -> float:
        if path.name not in self._scores:
            self._scores[path.name] = open_checkpoint(path).manifest["score"]
        score = self._scores[path.name]
        return -math.inf if score is None else score if self._settings.checkpoint_score_order == "max" else -score
