"""The replay role: the table, the limiter, the newest weights and the run's totals. It never blocks."""

import time
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.buffer.chunks import Seal, seal_in_heap
from headrace.buffer.limiter import RateLimiter
from headrace.buffer.plan import ReplayPlan
from headrace.buffer.storage import save_table
from headrace.buffer.table import Table, load_kernels
from headrace.checked_files import Listing
from headrace.messages import Draw, Fragment, Grant, Report, Status, Weights


class ReplayService:
    def __init__(self, plan: ReplayPlan, seal: Seal = seal_in_heap) -> None:
        load_kernels(plan.layout)
        self.plan = plan
        self.table = Table(plan.layout, plan.pace.runners * plan.pace.envs_per_runner, plan.seed, seal)
        self.limiter = RateLimiter(plan.pace)
        self.paused = False
        self._weights: Weights | None = None
        self._totals = Status()
        self._episodes: deque[tuple[float, int]] = deque(maxlen=plan.episode_window)
        self._granted_at: dict[int, float] = {}
        self._delivered: set[int] = set()

    def grant(self, runner: int, weights_version: int) -> Grant | None:
        if self.paused or self._weights is None or not (vector_steps := self.limiter.grant(runner)):
            return None
        self._granted_at[runner] = time.monotonic()
        newer = self._weights if self._weights.version != weights_version else None
        return Grant(vector_steps, self.limiter.steps, newer)

    def insert(self, fragment: Fragment) -> None:
        streams = fragment.envs + fragment.runner * self.plan.pace.envs_per_runner
        self.table.insert(fragment.records, streams, fragment.priorities)
        lag = self.limiter.trained - fragment.weights_version
        self.limiter.collected(fragment.runner, fragment.steps, lag, can_sample=self.table.size > 0)
        self._totals.lag_sum += lag * fragment.steps
        self._totals.lag_max = max(self._totals.lag_max, lag)
        if fragment.steps:
            self._delivered.add(fragment.runner)
        self._totals.episodes += len(fragment.episodes)
        if fragment.runner >= self.plan.first_reporting_runner:
            self._episodes.extend(fragment.episodes)

    def forget(self, runner: int) -> bool:
        """This runner is gone: take back its grant and drop its open windows. Returns whether it made a step."""
        envs = self.plan.pace.envs_per_runner
        self.limiter.granted.pop(runner, None)
        self.table.abandon(slice(runner * envs, (runner + 1) * envs))
        delivered = runner in self._delivered
        self._delivered.discard(runner)
        return delivered

    def draw(self, flush: bool = False) -> Draw | None:
        if not (updates := self.limiter.draw(flush or self.paused)):
            return None
        return Draw(self.table.sample(updates * self.plan.batch_size, self.plan.beta), updates, self.limiter.steps)

    def report(self, report: Report) -> None:
        if report.ids is not None and report.priorities is not None:
            self.table.update_priorities(report.ids, report.priorities)
        self._weights = report.weights
        self.limiter.finished(report.weights.version, report.busy_s)
        self._totals.metrics = report.metrics
        self._totals.busy_s += report.busy_s
        self._totals.waited_s += report.waited_s
        self._totals.compilations = report.compilations

    def save(self, directory: Path) -> tuple[dict[str, Any], Listing]:
        return save_table(self.table, directory)

    def status(self) -> Status:
        limiter, table, now = self.limiter, self.table, time.monotonic()
        return replace(
            self._totals,
            env_steps=limiter.steps,
            recent_episodes=list(self._episodes),
            updates=limiter.trained,
            steps_since_warm_up=limiter.steps_since_warm_up,
            replay={
                "size": table.size,
                "bytes": table.nbytes,
                "num_incomplete_rows_dropped": table.incomplete_rows_dropped,
                "num_late_priorities_dropped": table.late_priorities_dropped,
            },
            collecting_for_s={runner: now - self._granted_at[runner] for runner in limiter.granted},
            updates_owed=limiter.earned - limiter.trained,
            updates_in_flight=limiter.drawn - limiter.trained,
        )
