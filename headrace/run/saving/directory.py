"""Manages a run directory, which holds `params.json`, the logs and the checkpoints, laid out as in Ray Tune."""

import fcntl
import itertools
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self

from headrace.checkpoint.store import (
    BEST,
    LEARNER,
    MANIFEST,
    POLICY,
    Checkpoint,
    checkpoint_name,
    checkpoints_in,
    is_rolling,
    move_checkpoint,
    open_checkpoint,
    remove_unfinished,
)
from headrace.configs import result_keys
from headrace.configs.loading.experiment import Experiment
from headrace.configs.loading.trials import folder_name
from headrace.core.outages import StorageError
from headrace.core.paths import is_remote, replace_contents, to_path
from headrace.errors import InputError
from headrace.run.reporting import logs
from headrace.run.reporting.results import FlatResult
from headrace.run.saving.result_logs import ResultLogs
from headrace.run.saving.unsent import Unsent

PARAMS = "params.json"
OPTIONS = "run_options.json"  # apart from `params.json`, whose readers expect only the keys of `config`
SET_ASIDE = "set_aside"  # holds what a resume has displaced, such as results newer than its checkpoint
SUMMARY = "summary.json"  # a sweep's, beside its run directories
_RUN_FILES = (PARAMS, logs.RESULTS, logs.PROGRESS)
# Other tools write files of the same names. Each of Headrace's holds a key that theirs do not.
_IDENTIFYING_KEYS = {
    PARAMS: b"max_policy_lag",
    logs.RESULTS: b"num_restores",
    logs.PROGRESS: b"num_restores",
    SUMMARY: b"env_steps_mean",
}

log = logging.getLogger("headrace")


def default_output(name: str, parent: str | None) -> Path:
    """Returns an unused path for a run directory, made of the name and the current time."""
    folder = to_path(parent or "runs")
    stem = folder_name(name) + time.strftime("-%Y%m%d-%H%M%S")
    numbered = (folder / f"{stem}-{number}" for number in itertools.count(2))
    return _first_unused(itertools.chain([folder / stem], numbered))


def holds_a_run(path: Path) -> bool:
    """Tells whether a directory has a run's config, logs or checkpoints."""
    return any((path / name).exists() for name in _RUN_FILES) or bool(checkpoints_in(path))


def best_policies_in(run: Path) -> list[Path]:
    """Returns the policy-only checkpoints in the run's `best/`, oldest first. Anything else there is the user's."""
    return [path for path in checkpoints_in(run / BEST) if (path / POLICY).exists() and not (path / LEARNER).exists()]


def new_set_aside_folder(run: Path) -> Path:
    """Returns the path of the next numbered folder in the run's `set_aside/`."""
    return _first_unused(run / SET_ASIDE / str(number) for number in itertools.count(1))


def check_not_foreign(path: Path, names: Iterable[str]) -> None:
    """Raises `InputError` if another tool wrote one of these files in the directory, since a run would replace it."""
    foreign = [name for name in names if is_ours(path / name) is False]
    if foreign:
        raise InputError(
            f"--output: {path} already holds a run of another tool ({', '.join(foreign)}), which Headrace neither "
            "resumes nor replaces. Choose another directory."
        )


def check_usable(path: Path, resume: bool) -> None:
    """Raises `InputError` unless a run can be started, or with `resume` resumed, in this directory."""
    if not is_remote(path):
        nearest_existing = next(ancestor for ancestor in (path, *path.absolute().parents) if os.path.exists(ancestor))
        if not nearest_existing.is_dir():
            raise InputError(f"--output: {nearest_existing} is a file, not a directory. Choose another path.")
        if nearest_existing != path:
            return
    if (path / MANIFEST).exists():
        raise InputError(f"--output: {path} is a checkpoint. Give its run directory, or name it as restore.")
    if not is_ours(path / PARAMS):
        check_not_foreign(path, _RUN_FILES)
    if not resume and holds_a_run(path):
        raise InputError(
            f"--output: {path} already holds a run, which is never overwritten. Add --resume to continue it, or "
            "choose another directory."
        )


