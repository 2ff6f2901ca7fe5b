"""Drives a real coordinator with many simulated Ape-X runners, and measures how busy it gets.

One process stands in for all the runners. It makes the calls that they would make, at the times that Atari envs would
need. Another stands in for the learner, and publishes weights as large as the Nature network's. Observations are four
floats, since two cores could not also copy the frames. `scale.py` measures that work, which more shards divide.

Every fourth runner stores its fragments in the coordinator's shard. The others send the coordinator the summary that
their own shard would, since those shards would have cores of their own.
"""

import argparse
import heapq
import queue
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
import ray
from synthetic import plan_of

from headrace.buffer.actor import SHARD_THREADS
from headrace.buffer.packing import unpack
from headrace.cluster.local import local_ray
from headrace.core.messages import Fragment, LearnerResult, RolloutRequest, Weights
from headrace.core.specs import StepType
from headrace.run.pipeline.plan import Plan
from headrace.run.pipeline.ray.actors import ReplayShardActor
from headrace.run.pipeline.ray.calls import POLL_S
from headrace.run.pipeline.ray.clients import RayLearnerClient, RayRunnerClient, remote_replay
from headrace.run.pipeline.ray.coordinator_actor import CoordinatorActor, threads_needed

# Ape-X's 360 runners make 12,500 steps/s, and its learner trains on 19 batches of 512 in a second.
STEPS_PER_RUNNER_S = 12_500 / 360
UPDATES_PER_S = 19
BATCH = 512
SHARDS = 4
NATURE_WEIGHTS = 1_700_000
TIMEOUT_S = 300


def apex_plan(runners: int) -> Plan:
    """Returns a plan whose replay ratio keeps the learner 90% busy if every runner steps all the time."""
    intensity = 0.9 * UPDATES_PER_S * BATCH / (runners * STEPS_PER_RUNNER_S)
    keys = [
        f"num_env_runners={runners}",
        "num_envs_per_env_runner=1",
        "n_step=3",
        f"train_batch_size={BATCH}",
        f"training_intensity={intensity}",
        f"optimizer.num_replay_buffer_shards={SHARDS}",
        "replay_buffer_config={type: PrioritizedEpisodeReplayBuffer, capacity: 200_000}",
    ]
    return plan_of("light", keys)


@ray.remote
class SimulatedLearner:
    """Samples real blocks, and takes as long over each as Ape-X's GPU."""

    def __init__(self, plan: Plan, shards: Sequence[Any], first_version: int) -> None:
        self._client = RayLearnerClient(shards[0])
        self._replay = remote_replay(shards, plan.replay, 0)
        self._vector = np.zeros(NATURE_WEIGHTS, np.float32)
        self._version = first_version

    def publish_initial_weights(self) -> None:
        self._client.send_initial_result(self._result(wants_weights=True, ids=None, busy_s=0.0))

    def run(self) -> None:
        for request in self._client.train_requests():
            began = time.monotonic()
            ids = self._replay.sample_block(request).block.id.copy()
            busy_s = request.updates / UPDATES_PER_S
            time.sleep(max(0.0, began + busy_s - time.monotonic()))  # a real learner samples while it computes
            self._version += request.updates
            self._client.send_result(self._replay.apply_priorities(self._result(request.wants_weights, ids, busy_s)))

    def _result(self, wants_weights: bool, ids: np.ndarray | None, busy_s: float) -> LearnerResult:
        weights = Weights(self._version, self._vector if wants_weights else None)
        priorities = None if ids is None else np.ones(len(ids), np.float32)
        return LearnerResult(weights, ids, priorities, {}, busy_s, 0.0, 0, has_large_weights=True)


