"""The roles taking turns in this process, with nothing left to the clock."""

import logging
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Self

from headrace.actors.envs import EnvMaker
from headrace.buffer.service import ReplayService
from headrace.buffer.shard import Shard
from headrace.checkpoint import LEARNER, Checkpoint
from headrace.cluster import machine
from headrace.errors import EnvError
from headrace.messages import Evaluation, Published, Span, Status
from headrace.run.demonstrations import Demonstrations
from headrace.run.pipeline import Snapshot
from headrace.run.plan import Plan

log = logging.getLogger("headrace")


@dataclass
class Evaluated:
    evaluation: Evaluation

    def done(self, wait_s: float) -> bool:
        return True

    def result(self) -> Evaluation:
        return self.evaluation


class InProcessPipeline:
    restarts = 0
    healthy_runners = 1

    def __init__(self, plan: Plan, maker: EnvMaker, start: Checkpoint | None, shown: Demonstrations) -> None:
        machine.limit_gpu_memory(plan.settings.real_gpus)
        self.learner = plan.make_learner()
        self.compile_time_s, self.device = self.learner.compile_time_s, self.learner.placement.name
        self.replay = ReplayService(plan.replay, Shard(plan.replay, 0))
        if start:
            self._restore(start)
        for episodes in shown.prefill:
            self.replay.shard.table.add_episodes(episodes)
        self.replay.count_demonstrations(shown.moments, bool(shown.prefill))
        self._mixer = plan.make_mixer(shown.share) if shown.share else None
        self.weight_layout = self.learner.weight_layout()
        self.replay.report(self.learner.first_report())
        with ExitStack() as envs:
            self.runner = plan.make_runner(maker, 0)
            envs.callback(self.runner.close)
            if plan.settings.evaluators:
                self._evaluator = plan.make_evaluator(maker, 0)
                envs.callback(self._evaluator.close)
            self._envs = envs.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._envs.close()
        except EnvError as error:
            log.warning(str(error))

    def advance(self, until_steps: int | None) -> Status:
        if until_steps is not None:
            self.replay.limiter.step_limit = until_steps
        grant = self.replay.grant(0, self.runner.weights_version)
        self.replay.limiter.step_limit = self.replay.plan.pace.step_limit
        try:
            if grant:
                self.replay.insert(self.runner.collect(grant))
        except EnvError:
            self.replay.insert(self.runner.fragment())
            raise
        return self.settle()

    def watch(self) -> None:
        """Nothing runs behind the driver's back."""

    def settle(self, hurry: bool = False) -> Status:
        while draw := self.replay.draw(flush=True):
            mixer, train = self._mixer, self.learner.train
            self.replay.report(mixer.unmixed(train(mixer.mixed(draw))) if mixer else train(draw))
        return self.replay.status()

    def snapshot(self, with_replay: bool, at_rest: bool) -> Snapshot:
        shards = [self.replay.shard.table.contents()] if with_replay else []
        return Snapshot(self.learner.snapshot(), self.published(), self.replay.tally(), shards)

    def published(self) -> Published:
        return self.replay.published()

    def take_spans(self) -> list[Span]:
        return self.replay.take_spans()

    def evaluate(self, env_steps: int, policy: Published) -> Evaluated:
        return Evaluated(self._evaluator.play_as_configured(policy, env_steps))

    def _restore(self, start: Checkpoint) -> None:
        self.learner.restore(start.files.read_arrays(LEARNER))
        table = self.replay.shard.table
        table.restore(start.shards())
        self.replay.restore(start.tally(), has_rows=table.size > 0)
