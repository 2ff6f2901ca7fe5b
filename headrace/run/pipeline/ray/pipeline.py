"""The pipeline on Ray: each role is an actor, and all work at once. The driver only starts and supervises them."""

import logging
import time
from collections import Counter
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, Self

import ray

from headrace.actors.envs.factory import EnvFactory
from headrace.buffer.actor import SHARD_THREADS
from headrace.checkpoint.store import LEARNER, Checkpoint
from headrace.cluster import local, placement, runner_gpus
from headrace.cluster.placement import ActorLocation, FreeResources, ResourceRequest
from headrace.cluster.shipping import WorkerSetup, pickled_for_actors
from headrace.cluster.supervision import StallWatch
from headrace.core.messages import PolicySnapshot, RunStats, Span
from headrace.core.schedules import Rates
from headrace.errors import RoleLost, RunError
from headrace.run.interrupts import Interrupts
from headrace.run.pipeline.base import HURRY_S, OWED_UPDATES_S, Snapshot
from headrace.run.pipeline.plan import Plan
from headrace.run.pipeline.prefill import prefill
from headrace.run.pipeline.ray.actors import EvaluatorActor, LearnerActor, ReplayShardActor, RunnerActor
from headrace.run.pipeline.ray.calls import POLL_S, ActorHandle, BlockingProxy, Call, RemoteChunks, get_result, is_ready
from headrace.run.pipeline.ray.coordinator_actor import DRIVER_AWAY_S, CoordinatorActor, threads_needed
from headrace.run.pipeline.ray.evaluators import Evaluators, RemoteEvaluation
from headrace.run.pipeline.ray.resources import reserve_object_store, wait_for_resources
from headrace.run.pipeline.ray.runners import Runners
from headrace.run.preparation.demonstrations import Demonstrations

START_POLL_S = 0.05
MAX_RUNNERS_LISTED = 8  # the log sums up more than these by host

log = logging.getLogger("headrace")
_remote: Any = cache(ray.remote)  # each class is then sent to Ray once, and not again for each actor


