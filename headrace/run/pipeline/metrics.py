"""The coordinator's running totals of episodes, policy lag, losses and busy time."""

from collections import deque
from dataclasses import replace
from typing import Any

from headrace.buffer.plan import ReplayPlan
from headrace.core.messages import Fragment, LearnerResult, RunStats, Span
from headrace.core.return_bounds import widened

MAX_SPANS = 100_000


class RunMetrics:
    """Adds up what fragments and learner results say about the run, for the driver's results and its trace."""

    def __init__(self, plan: ReplayPlan) -> None:
        self._first_reporting_runner = plan.first_reporting_runner
        self._totals = RunStats()
        self._recent_episodes: deque[tuple[float, int]] = deque(maxlen=plan.episode_window)
        self._recent_metrics: deque[dict[str, float]] = deque(maxlen=plan.episode_window)
        self._spans: deque[Span] = deque(maxlen=MAX_SPANS if plan.traces else 0)

    def record_fragment(self, fragment: Fragment, lag: int) -> None:
        """Counts a fragment whose policy was `lag` updates old when it arrived."""
        totals = self._totals
        totals.episodes += len(fragment.episodes)
        totals.agent_steps += fragment.agent_steps
        if fragment.runner >= self._first_reporting_runner:
            self._recent_episodes.extend(fragment.episodes)
            self._recent_metrics.extend(fragment.episode_metrics)
        if fragment.steps:
            older_by = fragment.weights_version - fragment.version_ahead if fragment.steps_ahead else 0
            totals.lag_sum += lag * fragment.steps + older_by * fragment.steps_ahead
            totals.lag_max = max(totals.lag_max, lag + older_by)
        totals.seconds["env"] += fragment.env_s
        totals.seconds["inference"] += fragment.inference_s
        details = {"steps": fragment.steps, "env_s": fragment.env_s, "inference_s": fragment.inference_s}
        collect_s = fragment.env_s + fragment.inference_s
        self._spans.append(Span(f"runner {fragment.runner + 1}", "collect", fragment.ended_at, collect_s, details))

    def record_result(self, result: LearnerResult, updates: int) -> None:
        """Counts a block of so many updates."""
        totals = self._totals
        totals.metrics = result.metrics
        if totals.first_q_mean is None:
            totals.first_q_mean = result.metrics.get("q_mean")
        if result.return_bounds:
            totals.return_bounds = widened(totals.return_bounds, result.return_bounds)
        if alpha := result.metrics.get("alpha"):
            alpha *= result.metrics.get("reward_scale") or 1.0  # into the units of the env's rewards
            bonus = alpha * (result.metrics.get("entropy") or 0.0)
            totals.highest_alpha = max(totals.highest_alpha, alpha)
            totals.lowest_entropy_bonus = min(totals.lowest_entropy_bonus, bonus)
        totals.compilations = result.compilations
        totals.waited_s += result.waited_s
        totals.seconds["update"] += result.busy_s
        totals.seconds["transfer"] += result.transfer_s
        if updates:
            details: dict[str, float] = {"updates": updates, "published": int(result.weights.vector is not None)}
            self._spans.append(Span("feed", "transfer", result.transferred_at, result.transfer_s, {}))
            self._spans.append(Span("learner", "update", result.ended_at, result.busy_s, details))

    def totals(self) -> RunStats:
        """Returns a copy of the totals."""
        return replace(
            self._totals,
            seconds=self._totals.seconds.copy(),
            recent_episodes=list(self._recent_episodes),
            recent_metrics=list(self._recent_metrics),
        )

    def take_spans(self) -> list[Span]:
        """Returns the spans that have been recorded since the last call."""
        spans = list(self._spans)
        self._spans.clear()
        return spans

    def state(self) -> dict[str, Any]:
        """Returns the totals that go on across a resume, as plain JSON."""
        of_agents = {"agent_steps": self._totals.agent_steps} if self._totals.agent_steps else {}
        return of_agents | {
            "episodes": self._totals.episodes,
            "lag_max": self._totals.lag_max,
            "recent_episodes": list(self._recent_episodes),
            "recent_metrics": list(self._recent_metrics),
        }

    def restore(self, state: dict[str, Any]) -> None:
        self._totals = RunStats(episodes=state["episodes"], lag_max=state["lag_max"])
        self._totals.agent_steps = state.get("agent_steps", 0)
        self._recent_episodes.extend((episode_return, length) for episode_return, length in state["recent_episodes"])
        self._recent_metrics.extend(state["recent_metrics"])
