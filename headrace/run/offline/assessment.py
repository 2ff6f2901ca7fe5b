"""Judges an offline run's policy by the data alone: on held-out episodes, and by fitted Q evaluation."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from headrace.configs import result_keys
from headrace.learner.fqe import FittedQEvaluation
from headrace.learner.held_out import GreedyPolicy
from headrace.learner.learner import Learner
from headrace.run.offline.loading import LoadedData
from headrace.run.pipeline.plan import Plan
from headrace.run.reporting.results import FlatResult


class Assessment:
    """Measures the learner's current policy when asked, and gives the `offline/` keys of a result."""

    def __init__(self, learner: Learner, plan: Plan, data: LoadedData, return_mean: float, fqe_updates: int) -> None:
        self.fqe_updates = fqe_updates
        self._learner = learner
        self._plan = plan
        self._data = data
        self._policy = GreedyPolicy(learner.algorithm, plan.specs, plan.settings.frame_stack)
        self._metrics: FlatResult = dict.fromkeys(result_keys.OFFLINE_METRICS)
        self._metrics[result_keys.DATA_RETURN] = return_mean
        self._metrics[result_keys.DATA_DISCOUNTED_RETURN] = data.discounted_return_mean
        self._estimated_at: int | None = None  # the learner's updates at the last fitted Q evaluation

    @property
    def lacks_estimate(self) -> bool:
        """Whether the run makes fitted Q evaluations, and has none of the current policy."""
        return self.fqe_updates > 0 and self._estimated_at != self._learner.updates

    def metrics(self) -> FlatResult:
        """Returns the latest figures. An estimate of the return is left out once the policy has changed."""
        return self._metrics | ({result_keys.FQE_RETURN: None} if self.lacks_estimate else {})

    def measure_held_out(self, normaliser: np.ndarray | None) -> None:
        """Measures the TD error and the action distance, if any episodes are held out."""
        if self._data.held_out:
            fit = self._policy.fit(self._learner.state.algorithm, normaliser, self._data.held_out)
            self._metrics[result_keys.HELD_OUT_TD_ERROR] = fit.td_error
            self._metrics[result_keys.HELD_OUT_DISTANCE] = fit.action_distance

    def estimate_return(self, normaliser: np.ndarray | None, should_stop: Callable[[], bool]) -> None:
        """Runs fitted Q evaluation, which leaves no estimate if `should_stop` cuts it short."""
        assert self._data.transitions
        assert self._data.first_steps
        state = self._learner.state.algorithm
        _, next_actions = self._policy.actions(state, normaliser, self._data.transitions)
        first_actions, _ = self._policy.actions(state, normaliser, self._data.first_steps)
        estimate = self._fqe.estimate(next_actions, first_actions, self._plan.replay.seed, should_stop)
        if estimate is not None:
            self._metrics[result_keys.FQE_RETURN] = estimate
            self._estimated_at = self._learner.updates

    @cached_property
    def _fqe(self) -> FittedQEvaluation:
        data = self._data
        assert data.transitions
        assert data.first_steps
        return FittedQEvaluation(
            data.transitions,
            data.first_steps,
            data.horizons,
            self._plan.specs,
            data.obs_stats.normaliser(self._plan.specs),
            gamma=self._plan.settings.gamma,
            updates=self.fqe_updates,
        )
