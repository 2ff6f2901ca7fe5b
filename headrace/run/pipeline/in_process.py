"""The pipeline without Ray: the env runner and the learner take turns in the driver's process.

No decision depends on the clock, so a seeded run repeats exactly.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Self

from headrace.actors.envs.factory import EnvFactory
from headrace.buffer.sampler import BatchSource
from headrace.buffer.shard import Shard
from headrace.checkpoint.store import LEARNER, Checkpoint
from headrace.core.messages import (
    Evaluation,
    Fragment,
    LearnerResult,
    PolicySnapshot,
    RolloutRequest,
    RunStats,
    Span,
    TrainRequest,
)
from headrace.core.schedules import Rates
from headrace.errors import EnvError
from headrace.run.interrupts import Interrupts
from headrace.run.pipeline.base import OWED_UPDATES_S, Snapshot
from headrace.run.pipeline.coordinator import Coordinator
from headrace.run.pipeline.env_watch import EnvWatch
from headrace.run.pipeline.loops import env_runner_loop, learner_loop
from headrace.run.pipeline.plan import Plan
from headrace.run.pipeline.prefill import prefill
from headrace.run.preparation.demonstrations import Demonstrations

log = logging.getLogger("headrace")


class LocalClient:
    """Connects both loops to the coordinator and the shard by plain calls, and ends each loop after one turn.

    It is also the learner's `BatchSource`, so that it knows when an update begins.
    """

    def __init__(
        self, coordinator: Coordinator, shard: Shard, batches: BatchSource, has_time: Callable[[], bool]
    ) -> None:
        self.until_steps: int | None = None  # the total of env steps at which the runner's turn must end
        self.is_sound = True  # false during an insert or an update, since an exception would leave that half done
        self._coordinator = coordinator
        self._shard = shard
        self._batches = batches
        self._has_time = has_time
        self._request: RolloutRequest | None = None

    def submit(self, fragment: Fragment) -> None:
        self.is_sound = False
        self._coordinator.record_fragment(fragment, self._shard.store(fragment))
        self.is_sound = True

    def send(self, fragment: Fragment | None, weights_version: int) -> None:
        """The runner's turn is one fragment."""
        self._request = None
        if fragment is None:
            self._request = self._coordinator.request_rollout(0, weights_version, self.until_steps)
        else:
            self.submit(fragment)

    def next_request(self) -> RolloutRequest | None:
        return self._request

    def train_requests(self) -> Iterator[TrainRequest]:
        """The learner's turn is every update that is due, or as many as a run that must end has time for."""
        while True:
            self._coordinator.learner_paused = not self._has_time()
            request = self._coordinator.request_training(flush=True)
            if request is None:
                return
            yield request

    def sample_block(self, request: TrainRequest) -> TrainRequest:
        request = self._batches.sample_block(request)
        self.is_sound = False
        return request

    def apply_priorities(self, result: LearnerResult) -> LearnerResult:
        return self._batches.apply_priorities(result)

    def send_result(self, result: LearnerResult) -> None:
        self._coordinator.record_result(result)
        self.is_sound = True


@dataclass
class FinishedEvaluation:
    """A `PendingEvaluation` that was run on the spot."""

    evaluation: Evaluation | None

    def done(self, wait_s: float) -> bool:
        return True

    def result(self) -> Evaluation | None:
        return self.evaluation


