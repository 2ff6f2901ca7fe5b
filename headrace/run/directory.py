"""The run directory: params.json, result.json, progress.csv and TensorBoard events, as Ray Tune writes them."""

import csv
import itertools
import json
import os
import re
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, Self

from headrace.checkpoint import checkpoints_in
from headrace.configs import metrics
from headrace.errors import InputError
from headrace.run.results import Row, nested

PARAMS, RESULTS, PROGRESS = "params.json", "result.json", "progress.csv"


def default_output(name: str) -> Path:
    stem = re.sub(r"[^\w-]+", "-", name)[:100] + time.strftime("-%Y%m%d-%H%M%S")
    candidates = (Path("runs", f"{stem}-{count}" if count > 1 else stem) for count in itertools.count(1))
    return next(path for path in candidates if not path.exists())


def check_unused(path: Path) -> None:
    existing = next(each for each in (path, *path.absolute().parents) if os.path.exists(each))
    if not existing.is_dir():
        raise InputError(f"--output: {existing} is a file, not a directory. Choose another path.")
    if existing == path and (
        any((path / name).exists() for name in (PARAMS, RESULTS, PROGRESS)) or checkpoints_in(path)
    ):
        raise _in_use(path)


def _in_use(path: Path) -> InputError:
    return InputError(f"--output: {path} already holds a run, which is never overwritten. Choose another directory.")


class RunDirectory:
    def __init__(self, path: Path, config: dict[str, Any]) -> None:
        self.path = path.absolute()
        self._made_here = not os.path.exists(path)
        self._files = ExitStack()
        self._has_rows = False
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            # Exclusive, so that of two runs started together only one gets the directory.
            with (self.path / PARAMS).open("x", encoding="utf-8") as file:
                json.dump(config, file, indent=2)
        except FileExistsError:
            raise _in_use(path) from None
        except OSError as error:
            raise InputError(f"--output: {path} cannot be written: {error.strerror}. Choose another path.") from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._files.close()
        if not self._has_rows and not checkpoints_in(self.path):
            # Nothing was recorded, so the same command may be tried again.
            with suppress(OSError):
                (self.path / PARAMS).unlink()
                if self._made_here:
                    self.path.rmdir()

    def write(self, row: Row) -> None:
        if not self._has_rows:
            self._open(list(row))
        self._results.write(json.dumps(nested(row), allow_nan=False) + "\n")
        self._table.writerow(row)
        self._events.write(row)

    def _open(self, columns: list[str]) -> None:
        self._has_rows = True
        self._results, progress = (
            self._files.enter_context((self.path / name).open("w", encoding="utf-8", newline="", buffering=1))
            for name in (RESULTS, PROGRESS)
        )
        self._table = csv.DictWriter(progress, columns)
        self._table.writeheader()
        self._events = EventFile(self.path)
        self._files.callback(self._events.close)


class EventFile:
    """One event for a whole row, written at once: no thread, no queue, and nothing to lose in a crash."""

    def __init__(self, directory: Path) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import RecordWriter

        self._event = Event
        self._writer = RecordWriter(str(directory / f"events.out.tfevents.{int(time.time())}.headrace"))
        self._writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())

    def write(self, row: Row) -> None:
        values = [{"tag": key, "simple_value": value} for key, value in row.items() if value is not None]
        event = self._event(wall_time=time.time(), step=row[metrics.STEPS], summary={"value": values})
        self._writer.write(event.SerializeToString())
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
