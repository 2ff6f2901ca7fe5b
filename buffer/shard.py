"""One shard of a run's replay: a table that some of the env runners write to."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

from headrace.buffer.chunks import Seal, seal_in_heap
from headrace.buffer.plan import ReplayPlan
from headrace.buffer.table import Table, load_kernels
from headrace.core.messages import Fragment, LearnerResult, RunStats, Span, TrainRequest

MAX_SPANS = 100_000


class Shard:
    """Stores fragments in its table. If it is the run's only shard, it is also the learner's batch source."""

    def __init__(self, plan: ReplayPlan, index: int, seal: Seal = seal_in_heap) -> None:
        load_kernels(plan.layout)
        self.steps_stored = 0
        self._batch_size = plan.batch_size
        self._runners = plan.runners_of(index)
        self._streams_per_runner = plan.limiter_config.envs_per_runner * plan.layout.specs.streams_per_env
        self._busy_s = 0.0
        is_traced = plan.traces and index == 0
        self._spans: deque[Span] = deque(maxlen=MAX_SPANS if is_traced else 0)
        streams = len(self._runners) * self._streams_per_runner
        self.table = Table(plan.layouts[index], streams, [plan.seed, index], seal)

    def store(self, fragment: Fragment) -> int:
        """Inserts a fragment's records, and returns how many transitions they completed."""
        with self._timed("insert"):
            streams = fragment.envs + self._streams_of(fragment.runner).start
            transitions = self.table.insert(fragment.records, streams, fragment.priorities, states=fragment.states)
        self.steps_stored += fragment.steps
        self.table.steps_held[self._streams_of(fragment.runner).start] = fragment.steps_held
        return transitions

    def sample_block(self, request: TrainRequest) -> TrainRequest:
        """Returns the request with one batch for each of its updates."""
        with self._timed("sample"):
            block = self.table.sample(request.updates * self._batch_size, request.beta)
        return request._replace(block=block)

    def apply_priorities(self, result: LearnerResult) -> LearnerResult:
        """Gives the table the learner's new priorities, and returns the result without them."""
        if result.ids is None or result.priorities is None:
            return result
        with self._timed("priorities"):
            self.table.update_priorities(result.ids, result.priorities)
        return result._replace(ids=None, priorities=None)

    def abandon(self, runner: int) -> None:
        """Drops the incomplete n-step transitions of a runner that has died."""
        if runner in self._runners:
            self.table.abandon(self._streams_of(runner))

    def counts(self) -> dict[str, int]:
        """Returns this shard's part of a result's `replay` section."""
        table = self.table
        return {
            "size": table.size,
            "bytes": table.nbytes,
            "num_incomplete_rows_dropped": table.incomplete_rows_dropped,
            "num_late_priorities_dropped": table.late_priorities_dropped,
        }

    def add_to(self, stats: RunStats) -> RunStats:
        """Writes this shard's counts and busy time into the coordinator's stats, and returns those."""
        stats.replay = self.counts()
        stats.seconds["replay"] = self._busy_s
        return stats

    def take_spans(self) -> list[Span]:
        """Returns the spans that have been recorded since the last call."""
        spans = list(self._spans)
        self._spans.clear()
        return spans

    def _streams_of(self, runner: int) -> slice:
        first = self._runners.index(runner) * self._streams_per_runner
        return slice(first, first + self._streams_per_runner)

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        seconds = time.perf_counter() - began
        self._busy_s += seconds
        self._spans.append(Span("replay", name, time.time(), seconds, {}))
