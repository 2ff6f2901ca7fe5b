"""The three roles as Ray actors, all working at once. The driver only starts and watches them."""

import logging
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import ray
from ray.exceptions import GetTimeoutError, RayError, RayTaskError

from headrace.actors.envs import EnvMaker
from headrace.buffer.actor import ReplayActor
from headrace.checked_files import Listing
from headrace.cluster.supervision import RestartRecord, StallWatch
from headrace.errors import EnvError, InputError, RunError
from headrace.messages import Status
from headrace.run.plan import Plan
from headrace.run.ray_roles import REPLAY_TIMEOUT_S, LearnerActor, RunnerActor

POLL_S = 0.25
HURRY_S = 5.0  # how long a run that was told to stop waits for a runner
CLOSE_S = 5.0
RESOURCE_WAIT_S = 10.0

log = logging.getLogger("headrace")


@dataclass
class Slot:
    """One runner's place in the run, filled by one actor after another."""

    index: int
    record: RestartRecord
    incarnation: int = 0
    actor: Any = None  # None while it waits to be replaced
    call: Any = None  # `start`, then `run`
    starting: bool = False
    due_at: float = 0.0  # when to replace it if it is empty, or to give up on it if it is starting

    @property
    def name(self) -> str:
        return f"runner {self.index + 1}"


