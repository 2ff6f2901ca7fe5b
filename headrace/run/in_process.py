"""The three roles taking turns in this process, with nothing left to the clock."""

from pathlib import Path
from typing import Any, Self

import numpy as np

from headrace.actors.envs import EnvMaker
from headrace.buffer.service import ReplayService
from headrace.checked_files import Listing
from headrace.messages import Status
from headrace.run.plan import Plan


class InProcessPipeline:
    restarts = 0

    def __init__(self, plan: Plan, maker: EnvMaker) -> None:
        self.learner = plan.make_learner()
        self.compile_time_s, self.device = self.learner.compile_time_s, self.learner.device.device_kind
        self.replay = ReplayService(plan.replay)
        self.replay.report(self.learner.first_report())
        self.runner = plan.make_runner(maker, 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.runner.close()

    def advance(self, until_steps: int | None) -> Status:
        if until_steps is not None:
            self.replay.limiter.step_limit = until_steps
        if grant := self.replay.grant(0, self.runner.weights_version):
            self.replay.insert(self.runner.collect(grant))
        self.replay.limiter.step_limit = self.replay.plan.pace.step_limit
        return self.settle()

    def settle(self, hurry: bool = False) -> Status:
        while draw := self.replay.draw(flush=True):
            self.replay.report(self.learner.train(draw))
        return self.replay.status()

    def snapshot(self) -> dict[str, dict[str, np.ndarray]]:
        return self.learner.snapshot()

    def save_replay(self, directory: Path) -> tuple[dict[str, Any], Listing]:
        return self.replay.save(directory)
