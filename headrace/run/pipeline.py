"""What the driver needs of the roles, wherever they run."""

from typing import NamedTuple, Protocol

import numpy as np

from headrace.buffer.contents import Contents
from headrace.messages import Evaluation, Published, Span, Status, Tally


class Snapshot(NamedTuple):
    """The run at one moment. It stays as it is while training goes on."""

    arrays: dict[str, dict[str, np.ndarray]]  # the learner's, by file
    policy: Published
    tally: Tally
    shards: list[Contents]


class PendingEvaluation(Protocol):
    def done(self, wait_s: float) -> bool: ...

    def result(self) -> Evaluation | None:
        """Waits for it. None if the evaluator failed."""


class Pipeline(Protocol):
    compile_time_s: float
    device: str
    weight_layout: list[tuple[str, tuple[int, ...], str]]

    @property
    def restarts(self) -> int: ...

    @property
    def healthy_runners(self) -> int: ...

    def advance(self, until_steps: int | None) -> Status:
        """Train for a moment, returning early once the run has made this many env steps."""

    def watch(self) -> None:
        """Supervise the roles while the driver waits for something else."""

    def settle(self, hurry: bool) -> Status:
        """Come to rest, with every step stored and trained on. In a hurry, a slow runner is not waited for."""

    def snapshot(self, with_replay: bool, at_rest: bool) -> Snapshot:
        """Pauses the learner for a moment, and unless at rest lets it go on."""

    def published(self) -> Published: ...

    def take_spans(self) -> list[Span]: ...

    def evaluate(self, env_steps: int, policy: Published) -> PendingEvaluation:
        """Start an evaluation."""
