"""SIGINT, SIGTERM and SIGHUP: while training, the first asks for a checkpoint, and a second stops at once."""

import signal
import threading
import time
from pathlib import Path
from typing import Any, NoReturn, Self

# `uv run` and `timeout` pass on a signal that the terminal has sent already. That is no second request.
ECHO_S = 1.0


class Interrupts:
    def __init__(self, listen: Path | None = None) -> None:
        """A sweep passes a signal on to its trials by making the file that they listen for."""
        self.tell: Path | None = None
        self._listen = listen
        self._signal: int | None = None
        self.training = False
        self.insistent = False  # there has been a second request
        self._received_at = 0.0
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            hang_up = [] if signal.getsignal(signal.SIGHUP) == signal.SIG_IGN else [signal.SIGHUP]  # as under nohup
            self._previous = {
                each: signal.signal(each, self._handle) for each in (signal.SIGINT, signal.SIGTERM, *hang_up)
            }
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler or signal.SIG_DFL)

    @property
    def received(self) -> int | None:
        return signal.SIGTERM if self._listen and self._listen.exists() else self._signal

    def leave(self) -> NoReturn:
        """End as the signal would have."""
        raise KeyboardInterrupt if self.received == signal.SIGINT else SystemExit(128 + (self.received or 0))

    def _handle(self, number: int, _frame: Any) -> None:
        if self._signal is None:
            self._signal, self._received_at = number, time.monotonic()
            if self.tell and self.tell.parent.exists():
                self.tell.touch()
            if not self.training:
                self.leave()
        elif time.monotonic() - self._received_at > ECHO_S:
            self.insistent = True
            self.leave()