class RayPipeline:
    def __init__(self, plan: Plan, maker: EnvMaker, gpus: float) -> None:
        self._plan, self._settings, self._gpus = plan, plan.settings, gpus
        self._pickled_maker = ray.cloudpickle.dumps(maker)
        self._slots = [Slot(index, RestartRecord(plan.settings)) for index in range(plan.settings.runners)]
        self._stalls = StallWatch(plan.settings.stall_timeout_s)
        self._status = Status()
        self._supervised_at = 0.0
        self.replay: Any = None
        self.learner: Any = None
        self._learning: Any = None

    def __enter__(self) -> Self:
        try:
            self._start()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        if self.replay:
            self.replay.close.remote()
        # Runners close their envs as their loops end.
        if loops := [slot.call for slot in self._slots if slot.actor and not slot.starting]:
            ray.wait(loops, num_returns=len(loops), timeout=CLOSE_S)
        for actor in filter(None, [self.learner, self.replay, *(slot.actor for slot in self._slots)]):
            ray.kill(actor)

    @property
    def restarts(self) -> int:
        return sum(slot.record.restarts for slot in self._slots)

    def advance(self, until_steps: int | None) -> Status:
        return self._watch(self.replay.advance.remote(until_steps, POLL_S))

    def settle(self, hurry: bool) -> Status:
        began = time.monotonic()
        while not (status := self._watch(self.replay.settle.remote(POLL_S))).idle:
            if hurry and time.monotonic() - began > HURRY_S:
                for index in status.collecting_for_s:
                    log.warning(f"Stopping without the last steps of {self._slots[index].name}, which is still busy.")
                    self._vacate(self._slots[index])
                    self._slots[index].due_at = float("inf")
        return status

    def snapshot(self) -> dict[str, dict[str, np.ndarray]]:
        return self._get(self.learner.snapshot.remote(), "the learner")

    def save_replay(self, directory: Path) -> tuple[dict[str, Any], Listing]:
        return self._get(self.replay.save.remote(directory), "the replay actor", REPLAY_TIMEOUT_S)

    def _start(self) -> None:
        self._check_resources()
        # A thread for each runner, for a replaced one's last call, and for the learner's two and the driver's.
        threads = 2 * len(self._slots) + 4
        self.replay = ray.remote(ReplayActor).options(num_cpus=0, max_concurrency=threads).remote(self._plan.replay)
        self.learner = ray.remote(LearnerActor).options(num_cpus=1, num_gpus=self._gpus, max_concurrency=2).remote()
        learner_started = self.learner.start.remote(self._plan, self.replay)
        for slot in self._slots:
            self._fill(slot)
        starting = {learner_started: "the learner"} | {slot.call: slot.name for slot in self._slots}
        deadline = time.monotonic() + self._settings.env_runner_restore_timeout_s
        while starting:
            for call in ray.wait(list(starting), timeout=POLL_S)[0]:
                self._get(call, starting.pop(call))
            if starting and time.monotonic() > deadline:
                raise RunError(f"{', '.join(starting.values())} did not start within env_runner_restore_timeout_s.")
        self.compile_time_s, self.device = ray.get(learner_started)
        self._learning = self.learner.run.remote()
        for slot in self._slots:
            self._run(slot)

    def _check_resources(self) -> None:
        """A Ray that the program started itself may be too small, and actors would then wait for ever."""
        runners, deadline = len(self._slots), time.monotonic() + RESOURCE_WAIT_S
        while True:
            total, free = ray.cluster_resources(), ray.available_resources()
            fits = [each.get("CPU", 0) >= runners + 1 and each.get("GPU", 0) >= self._gpus for each in (total, free)]
            if all(fits):
                return
            if not fits[0] or time.monotonic() > deadline:
                raise InputError(
                    f"num_env_runners: the run needs {runners + 1} CPUs ({runners} for runners + 1 for the learner) "
                    f"and {self._gpus:g} GPUs. Ray has {total.get('CPU', 0):g} CPUs and {total.get('GPU', 0):g} GPUs, "
                    f"of which {free.get('CPU', 0):g} and {free.get('GPU', 0):g} are free. Ask for fewer, or add nodes."
                )
            time.sleep(POLL_S)

    def _fill(self, slot: Slot) -> None:
        slot.actor = ray.remote(RunnerActor).options(num_cpus=1).remote()
        slot.call = slot.actor.start.remote(self._plan, self._pickled_maker, slot.index, slot.incarnation)
        slot.starting, slot.due_at = True, time.monotonic() + self._settings.env_runner_restore_timeout_s

    def _run(self, slot: Slot) -> None:
        slot.call, slot.starting = slot.actor.run.remote(self.replay), False

    def _vacate(self, slot: Slot) -> bool:
        """Returns whether the runner had made a step."""
        ray.kill(slot.actor)
        slot.actor = slot.call = None
        slot.incarnation += 1
        return self._get(self.replay.forget.remote(slot.index), "the replay actor")

    def _watch(self, status_call: Any) -> Status:
        self._status = status = self._get(status_call, "the replay actor")
        now = time.monotonic()
        if now - self._supervised_at >= POLL_S:
            self._supervised_at = now
            self._supervise(now)
        return status

    def _supervise(self, now: float) -> None:
        calls = [self._learning, *(slot.call for slot in self._slots if slot.actor)]
        ended = ray.wait(calls, num_returns=len(calls), timeout=0)[0]
        if self._learning in ended:
            self._get(self._learning, "the learner")
        patience = self._settings.env_runner_health_probe_timeout_s
        for slot in self._slots:
            if not slot.actor:
                if now >= slot.due_at:
                    self._fill(slot)
            elif slot.call in ended:
                self._call_ended(slot)
            elif slot.starting and now > slot.due_at:
                self._replace(slot, RunError(f"{slot.name} did not start within env_runner_restore_timeout_s."))
            elif self._status.collecting_for_s.get(slot.index, 0) > patience:
                hung = f"{slot.name} has hung: no step for {patience:g} s (env_runner_health_probe_timeout_s)."
                self._replace(slot, RunError(hung))
        self._stalls.check(self._status, now, excused=all(slot.starting or not slot.actor for slot in self._slots))

    def _call_ended(self, slot: Slot) -> None:
        try:
            self._get(slot.call, slot.name)
        except (EnvError, ActorLost) as error:
            self._replace(slot, error)
        else:
            self._run(slot)

    def _replace(self, slot: Slot, error: RunError) -> None:
        delivered = self._vacate(slot)
        if isinstance(error, EnvError):
            # An env that fails at once, or again before anything has worked, has a bug that no restart mends.
            again_and_early = slot.record.restarts and not (self._status.episodes or self._status.updates)
            if again_and_early or not (delivered or slot.record.restarts):
                raise error
        delay = slot.record.delay_s(str(error), delivered)
        slot.due_at = time.monotonic() + delay
        log.warning(f"{error}\nRestarting {slot.name}{f' in {delay:g} s' if delay else ''}.")

    def _get(self, call: Any, who: str, timeout_s: float | None = None) -> Any:
        timeout_s = timeout_s or self._settings.stall_timeout_s
        try:
            return ray.get(call, timeout=timeout_s)
        except GetTimeoutError:
            raise RunError(f"the driver has waited {timeout_s:g} s for {who}, which does not answer.") from None
        except RayTaskError as error:
            if isinstance(error.cause, RunError | OSError):
                raise error.cause from None
            raise RunError(f"{who} failed:\n{error}") from None
        except RayError as error:
            raise ActorLost(f"{who} died: {' '.join(str(error).split())}") from None


class ActorLost(RunError):
    """An actor's process is gone."""