class SimulatedRunners:
    """Makes each runner's calls. A runner sends a fragment when its env would have made the steps."""

    def __init__(self, plan: Plan, coordinator: Any) -> None:
        runners = plan.settings.runners
        self._record = plan.specs.record
        self._most_steps = int(plan.max_fragment_s * STEPS_PER_RUNNER_S)
        self._clients = [RayRunnerClient([coordinator], runner, incarnation=0) for runner in range(runners)]
        self._versions = [-1] * runners
        self._replies: queue.Queue[tuple[int, RolloutRequest | None]] = queue.Queue(runners)
        # When each runner that is stepping will be done, and its steps. They begin one after another.
        now = time.monotonic()
        self._due = [(now + plan.max_fragment_s * runner / runners, runner, 0) for runner in range(runners)]

    def run_until(self, deadline: float) -> None:
        while (now := time.monotonic()) < deadline:
            if self._due and self._due[0][0] <= now:
                _, runner, steps = heapq.heappop(self._due)
                self._send(runner, steps)
            next_due = min(deadline, self._due[0][0]) if self._due else deadline
            try:
                runner, request = self._replies.get(timeout=max(0.0, next_due - time.monotonic()))
            except queue.Empty:
                continue
            steps = min(request.vector_steps, self._most_steps) if request else 0
            if request and request.weights:
                self._versions[runner] = request.weights.version
            heapq.heappush(self._due, (time.monotonic() + steps / STEPS_PER_RUNNER_S, runner, steps))

    def wait_for_replies(self) -> None:
        """Returns once no call is under way."""
        for _ in range(len(self._clients) - len(self._due)):
            self._replies.get(timeout=TIMEOUT_S)

    def _send(self, runner: int, steps: int) -> None:
        fragment = None
        if steps:
            records = np.zeros(steps + 1, self._record)
            records["kind"] = [StepType.START, *[StepType.STEP] * (steps - 1), StepType.TRUNCATED]
            envs = np.zeros(steps + 1, np.int32)
            fragment = Fragment(runner, records, envs, steps, self._versions[runner], [], np.ones(steps, np.float32))
            if runner % SHARDS:
                fragment = fragment.summary(stored_transitions=steps)
        reply = self._clients[runner].call(fragment, self._versions[runner])
        reply.future().add_done_callback(lambda done: self._replies.put((runner, unpack(done.result()))))


def measure(runners: int, warm_up_s: float, seconds: float) -> None:
    """Prints the share of the runners' full speed that they reach, and the cores that the coordinator uses."""
    plan = apex_plan(runners)
    first_shard = ray.remote(CoordinatorActor).options(max_concurrency=threads_needed(runners), num_cpus=0)
    other_shard = ray.remote(ReplayShardActor).options(max_concurrency=SHARD_THREADS, num_cpus=0)
    shards: list[Any] = [first_shard.remote(plan.replay)]
    shards += [other_shard.remote(plan.replay, index) for index in range(1, SHARDS)]
    coordinator = shards[0]
    locations = ray.get([shard.location.remote() for shard in shards], timeout=TIMEOUT_S)
    process = psutil.Process(locations[0].pid)

    # A run's rounds are short at first, so this one begins as if it had been going for an hour.
    state = ray.get(coordinator.state.remote(), timeout=TIMEOUT_S)
    counts = state.counts["limiter"]
    counts["steps"] = int(3600 * runners * STEPS_PER_RUNNER_S)
    counts["updates"] = int((counts["steps"] - counts["warm_up_end"]) * plan.settings.updates_per_env_step)
    ray.get(coordinator.restore.remote(state, True), timeout=TIMEOUT_S)
    learner = SimulatedLearner.remote(plan, shards, counts["updates"])
    ray.get(learner.publish_initial_weights.remote(), timeout=TIMEOUT_S)
    learning = learner.run.remote()
    simulated = SimulatedRunners(plan, coordinator)

    def run_for(duration_s: float) -> np.ndarray:
        """Returns the time, the env steps, the sum of their lags, and the coordinator's CPU time, at the end."""
        deadline = time.monotonic() + duration_s
        while time.monotonic() < deadline:
            coordinator.advance.remote(None, 0)  # as the driver does
            simulated.run_until(time.monotonic() + POLL_S)
        stats = ray.get(coordinator.stats.remote(), timeout=TIMEOUT_S)
        cpu = process.cpu_times()
        return np.array([time.monotonic(), stats.env_steps, stats.lag_sum, cpu.user + cpu.system])

    first = run_for(warm_up_s)
    elapsed_s, steps, lag_sum, cpu_s = run_for(seconds) - first
    ray.get(coordinator.close.remote(), timeout=TIMEOUT_S)
    ray.get(learning, timeout=TIMEOUT_S)
    simulated.wait_for_replies()
    for actor in (learner, *shards):
        ray.kill(actor)
    share = steps / elapsed_s / (runners * STEPS_PER_RUNNER_S)
    print(
        f"{runners} runners: {steps / elapsed_s:,.0f} steps/s, {share:.0%} of their full speed, "
        f"policy lag {lag_sum / steps:.0f}. The coordinator, with its shard, took {cpu_s / elapsed_s:.2f} cores.",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runners", type=int, nargs="*", default=[360, 1000])
    parser.add_argument("--warm-up", type=float, default=20, help="seconds that are not measured")
    parser.add_argument("--seconds", type=float, default=20)
    arguments = parser.parse_args()
    with local_ray(cpus=2, store_bytes=1 << 30):
        for runners in arguments.runners:
            measure(runners, arguments.warm_up, arguments.seconds)


if __name__ == "__main__":
    main()