class RayPipeline:
    """A `Pipeline` of Ray actors. Entering it starts them, and leaving it ends them.

    `joined` says that the cluster was already running, and `recovering` that this pipeline replaces one that failed.
    """

    def __init__(
        self,
        plan: Plan,
        env_factory: EnvFactory,
        start: Checkpoint | None,
        demos: Demonstrations,
        gpus: float,
        joined: bool,
        recovering: bool = False,
        interrupts: Interrupts | None = None,
    ) -> None:
        local.forbid_auto_init()
        self.shards: list[ActorHandle] = []  # the first is the coordinator too
        self._plan = plan
        self._settings = plan.settings
        self._checkpoint = start
        self._demos = demos
        self._gpus = gpus
        self._recovering = recovering
        self._interrupts = interrupts or Interrupts()
        self._restored_steps = start.manifest.env_steps if start else 0
        self._pickled_factory = pickled_for_actors(env_factory, env_factory.parts)
        self._translates_policy = plan.translates_policy(env_factory)
        self._worker_setup = WorkerSetup.here(ship=joined or len(placement.alive_nodes()) > 1)
        # If Ray was started only for this program's runs, they share the machine, and the actors reserve nothing.
        self._reserves_resources = not local.is_started_for_runs()
        self._needs = ResourceRequest.of(plan.settings, gpus)
        self._stalls = StallWatch(plan.settings.stall_timeout_s)
        self._supervised_at = 0.0
        self._hurrying = False
        # A short stall_timeout_s is not meant for processes that are still starting, so it applies only after that.
        self._call_timeout_s = max(plan.settings.stall_timeout_s, plan.settings.env_runner_restore_timeout_s)
        self._actors = ExitStack()
        self._reservations = ExitStack()  # of GPUs and of the object store, which Ray knows nothing of

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._reservations:
            if not local.ray_is_running():  # the program has shut down its own Ray, and the actors with it
                return
            local.note_descendants()
            if self.shards:
                self.coordinator.close.remote()
            self._actors.close()

    @property
    def coordinator(self) -> ActorHandle:
        return self.shards[0]

    @property
    def restarts(self) -> int:
        return sum(slot.record.restarts for slot in self.runners.slots)

    @property
    def healthy_runners(self) -> int:
        return self.runners.count("running")

    @property
    def is_sound(self) -> bool:
        # The learner's loop ends early only if it fails, or loses the replay.
        return local.ray_is_running() and not is_ready(self._learner_loop)

    def advance(self, until_steps: int | None) -> RunStats:
        self._hurrying = False
        return self._supervise(self.coordinator.advance.remote(until_steps, POLL_S))

    def watch(self) -> None:
        self._supervise(self.coordinator.stats.remote(), stall_is_excused=True)

    def drain(self, hurry: bool) -> RunStats:
        self._hurrying = hurry
        hurried_s = 0.0
        while True:
            began = time.monotonic()
            learner_is_paused = hurried_s > OWED_UPDATES_S
            wait = self.coordinator.pause if learner_is_paused else self.coordinator.drain
            stats = self._supervise(wait.remote(POLL_S))
            nothing_in_flight = not stats.updates_in_flight and stats.has_all_steps
            if stats.idle or (learner_is_paused and nothing_in_flight):
                break
            if hurried_s > HURRY_S:
                for index in stats.collecting_for_s:
                    self.runners.abandon(index)
            if learner_is_paused:
                time.sleep(START_POLL_S)  # `pause` does not wait for the runners
            if hurry or self._interrupts.received:
                hurried_s += time.monotonic() - began
        self._stalls.reset()
        return stats

    def snapshot(self, with_replay: bool, at_rest: bool) -> Snapshot:
        self._pause()
        learner_arrays = self.learner.snapshot.remote()
        coordinator_state = self._from_replay(self.coordinator.state.remote())
        shards = []
        if with_replay:
            if len(self.shards) > 1:  # the learner first sends them the priorities that it has held back
                self._from_learner(learner_arrays)
            steps = self._restored_steps
            for contents, shard_steps in self._from_replay([shard.contents.remote() for shard in self.shards]):
                shards.append(contents._replace(chunks=RemoteChunks(contents.chunks, self._settings.stall_timeout_s)))
                steps += shard_steps
            # Fragments that were under way still arrive, so the count is taken from the shards that are being saved.
            coordinator_state.counts["limiter"]["steps"] = steps
        snapshot = Snapshot(self._from_learner(learner_arrays), self.policy_snapshot(), coordinator_state, shards)
        if not at_rest:
            self._from_replay(self.coordinator.advance.remote(None, 0))
        return snapshot

    def set_learning_rates(self, rates: Rates) -> None:
        self._pause()
        timeout_s = max(self._call_timeout_s, self._settings.env_runner_restore_timeout_s)  # it may have to compile
        self.compile_time_s = get_result(self.learner.set_learning_rates.remote(rates), "the learner", timeout_s)

    def policy_snapshot(self) -> PolicySnapshot:
        policy = self._from_replay(self.coordinator.policy_snapshot.remote())
        vector = policy.weights.vector
        if isinstance(vector, ray.ObjectRef):
            vector = self._from_learner(vector)
        return policy._replace(weights=policy.weights._replace(vector=vector))

    def take_spans(self) -> list[Span]:
        return self._from_replay(self.coordinator.take_spans.remote())

    def evaluate(self, env_steps: int, policy: PolicySnapshot) -> RemoteEvaluation:
        return self._evaluators.evaluate(policy, env_steps)

    def _pause(self) -> None:
        """Pauses all roles, and returns once the learner is between blocks."""
        while self._supervise(self.coordinator.pause.remote(POLL_S)).updates_in_flight:
            continue

    def _supervise(self, stats_call: Call, stall_is_excused: bool = False) -> RunStats:
        """Returns the stats that the coordinator replies with, after checking on the learner and the env runners."""
        stats = self._from_replay(stats_call)
        for counts in self._from_replay([shard.counts.remote() for shard in self.shards[1:]]):
            stats.replay = {name: total + counts[name] for name, total in stats.replay.items()}
        now = time.monotonic()
        if now - self._supervised_at > DRIVER_AWAY_S:
            self._stalls.reset()  # the runners have been waiting for the driver
        if now - self._supervised_at < POLL_S:
            return stats

        self._supervised_at = now
        runners = self.runners
        runners.replacing = not (self._hurrying or self._interrupts.received)
        if is_ready(self._learner_loop):
            self._from_learner(self._learner_loop)  # raises the learner's own error, if it had one
            raise RoleLost("the learner's loop has ended.")
        runners.supervise(stats)
        all_restarting = runners.replacing and not runners.count("running", "pending")
        abandoning = not runners.replacing and bool(stats.collecting_for_s)  # `drain` has its own deadline for that
        unplaced = [slot.name for slot in runners.slots if slot.phase == "pending"]
        self._stalls.check(stats, now, stall_is_excused or all_restarting or abandoning, unplaced)
        return stats

    # Starting the actors. Each takes seconds, so they start side by side as far as their resources allow.

    def _start(self) -> None:
        is_shared_cluster = self._reserves_resources and not placement.in_placement_group()
        free = FreeResources() if is_shared_cluster else None
        self._create_learner()
        self._create_evaluators_and_runner_slots()
        runners_wanted = self._needs.runners
        if free:
            runners_wanted = wait_for_resources(
                self._needs, free, self.runners, self._settings, self._recovering, self._start_runners
            )
        self._create_shards()
        self._actors.callback(ray.kill, self.learner)  # ends it before the shards, whose loss it would report
        if not free:
            self.runners.supervise(RunStats())

        learner_location = self._from_learner(self._learner_placed)
        saved = self._checkpoint.files.read_arrays(LEARNER) if self._checkpoint else None
        learner_started = self.learner.start.remote(self._plan, self.shards, saved, self._demos.share)
        self._fill_replay_and_wait(learner_started, runners_wanted, free)
        self.compile_time_s, self.device, self.weight_layout = self._from_learner(learner_started)
        if self._translates_policy:
            self._hand_out_policy()
        self._from_learner(self.learner.publish_initial_weights.remote())
        for call in self._evaluators.started:
            get_result(call, "the evaluator", self._settings.env_runner_restore_timeout_s)
        self._log_locations(learner_location)

        self._learner_loop = self.learner.run.remote()
        self.runners.release(self.shards)
        self._call_timeout_s = self._settings.stall_timeout_s

    def _create_learner(self) -> None:
        """Asks Ray for the learner's actor. Ray chooses its GPUs only if it reserves them."""
        resources = self._needs.learner
        chosen_gpus: list[str] = []
        if not self._reserves_resources:
            resources = {}
            self._local_gpus = self._reservations.enter_context(runner_gpus.claim_local(self._settings, self._gpus))
            chosen_gpus = self._local_gpus.learner
        strategy = placement.learner_strategy(resources, self._worker_setup.node)
        options = placement.actor_options(resources, strategy) | {"max_concurrency": 2}
        self.learner = self._create(LearnerActor, options, self._worker_setup, self._gpus, chosen_gpus)
        self._learner_placed = self.learner.location.remote()

    def _create_evaluators_and_runner_slots(self) -> None:
        """Asks Ray for the evaluators' actors, and makes the empty slots of the env runners."""
        if placement.in_placement_group():  # an evaluator may take any bundle, so the learner takes its own first
            self._from_learner(self._learner_placed)
        new_runner = partial(self._new_env_actor, RunnerActor)
        self.runners = Runners(self._plan, self._pickled_factory, new_runner, self._translates_policy)
        self._evaluators = Evaluators(self._plan, self._pickled_factory, partial(self._new_env_actor, EvaluatorActor))
        self._actors.callback(self._evaluators.close)
        self._actors.callback(self.runners.close)

    def _create_shards(self) -> None:
        """Puts the coordinator and all shards on the learner's node, so that blocks reach it through shared memory."""
        replay = self._plan.replay
        node = self._worker_setup.node
        if self._reserves_resources:
            node = self._from_learner(self._learner_placed).node
        self._reservations.enter_context(reserve_object_store(self._plan, node))
        threads = threads_needed(replay.limiter_config.runners)
        options = placement.actor_options({}, placement.only_on(node))
        self.shards.append(self._create(CoordinatorActor, options | {"max_concurrency": threads}, replay))
        shard_options = options | {"max_concurrency": SHARD_THREADS}
        for index in range(1, replay.shards):
            self.shards.append(self._create(ReplayShardActor, shard_options, replay, index))

    def _fill_replay_and_wait(self, learner_started: Call, runners_wanted: int, free: FreeResources | None) -> None:
        """Prefills the replay while the learner and the env runners start, and returns when they all have."""
        deadline = time.monotonic() + self._settings.env_runner_restore_timeout_s
        runners_left_out = self._needs.runners - runners_wanted
        while self.runners.count("empty", "pending") > runners_left_out and not is_ready(learner_started):
            self._poll_runners(deadline)

        proxies = [BlockingProxy(shard, self._from_replay) for shard in self.shards]
        prefill(self._plan.replay, proxies, proxies[0], self._checkpoint, self._demos)
        self._demos = Demonstrations()  # frees them, since the actors hold them now

        while self.runners.count("ready") < runners_wanted or not is_ready(learner_started):
            if is_ready(learner_started):
                self._from_learner(learner_started)  # raises if the learner has failed
                if free:  # a node may have gone since the runners were counted
                    runners_wanted = min(runners_wanted, max(1, free.runners_that_fit(self._needs)))
            self._poll_runners(deadline)

    def _hand_out_policy(self) -> None:
        """Has the learner's process translate the policy to NumPy, and returns when the env runners can act."""
        deadline = time.monotonic() + self._settings.env_runner_restore_timeout_s
        self.runners.hand_out(self._from_learner(self.learner.make_numpy_policy.remote(self._plan)))
        while self.runners.count("starting"):
            self._poll_runners(deadline)

    def _poll_runners(self, deadline: float) -> None:
        """Waits a moment for the env runners that are starting, and moves them on."""
        if time.monotonic() > deadline:
            late = [slot.name for slot in self.runners.slots if slot.phase != "ready"] or ["the learner"]
            raise RunError(f"{', '.join(late)} did not start within env_runner_restore_timeout_s.")
        if calls := self.runners.calls():
            ray.wait(calls, timeout=START_POLL_S)
        else:
            time.sleep(START_POLL_S)
        self._start_runners()

    def _start_runners(self) -> None:
        """Starts the env runners once the learner and the evaluators have a node, so as not to take their resources."""
        self._interrupts.leave_if_received()
        already_begun = self.runners.count("empty") < self._needs.runners
        if already_begun or all(map(is_ready, [self._learner_placed, *self._evaluators.placed])):
            self.runners.supervise(RunStats())

    def _log_locations(self, learner: ActorLocation) -> None:
        shards = self._from_replay([shard.location.remote() for shard in self.shards])
        locations = [slot.location for slot in self.runners.slots if slot.location]
        runners = [str(location) for location in locations]
        if len(runners) > MAX_RUNNERS_LISTED:
            per_host = Counter(location.host for location in locations)
            runners = [f"{host} x {count}" for host, count in per_host.items()]
        log.info(f"Learner on {learner}. Replay on {', '.join(map(str, shards))}. Runners on {', '.join(runners)}.")

    def _new_env_actor(self, role: type) -> ActorHandle:
        """Returns a new env runner or evaluator, which the caller must end."""
        settings = self._settings
        arguments = self._worker_setup, settings.num_cpus_per_env_runner, settings.num_gpus_per_env_runner
        if self._reserves_resources:
            options = placement.actor_options(self._needs.runner, placement.runner_strategy())
            return _remote(role).options(**options).remote(*arguments)

        def create(chosen_gpus: list[str]) -> ActorHandle:
            return _remote(role).options(num_cpus=0).remote(*arguments, chosen_gpus)

        if role is EvaluatorActor:
            return create(self._local_gpus.for_evaluator())
        return self._local_gpus.create_runner(create, alive=[slot.actor for slot in self.runners.slots])

    def _create(self, role: type, options: dict[str, Any], *arguments: object) -> ActorHandle:
        """Returns a new actor that ends with the pipeline."""
        actor = _remote(role).options(**options).remote(*arguments)
        self._actors.callback(ray.kill, actor)
        return actor

    def _from_replay(self, call: "Call | list[Call]") -> Any:
        return get_result(call, "the replay actor", self._call_timeout_s)

    def _from_learner(self, call: Call) -> Any:
        return get_result(call, "the learner", self._call_timeout_s)
