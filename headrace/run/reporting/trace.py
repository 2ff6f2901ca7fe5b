"""Writes the timeline of every role's work for `--profile`, in the Trace Event format of Perfetto and Chrome."""

import json
import logging
from collections import deque
from pathlib import Path
from typing import Any, Self

from headrace.core.messages import Span
from headrace.core.outages import StorageError
from headrace.core.paths import replace_contents
from headrace.run.pipeline.base import Pipeline
from headrace.run.reporting.results import FlatResult

TRACE = "trace.json"
MAX_SPANS = 200_000  # The newest are kept.

log = logging.getLogger("headrace")


class Trace:
    """Collects the roles' spans during a run, and writes them to trace.json when it ends."""

    def __init__(self, run: Path) -> None:
        self._path = run / TRACE
        self._spans: deque[Span] = deque(maxlen=MAX_SPANS)

    def note(self, result: FlatResult, pipeline: Pipeline) -> None:
        """Takes the spans that the pipeline has recorded since the last result."""
        self._spans.extend(pipeline.take_spans())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if not self._spans:
            return
        try:
            replace_contents(self._path, json.dumps({"traceEvents": self._events()}).encode())
            log.info(f"Trace: {self._path}")
        except (OSError, StorageError) as error:
            log.warning(f"{self._path} could not be written: {error}")

    def _events(self) -> list[dict[str, Any]]:
        """Returns an "M" event that names a thread for each role, and an "X" event for each span, in microseconds."""
        began = min(span.ended_at - span.seconds for span in self._spans)
        roles = sorted({span.role for span in self._spans})
        thread_ids = {role: number for number, role in enumerate(roles, start=1)}
        names = [
            {"ph": "M", "name": "thread_name", "pid": 1, "tid": thread_id, "args": {"name": role}}
            for role, thread_id in thread_ids.items()
        ]
        return names + [
            {
                "ph": "X",
                "name": span.name,
                "pid": 1,
                "tid": thread_ids[span.role],
                "ts": round(1e6 * (span.ended_at - span.seconds - began)),
                "dur": int(1e6 * span.seconds),
                "args": span.details,
            }
            for span in self._spans
        ]
