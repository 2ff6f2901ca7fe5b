"""The driver of an offline run, whose steps are updates, and whose results also say how the policy fits the data."""

import logging
import math

from headrace.configs import result_keys
from headrace.configs.schema.offline import OfflineKeys
from headrace.core.messages import RunStats
from headrace.run.driver import Driver, ShowProgress
from headrace.run.offline.pipeline import OfflinePipeline
from headrace.run.reporting.progress_line import Status
from headrace.run.reporting.results import FlatResult

log = logging.getLogger("headrace")


class OfflineDriver(Driver):
    """Counts updates where `Driver` counts env steps, and has the policy assessed after each iteration."""

    _pipeline: OfflinePipeline
    _settings: OfflineKeys

    def assess(self) -> FlatResult:
        """Measures the current policy in every way that the data allows, and returns the `offline/` keys."""
        self._pipeline.assessment.measure_held_out(self._pipeline.policy_snapshot().normaliser)
        self._estimate_return()
        return self._pipeline.assessment.metrics()

    def bottleneck(self) -> str | None:
        fractions = self._time_account.at_end(self._last_stats, self._logged_time_s)
        if not fractions:
            return None
        listed = ", ".join(f"{part} {fractions[part]:.0%}" for part in ("replay", "transfer", "update"))
        return f"Time at work: {listed}. The rest went to evaluations, results and checkpoints."

    def warn_if_no_update(self) -> None:
        """Does nothing, since there is no warm-up to warn of."""

    @property
    def _steps_per_iteration(self) -> int:
        return self._settings.least_updates_per_iteration

    @property
    def _step_limit(self) -> int | None:
        """The number of updates at which a stop condition on updates, or on trained transitions, is reached."""
        stop = self._experiment.stop
        transitions_left = stop.get(result_keys.TRAINED, math.inf) - self._trained_at_start
        by_transitions = self._updates_at_start + transitions_left / self._settings.train_batch_size
        limit = min(stop.get(result_keys.UPDATES, math.inf), by_transitions)
        return None if math.isinf(limit) else max(0, math.ceil(limit))

    def _train_iteration(self, show: ShowProgress) -> RunStats:
        stats = super()._train_iteration(show)
        self._pipeline.assessment.measure_held_out(self._pipeline.policy_snapshot().normaliser)
        interval = self._settings.data_evaluation.fqe_interval
        if interval and self._current_iteration % interval == 0:
            self._estimate_return()
        return stats

    def _evaluate_at_end(self, stats: RunStats) -> None:
        super()._evaluate_at_end(stats)
        assessment = self._pipeline.assessment
        if assessment.lacks_estimate:
            log.info(f"Estimating the policy's return by fitted Q evaluation, in {assessment.fqe_updates:,} updates.")
            self._estimate_return()

    def _estimate_return(self) -> None:
        assessment = self._pipeline.assessment
        if assessment.lacks_estimate:
            normaliser = self._pipeline.policy_snapshot().normaliser
            assessment.estimate_return(normaliser, should_stop=lambda: bool(self._interrupts.received))

    def _make_status(self, stats: RunStats) -> Status:
        return Status(self._make_result(stats))

    def _make_result(self, stats: RunStats) -> FlatResult:
        return super()._make_result(stats) | self._pipeline.assessment.metrics()
