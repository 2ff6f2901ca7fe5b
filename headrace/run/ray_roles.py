"""The runner and the learner as Ray actors. Each runs a loop of its own against the replay actor.

A role is built in `start`, after the constructor has set the process up: unpickling the user's env may load JAX.
"""

import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import ray

from headrace.errors import EnvError
from headrace.messages import Closed, Draw, Report
from headrace.run.plan import Plan

# A slow env hands in what it has this often, which keeps its weights fresh and the run quick to stop.
MAX_FRAGMENT_S = 0.5
# Larger weights go into the object store once, and not through the replay actor to every runner.
MAX_INLINE_WEIGHTS_BYTES = 512 << 10
# Long, because the replay actor answers no one while it writes a checkpoint.
REPLAY_TIMEOUT_S = 3600.0


class RunnerActor:
    def __init__(self) -> None:
        os.environ["JAX_PLATFORMS"] = "cpu"
        os.environ["PJRT_NPROC"] = "1"  # the size of XLA's thread pools

    def start(self, plan: Plan, pickled_maker: bytes, index: int, incarnation: int) -> None:
        try:
            maker = ray.cloudpickle.loads(pickled_maker)
        except Exception as error:
            raise EnvError.of(error, f"loading the env in runner {index + 1}") from error
        self._runner = plan.make_runner(maker, index, incarnation)
        self._incarnation = incarnation

    def run(self, replay: Any) -> None:
        runner, fragment = self._runner, None
        try:
            while True:
                asked = replay.exchange.remote(runner.index, self._incarnation, fragment, runner.weights_version)
                grant, fragment = ray.get(asked, timeout=REPLAY_TIMEOUT_S), None
                if isinstance(grant, Closed):
                    return
                if grant is None:
                    continue
                if grant.weights and isinstance(grant.weights.vector, ray.ObjectRef):
                    vector = ray.get(grant.weights.vector, timeout=REPLAY_TIMEOUT_S)
                    grant = grant._replace(weights=grant.weights._replace(vector=vector))
                fragment = runner.collect(grant, MAX_FRAGMENT_S)
        except EnvError:
            ray.get(replay.insert.remote(self._incarnation, runner.fragment()), timeout=REPLAY_TIMEOUT_S)
            raise
        finally:
            with suppress(EnvError):
                runner.close()


class LearnerActor:
    """Needs two threads: `snapshot` is called while `run` is under way."""

    def start(self, plan: Plan, replay: Any) -> tuple[float, str]:
        if plan.settings.num_gpus == 0:
            os.environ["JAX_PLATFORMS"] = "cpu"
        elif plan.settings.num_gpus and plan.settings.num_gpus < 1:
            os.environ.setdefault("XLA_PYTHON_CLIENT_MEM_FRACTION", f"{0.9 * plan.settings.num_gpus:.3f}")
        self._learner = plan.make_learner()
        self._replay = replay
        self._unconfirmed: Any = replay.report.remote(_by_reference(self._learner.first_report()))
        ray.get(self._unconfirmed, timeout=REPLAY_TIMEOUT_S)
        return self._learner.compile_time_s, self._learner.device.device_kind

    def run(self) -> None:
        self._learner.serve(self._draws(), self._send)

    def snapshot(self) -> dict[str, dict[str, np.ndarray]]:
        return self._learner.snapshot()

    def _draws(self) -> Iterator[Draw]:
        while not isinstance(draw := ray.get(self._replay.draw.remote(), timeout=REPLAY_TIMEOUT_S), Closed):
            if draw is not None:
                yield draw

    def _send(self, report: Report) -> None:
        # One report under way at a time keeps them in order and their queue bounded.
        ray.get(self._unconfirmed, timeout=REPLAY_TIMEOUT_S)
        self._unconfirmed = self._replay.report.remote(_by_reference(report))


def _by_reference(report: Report) -> Report:
    if report.weights.vector.nbytes <= MAX_INLINE_WEIGHTS_BYTES:
        return report
    return report._replace(weights=report.weights._replace(vector=ray.put(report.weights.vector)))
