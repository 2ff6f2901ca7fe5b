"""The replay role as a threaded Ray actor: callers wait their turn here, and chunks are sealed into plasma."""

import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import ray

from headrace.buffer.plan import ReplayPlan
from headrace.checked_files import Listing
from headrace.messages import Closed, Draw, Fragment, Grant, Report, Status

# A caller that gets None after this long asks again, so no call is left open for ever.
TURN_WAIT_S = 1.0


def seal_in_plasma(chunk: np.ndarray) -> np.ndarray:
    """The view pins the object, so it outlives every runner and is freed when the table drops the view."""
    return ray.get(ray.put(chunk))


class ReplayActor:
    def __init__(self, plan: ReplayPlan) -> None:
        # Imported here because the driver imports this class too, and needs no Numba.
        from headrace.buffer.service import ReplayService

        self._service = ReplayService(plan, seal_in_plasma)
        self._lock = threading.Lock()
        self._runners_turn = threading.Condition(self._lock)
        self._learners_turn = threading.Condition(self._lock)
        self._drivers_turn = threading.Condition(self._lock)
        self._driver_is_due: Callable[[], bool] = lambda: False
        self._incarnations = [0] * plan.pace.runners
        self._closed = False
        self._service.paused = True  # until the driver has seen every role start

    def insert(self, incarnation: int, fragment: Fragment) -> None:
        with self._lock:
            if incarnation != self._incarnations[fragment.runner] or self._closed:
                return
            promised = self._service.limiter.granted.get(fragment.runner, 0)
            self._service.insert(fragment)
            self._learners_turn.notify()
            self._wake_driver()
            if fragment.steps < promised:
                # Near the step limit, another runner may be waiting for the steps handed back.
                self._runners_turn.notify()

    def exchange(self, runner: int, incarnation: int, fragment: Fragment | None, version: int) -> Grant | Closed | None:
        """Store a runner's fragment, then wait for its next grant."""

        def turn() -> Grant | Closed | None:
            if self._closed or incarnation != self._incarnations[runner]:
                return Closed()
            return self._service.grant(runner, version)

        if fragment is not None:
            self.insert(incarnation, fragment)
        with self._lock:
            return self._runners_turn.wait_for(turn, TURN_WAIT_S)

    def draw(self) -> Draw | Closed | None:
        with self._lock:
            return self._learners_turn.wait_for(lambda: Closed() if self._closed else self._service.draw(), TURN_WAIT_S)

    def report(self, report: Report) -> None:
        with self._lock:
            self._service.report(report)
            self._wake_workers()
            self._wake_driver()

    def forget(self, runner: int) -> bool:
        """Calls that the dead runner still has under way are ignored from here on."""
        with self._lock:
            self._incarnations[runner] += 1
            self._wake_workers()
            return self._service.forget(runner)

    def advance(self, until_steps: int | None, wait_s: float) -> Status:
        """Let the runners work, and wait until they have made this many steps or the time is up."""
        limiter = self._service.limiter
        return self._status_when(False, lambda: until_steps is not None and limiter.steps >= until_steps, wait_s)

    def settle(self, wait_s: float) -> Status:
        """Hold the runners back, and wait until all their steps are stored and trained on or the time is up."""
        return self._status_when(True, lambda: self._service.status().idle, wait_s)

    def save(self, directory: Path) -> tuple[dict[str, Any], Listing]:
        with self._lock:
            return self._service.save(directory)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._wake_workers()

    def _status_when(self, paused: bool, due: Callable[[], bool], wait_s: float) -> Status:
        with self._lock:
            if paused != self._service.paused:
                self._service.paused = paused
                self._wake_workers()
            self._driver_is_due = due
            self._drivers_turn.wait_for(due, wait_s)
            return self._service.status()

    def _wake_workers(self) -> None:
        self._runners_turn.notify_all()
        self._learners_turn.notify()

    def _wake_driver(self) -> None:
        if self._driver_is_due():
            self._drivers_turn.notify()
