"""Thin Ray actors around the env runner, the evaluator, the learner and the further replay shards.

A role is built in `start`, after the constructor has set the process up, since unpickling the user's code may load JAX.
"""

import gc
import math
import os
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, cast

import numpy as np
import ray

from headrace.actors.policy.numpy_policy import NumpyInference
from headrace.buffer.actor import ShardActor
from headrace.buffer.episodes import Episodes
from headrace.cluster import gpu_sharing, machine
from headrace.cluster.job_signals import spare_child_processes
from headrace.cluster.placement import ActorLocation
from headrace.cluster.shipping import WorkerSetup
from headrace.core.garbage import building_for_good
from headrace.core.messages import Evaluation, PolicySnapshot, WeightLayout
from headrace.core.schedules import Rates
from headrace.errors import EnvError
from headrace.run.pipeline.loops import env_runner_loop, learner_loop
from headrace.run.pipeline.plan import Plan
from headrace.run.pipeline.ray.calls import ActorHandle
from headrace.run.pipeline.ray.clients import RayLearnerClient, RayRunnerClient, remote_replay

if TYPE_CHECKING:
    from headrace.actors.envs.factory import EnvFactory
    from headrace.actors.runner import EnvRunner


class HasLocation:
    """Lets the driver ask where an actor runs. The reply also shows that Ray has placed it."""

    def location(self) -> ActorLocation:
        return ActorLocation.here()


class ReplayShardActor(ShardActor, HasLocation):
    """A shard other than the first, which `CoordinatorActor` holds."""


class EnvActor(HasLocation):
    """The base of the actors that step the user's env."""

    def __init__(
        self, worker_setup: WorkerSetup, cpus: float, gpus: float = 0, chosen_gpus: list[str] | None = None
    ) -> None:
        """`gpus` are for the simulator. `chosen_gpus` names them, unless Ray has reserved them."""
        machine.keep_to_cpus(max(1, math.floor(cpus)), hides_gpus=not gpus)
        spare_child_processes()
        worker_setup.adopt()
        if gpus:
            gpu_sharing.limit_gpu_memory(gpus)
            os.environ.update(gpu_sharing.visibility_variables(chosen_gpus or []))

    @staticmethod
    def _unpickle(pickled_factory: bytes, role: str) -> "EnvFactory":
        try:
            return ray.cloudpickle.loads(pickled_factory)
        except Exception as error:
            raise EnvError.of(error, f"loading the env in {role}") from error


class RunnerActor(EnvActor):
    """Runs `env_runner_loop`."""

    def start(
        self, plan: Plan, pickled_factory: bytes, index: int, incarnation: int, waits_for_policy: bool = False
    ) -> None:
        env_factory = self._unpickle(pickled_factory, f"runner {index + 1}")
        self._runner = plan.make_runner(env_factory, index, incarnation, waits_for_policy)
        self._incarnation = incarnation
        self._max_fragment_s = plan.max_fragment_s

    def use_policy(self, numpy_policy: NumpyInference | None) -> None:
        cast("EnvRunner", self._runner).use_policy(numpy_policy)

    def run(self, shards: list[ActorHandle]) -> None:
        gc.freeze()  # otherwise each full garbage collection would walk all of JAX's modules
        client = RayRunnerClient(shards, self._runner.index, self._incarnation)
        try:
            env_runner_loop(self._runner, client, self._max_fragment_s)
        finally:
            with suppress(EnvError):
                self._runner.close()


class EvaluatorActor(EnvActor):
    """Plays evaluation episodes when the driver asks."""

    def start(self, plan: Plan, pickled_factory: bytes, index: int) -> None:
        worker_index = index + 1 if plan.settings.evaluation_num_env_runners else 0
        self._evaluator = plan.make_evaluator(self._unpickle(pickled_factory, "the evaluator"), index, worker_index)

    def play(self, policy: PolicySnapshot, env_steps: int, duration: int) -> Evaluation:
        return self._evaluator.play_as_configured(policy, env_steps, duration)

    def close(self) -> None:
        self._evaluator.close()


class LearnerInfo(NamedTuple):
    """What the driver learns from a learner that has started."""

    compile_time_s: float
    device: str
    weight_layout: WeightLayout


class LearnerActor(HasLocation):
    """Runs `learner_loop`. It needs two threads, since `snapshot` is called while `run` is under way."""

    def __init__(self, worker_setup: WorkerSetup, gpus: float, chosen_gpus: list[str] | None = None) -> None:
        self._on_gpu = gpus > 0
        worker_setup.adopt()
        gpu_sharing.limit_gpu_memory(gpus)
        os.environ.update(gpu_sharing.visibility_variables(chosen_gpus or []))
        if not gpus:
            os.environ["JAX_PLATFORMS"] = "cpu"

    def start(
        self, plan: Plan, shards: list[ActorHandle], saved: dict[str, np.ndarray] | None, demos: Episodes | None
    ) -> LearnerInfo:
        """Builds the learner, compiles its update, and restores its state if there is a `saved` one."""
        if not self._on_gpu and plan.has_small_updates:
            machine.keep_to_cpus(1)
        with building_for_good():
            learner = plan.make_learner()
        if saved:
            learner.restore(saved)
        self._learner = learner
        self._client = RayLearnerClient(shards[0])
        self._replay = remote_replay(shards, plan.replay, learner.updates)
        self._batches = plan.make_batch_source(self._replay, demos)
        return LearnerInfo(learner.compile_time_s, learner.placement.name, learner.weight_layout())

    def make_numpy_policy(self, plan: Plan) -> NumpyInference | None:
        return plan.make_numpy_policy()

    def publish_initial_weights(self) -> None:
        self._client.send_initial_result(self._learner.initial_result())

    def run(self) -> None:
        gc.freeze()  # as in `RunnerActor`
        learner_loop(self._learner, self._batches, self._client, overlap=True)

    def set_learning_rates(self, rates: Rates) -> float:
        """Changes the rates, and returns the seconds that the learner has spent on compiling so far."""
        self._learner.set_learning_rates(rates)
        return self._learner.compile_time_s

    def snapshot(self) -> dict[str, dict[str, np.ndarray]]:
        """Returns the learner's arrays, once the shards have all its priorities."""
        self._replay.send_priorities()
        return self._learner.snapshot()