class RunDirectory:
    """Creates and locks a run's directory, and writes its config and its logs, until its `with` block ends."""

    def __init__(self, path: Path, resume: bool) -> None:
        self.path = path.absolute()
        self._is_new = not self.path.exists()
        self._resources = ExitStack()
        self._unsent = Unsent(self.path)
        self._config_files: dict[str, bytes] = {}  # by name; empty until the run has begun
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            if is_remote(self.path):
                temporary = self._resources.enter_context(tempfile.TemporaryDirectory(prefix="headrace-logs-"))
                self._logs = ResultLogs(self.path, local_folder=Path(temporary))
            else:
                self._logs = ResultLogs(self.path, local_folder=self.path)
                self._take_lock()
            check_usable(path, resume)
            if is_remote(self.path):
                self._unsent.settle_earlier(resume)
            self._restore_checkpoint_names()
        except BaseException as error:
            self._resources.close()
            if isinstance(error, OSError):
                raise InputError(f"--output: {path} cannot be written: {error}. Choose another path.") from None
            raise

    @property
    def was_deleted(self) -> bool:
        """Whether the directory has gone, as a temporary one may have before the run ends."""
        return not is_remote(self.path) and not self.path.exists()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._resources, suppress(OSError, StorageError):
            try:
                self.flush()
            except StorageError as error:
                if not self._unsent.is_used:
                    log.warning(str(error))
                self.unsent_folder()
                return
            if self._unsent.is_used:
                self.unsent_folder()  # Its logs must not fall behind the remote ones, or it would not be uploaded.
                return
            if self._logs.num_unwritten:
                log.warning(f"The last {self._logs.num_unwritten} results could not be written.")
            records = (self.path / logs.RESULTS, self.path / SET_ASIDE, *checkpoints_in(self.path))
            if not any(path.exists() for path in records):
                # Nothing was recorded, so the directory is cleared for the same command to be tried again.
                (self.path / PARAMS).unlink(missing_ok=True)
                (self.path / OPTIONS).unlink(missing_ok=True)
                if self._is_new and not is_remote(self.path):
                    self.path.rmdir()

    def begin(self, experiment: Experiment, start: Checkpoint | None) -> None:
        """Writes the config and options, and rewinds the directory to the checkpoint `start`, or without one to empty.

        Results and checkpoints that are newer are not deleted, but moved to `set_aside/`.
        """
        self.flush()
        last_result = start.manifest.result if start else None
        results, newer_lines = self._split_log_at(last_result)
        self._set_aside(newer_lines, self._checkpoints_newer_than(start))
        for folder in (self.path, self.path / BEST):
            remove_unfinished(folder)
        for name, content in {OPTIONS: experiment.lasting_options_json(), PARAMS: experiment.config_json()}.items():
            self._config_files[name] = json.dumps(content, indent=2).encode()
            replace_contents(self.path / name, self._config_files[name])
        if last_result:
            # The log lacks the result of a rolling checkpoint, and of one from another run.
            is_logged = results and results[-1][result_keys.ITERATION] >= last_result[result_keys.ITERATION]
            if not is_logged:
                results.append(last_result)
        self._logs.reset(results)

    def rewrite_config(self, experiment: Experiment) -> None:
        """Replaces `params.json` after a change of the config. If that fails, checkpoints still have the change."""
        self._config_files[PARAMS] = json.dumps(experiment.config_json(), indent=2).encode()
        try:
            replace_contents(self.path / PARAMS, self._config_files[PARAMS])
        except (OSError, StorageError) as error:
            log.warning(f"{self.path / PARAMS} could not be brought up to date: {error}")

    def write(self, result: FlatResult) -> None:
        """Appends a result to the logs."""
        self._logs.write(result)

    def flush(self) -> None:
        """Brings the logs in the directory up to date, as far as the disk has room. Remote storage may raise."""
        self._logs.flush()
        self._logs.upload()

    def unsent_folder(self) -> Path:
        """Returns the local run directory that stands in for failed remote storage, with the config and the logs."""
        folder = self._unsent.folder()
        for name, data in self._config_files.items():
            replace_contents(folder / name, data)
        self._logs.flush()
        self._logs.copy_to(folder)
        return folder

    def _split_log_at(self, last_result: FlatResult | None) -> tuple[list[FlatResult], list[bytes]]:
        """Returns the logged results up to `last_result`, and the remaining lines, which are newer or damaged."""
        file = self.path / logs.RESULTS
        lines = file.read_bytes().splitlines() if file.exists() else []
        results = []
        other_lines = []
        for line in filter(bytes.strip, lines):
            result = logs.parsed(line)
            if result and last_result and _is_no_later(result, last_result):
                results.append(result)
            else:
                other_lines.append(line + b"\n")
        return results, other_lines

    def _checkpoints_newer_than(self, start: Checkpoint | None) -> list[Path]:
        checkpoints = checkpoints_in(self.path)
        if not start:
            # A run that starts afresh may have other networks, so the earlier best policy goes too.
            return checkpoints + best_policies_in(self.path)
        if start.path in checkpoints:
            return checkpoints[checkpoints.index(start.path) + 1 :]
        return checkpoints

    def _set_aside(self, lines: list[bytes], checkpoints: list[Path]) -> None:
        if not (lines or checkpoints):
            return
        aside = new_set_aside_folder(self.path)
        replace_contents(aside / logs.RESULTS, b"".join(lines))
        for path in checkpoints:
            folder = aside / BEST if path.parent == self.path / BEST else aside
            move_checkpoint(path, folder / path.name)
        log.info(f"{len(lines)} newer results and {len(checkpoints)} newer checkpoints are set aside in {aside}.")

    def _restore_checkpoint_names(self) -> None:
        """Gives each checkpoint that was renamed or copied its own name back, since checkpoints are ordered by name."""
        proper_paths = {}
        for path in checkpoints_in(self.path):
            with suppress(InputError):  # a damaged one is reported when the run tries to resume from it
                manifest = open_checkpoint(path).manifest
                rolling_at_step = result_keys.steps_of(manifest.result) if is_rolling(path) else None
                proper_name = checkpoint_name(manifest.iteration, rolling_at_step)
                if path.name != proper_name:
                    proper_paths[path] = self.path / proper_name
        if not proper_paths:
            return
        # All are moved aside first, since one may have the name that another needs.
        aside = new_set_aside_folder(self.path)
        for path in proper_paths:
            move_checkpoint(path, aside / path.name)
        for path, proper in proper_paths.items():
            target = aside / path.name
            if proper not in checkpoints_in(self.path):
                move_checkpoint(target, proper)
                target = proper
            log.warning(f"Notice: {path.name} holds what was written as {proper.name}, and has moved to {target}.")
        if not is_remote(aside):
            with suppress(OSError):  # they stay if they hold something
                aside.rmdir()
                aside.parent.rmdir()

    def _take_lock(self) -> None:
        """Locks the directory, so that a second process cannot resume a run that is still going."""
        descriptor = os.open(self.path, os.O_RDONLY)
        self._resources.callback(os.close, descriptor)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"--output: {self.path} is in use by a run that is still going. Choose another.") from None
        except OSError:
            pass  # the file system has no locks


def is_ours(file: Path) -> bool | None:
    """Tells whether Headrace wrote this file, or returns None if the file is absent or empty."""
    content = file.read_bytes().strip() if file.is_file() else b""
    return _IDENTIFYING_KEYS[file.name] in content if content else None


def _is_no_later(result: FlatResult, other: FlatResult) -> bool:
    """Tells whether a result is from no later in the run than another.

    The iteration is not enough: a rolling checkpoint is from the middle of one, whose own result came after it.
    """
    return all(result[key] <= other[key] for key in (result_keys.ITERATION, result_keys.TIME))


def _first_unused(paths: Iterable[Path]) -> Path:
    return next(path for path in paths if not path.exists())
