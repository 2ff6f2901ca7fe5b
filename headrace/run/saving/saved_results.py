"""Reads the results that a run has logged, also while it is still going."""

from pathlib import Path
from typing import Any

import numpy as np

from headrace.checkpoint.store import BEST, MANIFEST
from headrace.core.paths import Location, to_path
from headrace.errors import InputError
from headrace.run.reporting import logs
from headrace.run.reporting.results import FlatResult, Result
from headrace.run.saving.directory import PARAMS, SUMMARY, holds_a_run, is_ours


def load_results(run: Location | Result) -> dict[str, np.ndarray]:
    """Returns an array for each result key of a run, with one entry for each iteration.

    `run` is a run directory, or what `train` returned. An entry is NaN where the key had no value. The dict is empty
    if the run has not yet logged a result.
    """
    path = run.path if isinstance(run, Result) else to_path(run)
    try:
        _check_is_a_run(path)
        results = logged_results(path)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error}") from None
    keys = dict.fromkeys(key for result in results for key in result)
    return {key: _as_array([result.get(key) for result in results]) for key in keys}


def logged_results(run: Path) -> list[FlatResult]:
    """Returns the results in a run's `result.json`, less any line that is still being written or was cut short."""
    try:
        lines = (run / logs.RESULTS).read_bytes().splitlines()
    except FileNotFoundError:
        return []
    return [result for result in map(logs.parsed, lines) if result]


def _check_is_a_run(path: Path) -> None:
    remedy = "Give a run directory."
    if not path.is_dir():
        problem = "is not a directory" if path.exists() else "does not exist"
        raise InputError(f"{path}: {problem}. {remedy}")
    if (path / MANIFEST).exists() or (path.name == BEST and holds_a_run(path.parent)):
        raise InputError(f"{path}: holds weights, and not the logs. Give the run directory that it came from.")
    if not holds_a_run(path):
        runs = [child.name for child in sorted(path.iterdir()) if child.is_dir() and holds_a_run(child)]
        if runs:
            kind = "a sweep" if (path / SUMMARY).exists() else "a folder of runs"
            raise InputError(f"{path}: is {kind}. Give one of its run directories, such as {path / runs[0]}.")
        raise InputError(f"{path}: holds no {logs.RESULTS}. {remedy}")
    if is_ours(path / PARAMS) is False:
        raise InputError(f"{path}: holds a run of another tool.")


def _as_array(values: list[Any]) -> np.ndarray:
    """Returns integers if every value is one, and otherwise floats, with NaN for None."""
    array = np.array(values)
    return array if array.dtype.kind == "i" else array.astype(np.float64)
