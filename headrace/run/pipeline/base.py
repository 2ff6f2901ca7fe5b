"""The interface through which the driver runs the roles, whether they are Ray actors or objects in its own process."""

from typing import NamedTuple, Protocol

import numpy as np

from headrace.buffer.contents import Contents
from headrace.core.messages import CoordinatorState, Evaluation, PolicySnapshot, RunStats, Span, WeightLayout
from headrace.core.schedules import Rates

# A run that must end quickly goes on with the updates that are due for this long. A resumed run makes the rest.
OWED_UPDATES_S = 1.0
# It waits this long for an env that is in the middle of a step.
HURRY_S = 3.0


class Snapshot(NamedTuple):
    """The whole run at one moment, for a checkpoint. It does not change while training goes on."""

    arrays: dict[str, dict[str, np.ndarray]]  # the learner's, by the file that they go to
    policy: PolicySnapshot
    coordinator_state: CoordinatorState
    shards: list[Contents]


class PendingEvaluation(Protocol):
    """An evaluation that has been started."""

    def done(self, wait_s: float) -> bool:
        """Waits up to `wait_s`, and returns whether the result is there."""

    def result(self) -> Evaluation | None:
        """Waits for the evaluation and returns it, or None if the evaluator failed."""


class Pipeline(Protocol):
    """The env runners, the replay, the coordinator, the learner and the evaluators, connected and ready to train."""

    compile_time_s: float
    device: str
    weight_layout: WeightLayout

    @property
    def restarts(self) -> int:
        """How often an env runner has been replaced."""

    @property
    def healthy_runners(self) -> int:
        """How many env runners are at work."""

    @property
    def is_sound(self) -> bool:
        """Whether, as far as is known, the learner's state and the replay are whole and fit to be saved."""

    def advance(self, until_steps: int | None) -> RunStats:
        """Trains for a moment, and returns early once the run has made this many env steps."""

    def watch(self) -> None:
        """Supervises the roles once. The driver calls it while it waits for something else."""

    def drain(self, hurry: bool) -> RunStats:
        """Pauses the env runners, and waits until every step has been stored and trained on.

        In a hurry, or after a signal, it takes a few seconds: slow runners are left behind, and updates may stay due.
        """

    def snapshot(self, with_replay: bool, at_rest: bool) -> Snapshot:
        """Pauses the roles to take a snapshot. Unless `at_rest`, they then go on."""

    def set_learning_rates(self, rates: Rates) -> None:
        """Gives the learner a new value for each of its learning rates. The roles stay paused until `advance`."""

    def policy_snapshot(self) -> PolicySnapshot:
        """Returns the newest policy."""

    def take_spans(self) -> list[Span]:
        """Returns the spans of work that have been recorded since the last call."""

    def evaluate(self, env_steps: int, policy: PolicySnapshot) -> PendingEvaluation:
        """Starts an evaluation of the policy."""
