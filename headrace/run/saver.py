"""Writes checkpoints in the background, one at a time, and removes those that are not to be kept."""

import logging
import math
import queue
import threading
import time
import weakref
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
        self._jobs: queue.Queue[Callable[[], None] | None] = queue.Queue(2)  # a save, and the end
        self._done: threading.Event | None = None  # of the save that is under way
        # One thread for all saves: each new one would get a malloc arena of its own, and keep a network's worth of it.
        threading.Thread(target=_work, args=(self._jobs,), name="checkpoint", daemon=True).start()
        weakref.finalize(self, self._jobs.put_nowait, None)
        self._error: BaseException | None = None
        self._scores: dict[str, float | None] = {}  # by checkpoint
        self._written: Listing = {}  # of the save that is under way
        self._progress = 0, 0.0  # how many files that was, and since when

    def start(self, manifest: dict[str, Any], snapshot: Snapshot, score: Callable[[], float | None]) -> Path:
        path = self._directory.path / f"checkpoint_{manifest['iteration']:06d}"

        done = threading.Event()

        def save() -> None:
            try:
                self._write(path, manifest, snapshot, score)
                try:
                    self._prune()
                except Exception as error:  # one that cannot be read just now may be the best
                    log.warning(f"Older checkpoints are all kept for now: {error}")
            except BaseException as error:
                self._error = error
            done.set()

        self._written, self._progress = {}, (0, time.monotonic())
        self._done = done
        self._jobs.put_nowait(save)
        return path

    def is_free(self, wait_s: float, must_have_worked: bool = False) -> bool:
        """Whether no save is under way. One that has failed is told of here, and stops the run only if it must."""
        if self._done and not self._done.wait(wait_s):
            self._check_progress()
            return False
        error, self._error, self._done = self._error, None, None
        if error and (must_have_worked or isinstance(error, RoleLost) or type(error) is not RunError):
            raise error
        if error:
            log.warning(f"{error}\nTraining goes on, and the earlier checkpoints are whole.")
        return True

    def _check_progress(self) -> None:
        if len(self._written) != self._progress[0]:
            self._progress = len(self._written), time.monotonic()
        elif time.monotonic() - self._progress[1] > self._patience_s:
            self._done = None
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


def _work(jobs: "queue.Queue[Callable[[], None] | None]") -> None:
    while job := jobs.get():
        job()
        del job  # it holds the snapshot, and the saver, whose end is this thread's
