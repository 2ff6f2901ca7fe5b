"""Tells the driver when an evaluation or a checkpoint is due, by iterations, env steps or seconds of training."""

import math
from typing import NamedTuple

from headrace.configs.schema.intervals import parse_interval


class Position(NamedTuple):
    """How far a run has come, over all its resumes."""

    iterations: int
    env_steps: int
    seconds: float


class Timer:
    """Follows one interval through a run.

    Iterations and env steps come due at each multiple of the interval, so a resumed run keeps to the same ones. Seconds
    count from the last `restart`, so that an evaluation which takes longer than its interval leaves time to train.
    """

    def __init__(self, interval: int | str | None, start: Position) -> None:
        """Starts at the position of the run's last result. With an interval of 0 or None, it is never due."""
        self._length, self._unit = parse_interval(interval or 0)
        self._due_at = math.inf  # in env steps or in seconds
        if self._unit != "iterations":
            self._due_at = self._next_multiple(getattr(start, self._unit))

    @property
    def due_at_step(self) -> float:
        """The env step at which it next comes due, which is infinite unless it counts env steps."""
        return self._due_at if self._unit == "env_steps" else math.inf

    def has_run_out(self, now: Position) -> bool:
        """Returns whether an interval of env steps or seconds has passed. That holds until `restart` is called."""
        return self._unit != "iterations" and getattr(now, self._unit) >= self._due_at

    def is_due(self, now: Position) -> bool:
        """Returns whether it is due at the end of an iteration."""
        if self._unit == "iterations":
            return bool(self._length) and now.iterations % self._length == 0
        return self.has_run_out(now)

    def restart(self, now: Position) -> None:
        """Begins the next interval, once what was due has been done."""
        if self._unit == "env_steps":
            self._due_at = self._next_multiple(now.env_steps)
        elif self._unit == "seconds":
            self._due_at = now.seconds + self._length

    def _next_multiple(self, amount: float) -> float:
        return (amount // self._length + 1) * self._length
