"""Prints a run's messages and progress to stderr. On a terminal or in a notebook, progress is one live line."""

import logging
import math
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from headrace.configs import result_keys
from headrace.configs.schema.common import Settings
from headrace.core.streams import open_missing_streams
from headrace.run.reporting.bottleneck import verdict
from headrace.run.reporting.notebook import NotebookLine, is_in_notebook
from headrace.run.reporting.progress_line import Pace, Status, format_duration, legend, progress_line
from headrace.run.reporting.results import FlatResult

LIVE_EVERY_S = 0.25
PLAIN_EVERY_S = 5.0
RATE_WINDOW_S = 5.0
ADVISE_AFTER_S = 10.0  # This counts from the first measurement of where the time goes.
BACKDATE_S = 0.001  # Any short time will do; see `_backdated`.

# These keys grow steadily, so the time left until a stop condition on them can be estimated.
_STEADY_KEYS = (result_keys.STEPS, result_keys.UPDATES, result_keys.TRAINED, result_keys.TIME, result_keys.ITERATION)

log = logging.getLogger("headrace")


class Progress:
    """Keeps a run's progress line up to date, and measures the rates and the time left that it shows."""

    def __init__(self, settings: Settings, stop: dict[str, float]) -> None:
        self._settings = settings
        self._stop = stop
        self._was_warming_up = False
        self._advise_at_s: float | None = None
        # Rates are measured from the oldest of these results to the newest.
        self._history: deque[FlatResult] = deque(maxlen=round(RATE_WINDOW_S / LIVE_EVERY_S))
        self._updated_at = -PLAIN_EVERY_S
        self._printed_at = -PLAIN_EVERY_S
        self._console = Console(file=sys.stderr, highlight=False, soft_wrap=True)
        self._notebook_line = NotebookLine() if is_in_notebook() else None
        self._live: Live | None = None
        if sys.stderr.isatty() and not self._console.is_dumb_terminal:
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                # An env in this process may stop at a breakpoint, and the debugger needs the terminal as it is.
                redirect_stdout=settings.num_env_runners > 0 and sys.stdout.isatty(),
                redirect_stderr=True,
            )

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
            self._console.show_cursor(True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            with suppress(OSError):
                self._live.stop()

    def offer(self, make_status: Callable[[], Status]) -> None:
        """Shows the status that `make_status` returns, but calls it only if the display is due for an update."""
        if time.monotonic() - self._updated_at < LIVE_EVERY_S:
            return
        status = make_status()
        if not self._history:
            log.info(legend(self._settings))
        self._advise(status)
        self._show(status, last=False)

    def show_last(self, result: FlatResult) -> None:
        """Shows the run's last result, whenever the one before was shown."""
        self._show(Status(result), last=True)

    def _advise(self, status: Status) -> None:
        """Says once, while there is still time to act on it, where the run's time goes."""
        if status.time_shares is None:
            return
        time_s = status.result[result_keys.TIME]
        if self._advise_at_s is None:
            self._advise_at_s = time_s + ADVISE_AFTER_S
        if time_s >= self._advise_at_s:
            self._advise_at_s = math.inf
            log.info(verdict(status.time_shares, self._settings, heading="So far, time at work"))

    def _show(self, status: Status, last: bool) -> None:
        """Updates the live line, or prints a plain one if that is due."""
        now = time.monotonic()
        self._updated_at = now
        self._remember(status)
        if self._live:
            with suppress(OSError):
                self._live.update(Text(self._line(status, last, self._console.width - 1)), refresh=True)
        elif self._notebook_line:
            self._notebook_line.update(self._line(status, last))
        elif last or now - self._printed_at >= PLAIN_EVERY_S:
            self._printed_at = now
            log.info(self._line(status, last))

    def _remember(self, status: Status) -> None:
        result = status.result
        if not self._history or result[result_keys.TIME] < self._history[-1][result_keys.TIME]:
            # The run has just started, or has gone back to a checkpoint.
            self._history.clear()
            self._history.append(_backdated(result))
        elif self._was_warming_up and status.warm_up_end is None:
            # Steps are much faster in warm-up, so the rates start afresh from its last result.
            self._history = deque([self._history[-1]], self._history.maxlen)
        self._was_warming_up = status.warm_up_end is not None
        self._history.append(result)

    def _line(self, status: Status, last: bool, width: int | None = None) -> str:
        pace = Pace(
            self._rate(result_keys.STEPS), self._rate(result_keys.UPDATES), None if last else self._left(status)
        )
        return progress_line(status, pace, self._settings, width)

    def _left(self, status: Status) -> str | None:
        """Returns the time until a stop condition, with < or > if it is only a bound, or None if it is unknown."""
        predictable = [key for key in _STEADY_KEYS if key in self._stop and self._rate(key)]
        if not predictable:
            return None
        left_s, nearest = min(((self._stop[key] - status.result[key]) / self._rate(key), key) for key in predictable)
        may_stop_sooner = len(predictable) < len(self._stop)
        will_slow_down = status.warm_up_end is not None and nearest != result_keys.TIME
        if may_stop_sooner and will_slow_down:
            return None
        bound = "<" if may_stop_sooner else ">" if will_slow_down else ""
        return bound + format_duration(left_s)

    def _rate(self, key: str) -> float:
        """Returns by how much this key has lately grown in a second."""
        oldest = self._history[0]
        newest = self._history[-1]
        seconds = newest[result_keys.TIME] - oldest[result_keys.TIME]
        return (newest[key] - oldest[key]) / seconds if seconds > 0 else 0.0


class _StderrHandler(logging.Handler):
    """Prints each message after a prefix, to whichever stream `sys.stderr` is then. The live display replaces it."""

    def __init__(self, prefix: str) -> None:
        super().__init__()
        self._prefix = prefix

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # A full disk or a closed pipe must not end the run.
            print(self._prefix + record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def messages_on_stderr(prefix: str = "") -> Iterator[None]:
    """Prints Headrace's log messages to stderr during the block, and passes none on to the program's own logging."""
    open_missing_streams()
    handler = _StderrHandler(prefix)
    previous_level = log.level
    previous_propagate = log.propagate
    if not any(isinstance(other, _StderrHandler) for other in log.handlers):
        log.addHandler(handler)
    log.setLevel(previous_level or logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(previous_level)
        log.propagate = previous_propagate


def _backdated(result: FlatResult) -> FlatResult:
    """Returns the result as it would have been a moment earlier, at its own iteration's speed.

    This gives the first result a predecessor from which rates can be measured.
    """
    rates = {
        result_keys.TIME: 1,
        result_keys.STEPS: result["num_env_steps_per_s"] or 0,
        result_keys.UPDATES: result["learners/num_updates_per_s"] or 0,
    }
    return result | {key: result[key] - BACKDATE_S * rate for key, rate in rates.items()}
