"""Progress on stderr: one live line on a terminal, plain lines anywhere else."""

import sys
import time
from collections import deque
from typing import Self

from rich.console import Console
from rich.live import Live
from rich.text import Text

from headrace.configs import metrics
from headrace.run.results import Row

LIVE_EVERY_S = 0.25
PLAIN_EVERY_S = 5.0
RATE_WINDOW_S = 5.0
UPDATES = "learners/num_updates_lifetime"


class Progress:
    def __init__(self, stop: dict[str, float], envs_run_here: bool) -> None:
        self._stop = stop
        self._history: deque[Row] = deque(maxlen=round(RATE_WINDOW_S / LIVE_EVERY_S))
        self._history.append(dict.fromkeys((metrics.TIME, metrics.STEPS, metrics.ITERATION, UPDATES), 0))
        self._noted_at = self._printed_at = -PLAIN_EVERY_S
        self._console = Console(file=sys.stderr, highlight=False)
        self._live = None
        if sys.stderr.isatty() and not self._console.is_dumb_terminal:
            # An env in this process may stop at a breakpoint, and the debugger needs the terminal as it is.
            redirect = not envs_run_here
            self._live = Live(
                console=self._console,
                auto_refresh=False,
                redirect_stdout=redirect and sys.stdout.isatty(),
                redirect_stderr=True,
            )

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
            self._console.show_cursor(True)
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    @property
    def due(self) -> bool:
        return time.monotonic() - self._noted_at >= LIVE_EVERY_S

    def show(self, row: Row, last: bool = False) -> None:
        self._noted_at = now = time.monotonic()
        self._history.append(row)
        if self._live:
            self._live.update(Text(self._line(last)), refresh=True)
        elif last or now - self._printed_at >= PLAIN_EVERY_S:
            self._printed_at = now
            print(self._line(last), file=sys.stderr, flush=True)

    def _line(self, last: bool) -> str:
        row = self._history[-1]
        parts = [
            _clock(row[metrics.TIME]),
            f"{row[metrics.STEPS]:,} steps",
            f"return {_number(row[metrics.RETURN])}",
            f"{self._rate(metrics.STEPS):,.0f} steps/s",
            f"{self._rate(UPDATES):,.0f} updates/s",
            f"ratio {_number(row['replay/ratio'])}",
        ]
        limits = [
            key for key in (metrics.STEPS, metrics.TIME, metrics.ITERATION) if key in self._stop and self._rate(key)
        ]
        if limits and not last:
            left = min((self._stop[key] - row[key]) / self._rate(key) for key in limits)
            parts.append(f"{'<' if len(limits) < len(self._stop) else ''}{_clock(left)} left")
        return "  ".join(parts)

    def _rate(self, key: str) -> float:
        first, latest = self._history[0], self._history[-1]
        seconds = latest[metrics.TIME] - first[metrics.TIME]
        return (latest[key] - first[key]) / seconds if seconds > 0 else 0.0


def _number(value: float | None) -> str:
    return "-" if value is None else f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
