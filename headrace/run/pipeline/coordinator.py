"""The coordinator tells the env runners and the learner how much to do next, and carries the weights between them."""

import time

import numpy as np

from headrace.buffer.limiter import RateLimiter
from headrace.buffer.plan import ReplayPlan
from headrace.core.messages import (
    CoordinatorState,
    Fragment,
    LearnerResult,
    PolicySnapshot,
    RolloutRequest,
    RunStats,
    TrainRequest,
    Weights,
)
from headrace.core.return_stats import ReturnStats
from headrace.core.running_stats import RunningMeanStd
from headrace.core.schedules import value_at
from headrace.run.pipeline.metrics import RunMetrics

RETURN_STATS = "return_stats"  # the key among a checkpoint's counts, if the run scales its rewards


class Coordinator:
    """Holds what the whole run shares: the rate limiter, the newest weights, the observation filter and the metrics.

    It holds no transitions, and it never blocks: a role that must wait gets None. `CoordinatorActor` adds the waiting.
    """

    def __init__(self, plan: ReplayPlan) -> None:
        self.limiter = RateLimiter(plan.limiter_config)
        self.metrics = RunMetrics(plan)
        self.runners_paused = False
        self.learner_paused = False
        self._plan = plan
        self._specs = plan.layout.specs
        self._weights: Weights | None = None
        self._obs_stats = RunningMeanStd.none(self._specs) if plan.filters_observations else None
        self._return_stats: ReturnStats | None = None  # only runs that scale their rewards report any
        self._can_sample = False
        self._requested_at: dict[int, float] = {}
        self._runners_with_steps: set[int] = set()

    def request_rollout(
        self, runner: int, weights_version: int, until_steps: int | None = None
    ) -> RolloutRequest | None:
        """Returns a runner's next request, with the newest weights unless it has them, or None if it must wait."""
        if self._weights is None:
            return None
        limiter = self.limiter
        if self.runners_paused or limiter.steps_left(until_steps) <= 0:
            return self.recall_steps_ahead(runner)
        vector_steps = limiter.request_steps(runner, until_steps)
        if not vector_steps:
            return None
        self._requested_at[runner] = time.monotonic()
        return RolloutRequest(
            vector_steps=vector_steps,
            env_steps=limiter.steps,
            weights=self._weights if self._weights.version != weights_version else None,
            normaliser=self._normaliser(),
            vector_steps_ahead=limiter.request_steps_ahead(runner),
        )

    def recall_steps_ahead(self, runner: int) -> RolloutRequest | None:
        """Returns a request for only the steps that a runner has made ahead, or None if it was allowed none."""
        if not self.limiter.recall_steps_ahead(runner):
            return None
        self._requested_at[runner] = time.monotonic()
        return RolloutRequest(vector_steps=0, env_steps=self.limiter.steps, weights=None)

    def record_fragment(self, fragment: Fragment, stored_transitions: int) -> None:
        """Counts a fragment that a shard has stored. Its env steps allow the learner more updates."""
        self._can_sample |= stored_transitions > 0
        lag = self.limiter.updates_done - fragment.weights_version
        self.limiter.record_steps(fragment.runner, fragment.steps, lag, self._can_sample)
        if fragment.steps:
            self._runners_with_steps.add(fragment.runner)
        self._merge_obs_stats(fragment.obs_stats)
        if fragment.return_stats:
            self._return_stats = fragment.return_stats.merged(self._return_stats)
        self.metrics.record_fragment(fragment, lag)

    def record_demonstrations(self, obs_stats: RunningMeanStd | None, in_replay: bool) -> None:
        """Counts demonstrations for the observation filter. They are not env steps, and allow no updates."""
        self._can_sample |= in_replay
        self._merge_obs_stats(obs_stats)

    def forget_runner(self, runner: int) -> bool:
        """Cancels the request of a runner that is gone, and returns whether it had made any step."""
        self.limiter.cancel_steps(runner)
        made_steps = runner in self._runners_with_steps
        self._runners_with_steps.discard(runner)
        return made_steps

    def request_training(self, flush: bool = False) -> TrainRequest | None:
        """Returns the learner's next request, still without its block, or None if it must wait.

        With `flush`, or while the runners are paused, even a single update that is due makes a request.
        """
        limiter = self.limiter
        if self.learner_paused:
            updates = limiter.request_final_update()
        else:
            updates = limiter.request_updates(flush or self.runners_paused)
        if not updates:
            return None
        return TrainRequest(
            block=None,
            updates=updates,
            env_steps=limiter.steps,
            normaliser=self._normaliser(),
            beta=float(value_at(limiter.steps, self._plan.beta)),
            wants_weights=limiter.weights_requested == limiter.updates_dispatched,
            return_stats=self._return_stats,
        )

    def record_result(self, result: LearnerResult) -> None:
        """Keeps the learner's new weights for the next rollout requests, and counts its updates."""
        with_weights = result.weights.vector is not None
        if with_weights and result.weights.version >= self.limiter.weights_published:
            self._weights = result.weights
        self.metrics.record_result(result, updates=max(0, result.weights.version - self.limiter.updates_done))
        self.limiter.max_block_updates = result.max_block_updates or self._plan.limiter_config.max_block_updates
        self.limiter.has_large_weights = result.has_large_weights
        self.limiter.record_updates(result.weights.version, result.busy_s, with_weights)

    def policy_snapshot(self) -> PolicySnapshot:
        assert self._weights is not None
        return PolicySnapshot(self._weights, self._normaliser())

    def stats(self) -> RunStats:
        """Returns the run's totals, without those of the replay."""
        limiter = self.limiter
        now = time.monotonic()
        stats = self.metrics.totals()
        stats.env_steps = limiter.steps
        stats.updates = limiter.updates_done
        stats.warm_up_end = limiter.warm_up_end
        stats.steps_since_warm_up = limiter.steps_since_warm_up
        stats.updates_since_warm_up = limiter.updates_since_warm_up
        stats.collecting_for_s = {runner: now - self._requested_at[runner] for runner in limiter.steps_requested}
        stats.runners_ahead = len(limiter.steps_ahead)
        stats.updates_owed = limiter.updates_allowed - limiter.updates_done
        stats.updates_in_flight = limiter.updates_dispatched - limiter.weights_published
        return stats

    def state(self) -> CoordinatorState:
        """Returns what a checkpoint keeps of the coordinator. The weights are saved from the learner."""
        counts = self.metrics.state() | {"limiter": self.limiter.state()}
        if self._return_stats:
            counts[RETURN_STATS] = self._return_stats._asdict()
        return CoordinatorState(counts, self._obs_stats)

    def restore(self, state: CoordinatorState, can_sample: bool) -> None:
        """Continues from a checkpoint. `can_sample` says whether the replay was restored with any transitions."""
        self.metrics.restore(state.counts)
        self.limiter.restore(state.counts["limiter"], can_sample)
        self._obs_stats = state.obs_stats
        if RETURN_STATS in state.counts:
            self._return_stats = ReturnStats(**state.counts[RETURN_STATS])
        self._can_sample = can_sample

    def _merge_obs_stats(self, new: RunningMeanStd | None) -> None:
        if self._obs_stats and new:
            self._obs_stats = self._obs_stats.merged(new)

    def _normaliser(self) -> np.ndarray | None:
        return self._obs_stats.normaliser(self._specs) if self._obs_stats else None
