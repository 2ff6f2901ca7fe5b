"""Runs a run's evaluations one at a time, in the background of training, and keeps their latest metrics."""

import logging
from collections.abc import Callable

from headrace.checkpoint.manifest import Manifest
from headrace.configs.loading.experiment import Experiment
from headrace.configs.result_keys import PASSES_LEFT
from headrace.core.messages import PolicySnapshot, RunStats
from headrace.run.interrupts import Interrupts
from headrace.run.pipeline.base import PendingEvaluation, Pipeline
from headrace.run.reporting.results import FlatResult, evaluation_result, reached
from headrace.run.saving.best import BestPolicy

POLL_S = 0.1  # how long the driver waits at a time, between checks for signals and for lost roles
EVALUATION_PREFIX = "evaluation/"
EVALUATED_AT_UPDATES = "evaluation/num_updates_lifetime"

log = logging.getLogger("headrace")


class Evaluations:
    """Starts evaluations when the driver says that they are due, and offers each evaluated policy to `best`."""

    def __init__(
        self,
        experiment: Experiment,
        pipeline: Pipeline,
        interrupts: Interrupts,
        best: BestPolicy,
        last_result: FlatResult,
    ) -> None:
        self._stop = experiment.stop
        self._passes_to_stop = experiment.settings.evaluation_passes_to_stop
        self._pipeline = pipeline
        self._interrupts = interrupts
        self._best = best
        self._pending: tuple[PendingEvaluation, PolicySnapshot] | None = None
        # Every result repeats the metrics of the latest evaluation, also after a resume.
        resumed = {key: value for key, value in last_result.items() if key.startswith(EVALUATION_PREFIX)}
        self.metrics: FlatResult = evaluation_result(None) | resumed
        passes_left = self.metrics.pop(PASSES_LEFT, self._passes_to_stop)
        still_passes = reached(self.metrics, self._stop)  # A resumed run may have another threshold.
        self._record_passes_left(min(passes_left, self._passes_to_stop) if still_passes else self._passes_to_stop)

    @property
    def is_busy(self) -> bool:
        """Whether an evaluation is under way, so that no other can start."""
        return self._pending is not None and not self._pending[0].done(0)

    def update(self, stats: RunStats, make_manifest: Callable[[], Manifest], due: bool, wait: bool) -> bool:
        """Collects an evaluation that has finished, and starts a new one if one is `due` and none is under way.

        With `wait`, it waits for both. `make_manifest` describes the run, in case the evaluated policy is the best so
        far. It returns whether one that was due has been started, or is not needed since the weights are the same.
        """
        self._collect(make_manifest, wait)
        if not due or self._interrupts.received or self._pending:
            return False
        if self.metrics[EVALUATED_AT_UPDATES] != stats.updates:
            policy = self._pipeline.policy_snapshot()
            self._pending = self._pipeline.evaluate(stats.env_steps, policy), policy
            self._collect(make_manifest, wait)
        return True

    def _collect(self, make_manifest: Callable[[], Manifest], wait: bool) -> None:
        """Takes the metrics of the pending evaluation, if there is one and it has finished."""
        if not self._pending:
            return
        pending, policy = self._pending
        while wait and not self._interrupts.received and not pending.done(POLL_S):
            self._pipeline.watch()
        if not pending.done(0):
            return
        evaluation = pending.result()
        self._pending = None
        # An evaluation that failed, or that a signal cut short, leaves the earlier metrics in place.
        if evaluation and not (evaluation.cut_short and self._interrupts.received):
            passes_left = self.metrics.get(PASSES_LEFT, 1)
            self.metrics = evaluation_result(evaluation)
            has_passed = reached(self.metrics, self._stop) and not evaluation.cut_short
            self._record_passes_left(max(0, passes_left - 1) if has_passed else self._passes_to_stop)
            if evaluation.cut_short:
                log.warning("An evaluation was cut short by evaluation_sample_timeout_s.")
            else:
                self._best.offer(policy, make_manifest())

    def _record_passes_left(self, count: int) -> None:
        """Puts the count into the results, where it holds back the stop conditions on evaluations until it is 0."""
        if self._passes_to_stop > 1:
            self.metrics[PASSES_LEFT] = count