class InProcessPipeline:
    """A `Pipeline` whose roles are plain objects. They work only while the driver is inside one of its methods."""

    restarts = 0
    healthy_runners = 1

    def __init__(
        self,
        plan: Plan,
        env_factory: EnvFactory | None,
        start: Checkpoint | None,
        demos: Demonstrations,
        interrupts: Interrupts | None = None,
    ) -> None:
        self._interrupts = interrupts or Interrupts()
        self._env_watch = EnvWatch(self._interrupts, plan.settings.stall_timeout_s)
        self._hurrying = False
        self._updates_deadline = math.inf

        # Python crashes if it exits while XLA's threads are computing.
        with self._interrupts.deferred():
            self.learner = plan.make_learner()
            if start:
                self.learner.restore(start.files.read_arrays(LEARNER))
            initial_result = self.learner.initial_result()
        self.compile_time_s = self.learner.compile_time_s
        self.device = self.learner.placement.name
        self.weight_layout = self.learner.weight_layout()

        self.shard = Shard(plan.replay, 0)
        self.coordinator = Coordinator(plan.replay)
        prefill(plan.replay, [self.shard.table], self.coordinator, start, demos)
        self.coordinator.record_result(initial_result)
        batches = plan.make_batch_source(self.shard, demos.share)
        self._client = LocalClient(self.coordinator, self.shard, batches, self._has_time_for_updates)

        with ExitStack() as envs:
            self._open_envs(plan, env_factory, envs)
            self._envs = envs.pop_all()

    def __enter__(self) -> Self:
        self._env_watch.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        try:
            with self._env_watch.watching("the env to close"):
                self._envs.close()
        except EnvError as error:
            log.warning(str(error))
        finally:
            self._env_watch.__exit__()
            self.learner.wait()

    @property
    def is_sound(self) -> bool:
        return self._client.is_sound

    def advance(self, until_steps: int | None) -> RunStats:
        """Gives the env runner a turn, and then the learner."""
        self._client.until_steps = until_steps
        try:
            env_runner_loop(
                self.runner,
                self._client,
                should_stop=self._env_watch.after_step,
                while_stepping=partial(self._env_watch.watching, "the env"),
            )
        finally:
            self.coordinator.forget_runner(0)  # cancels a request that an exception has left open
        return self.drain()

    def watch(self) -> None:
        """Does nothing, since no role runs while the driver waits."""

    def drain(self, hurry: bool = False) -> RunStats:
        self._hurrying = hurry
        learner_loop(self.learner, batches=self._client, client=self._client, overlap=False)
        return self.shard.add_to(self.coordinator.stats())

    def snapshot(self, with_replay: bool, at_rest: bool) -> Snapshot:
        shards = [self.shard.table.contents()] if with_replay else []
        return Snapshot(self.learner.snapshot(), self.policy_snapshot(), self.coordinator.state(), shards)

    def set_learning_rates(self, rates: Rates) -> None:
        self.learner.set_learning_rates(rates)
        self.compile_time_s = self.learner.compile_time_s

    def policy_snapshot(self) -> PolicySnapshot:
        return self.coordinator.policy_snapshot()

    def take_spans(self) -> list[Span]:
        return self.coordinator.metrics.take_spans() + self.shard.take_spans()

    def evaluate(self, env_steps: int, policy: PolicySnapshot) -> FinishedEvaluation:
        try:
            with self._env_watch.watching("the evaluation env"):
                evaluation = self._evaluator.play_as_configured(policy, env_steps, stop=self._env_watch.after_step)
        except EnvError:
            if not self._interrupts.received:
                raise
            evaluation = None  # the signal has interrupted a slow step, or has ended the env's simulator
        return FinishedEvaluation(evaluation)

    def _open_envs(self, plan: Plan, env_factory: EnvFactory | None, envs: ExitStack) -> None:
        """Builds the roles that have envs, and leaves it to `envs` to close them."""
        assert env_factory
        self.runner = plan.make_runner(env_factory, 0)
        envs.callback(self.runner.close)
        self._open_evaluator(plan, env_factory, envs)

    def _open_evaluator(self, plan: Plan, env_factory: EnvFactory, envs: ExitStack) -> None:
        if plan.settings.evaluators:
            self._evaluator = plan.make_evaluator(env_factory, 0)
            envs.callback(self._evaluator.close)

    def _has_time_for_updates(self) -> bool:
        """Returns whether another block may begin. The time limit starts at the first sign that the run must end."""
        if self._hurrying or self._interrupts.received:
            self._updates_deadline = min(self._updates_deadline, time.monotonic() + OWED_UPDATES_S)
        else:
            self._updates_deadline = math.inf
        return time.monotonic() < self._updates_deadline
