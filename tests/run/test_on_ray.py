"""The three roles as actors, on one shared Ray."""

import itertools
import os
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from forcing import weights_that_choose
from ledger import assert_exact
from making import all_rows, newest, on_ray, plan_for, prepared, random_request, results, saved_rows

import headrace
from headrace.buffer.packing import unpack
from headrace.core.messages import LearnerResult
from headrace.run.pipeline.ray.pipeline import RayPipeline
from headrace.run.preparation.demonstrations import Demonstrations

pytestmark = pytest.mark.usefixtures("shared_ray")


def test_every_step_of_every_runner_reaches_replay_once_and_exactly(tmp_path):
    result = headrace.train(on_ray(steps=6000, frame_stack=2, env_config={"log": str(tmp_path)}), output="run")
    rows = saved_rows(result.path)
    assert_exact(rows)
    assert len({tuple(obs[-1, :3]) for obs in rows.obs}) == len(rows.obs) == 6000
    assert set(rows.obs[:, 0, 0]) == {100, 101, 102, 103, 200, 201, 202, 203}
    assert sum(int(path.read_text()) for path in tmp_path.glob("*.steps")) == 6000  # written by env.close()
    learners = result.metrics["learners"]
    assert (learners["num_updates_lifetime"], learners["num_compilations"]) == (5950 // 4, 1)
    assert len(set(headrace.load_replay(result.path)._table.contents().row_index.masses)) > 1000  # priorities came back


def test_ape_x_rows_are_exact_and_start_with_the_runners_priorities():
    config = on_ray(
        "APEX", steps=3000, num_steps_sampled_before_learning_starts=10**6, optimizer={"num_replay_buffer_shards": 1}
    )
    result = headrace.train(config, output="run")
    assert_exact(saved_rows(result.path), n_step=3)
    assert len(set(headrace.load_replay(result.path)._table.contents().row_index.masses)) > 1000


@pytest.mark.parametrize(
    ("runners", "envs", "slow"),
    [
        (1, 1, "env"),
        (2, 8, "learner"),
        # tests/buffer/test_limiter.py has these too, on a simulated clock.
        pytest.param(2, 8, "env", marks=pytest.mark.long),
        pytest.param(1, 1, "learner", marks=pytest.mark.long),
    ],
)
def test_the_ratio_holds_and_the_lag_is_bounded_whichever_side_is_slower(runners, envs, slow):
    slowing = {"env_config": {"sleep": 0.001}, "train_batch_size": 4, "training_intensity": 1}
    if slow == "learner":  # with weights large enough to travel by reference
        slowing = {"model": {"fcnet_hiddens": [384, 384]}, "train_batch_size": 64, "training_intensity": 16}
    config = on_ray(steps=3000, runners=runners, envs=envs, max_policy_lag=16, **slowing)
    rows = results(headrace.train(config, output="run").path)
    late = [row for row in rows if row["num_env_steps_sampled_lifetime"] > 1400]
    assert len(late) > 5
    for row in late:
        assert row["replay"]["ratio"] == pytest.approx(slowing["training_intensity"], rel=0.05)
        assert row["env_runners"]["policy_lag_mean"] <= 16
    if slow == "env":
        assert max(row["env_runners"]["policy_lag_mean"] for row in late) > 0  # the roles did overlap


def test_published_weights_change_what_every_runner_does_also_a_restarted_one(shared_ray):
    from headrace.buffer.table import Table
    from headrace.cluster.shipping import WorkerSetup
    from headrace.run.pipeline.ray.actors import RunnerActor
    from headrace.run.pipeline.ray.coordinator_actor import CoordinatorActor

    ray = shared_ray
    ready = prepared(steps=10**9, num_env_runners=2, num_envs_per_env_runner=2, epsilon=0, max_policy_lag=8)
    plan, actors, calls = ready.plan, [], itertools.count()
    replay = ray.remote(CoordinatorActor).options(max_concurrency=8).remote(plan.replay)

    def start(index, incarnation):
        actors.append(ray.remote(RunnerActor).remote(WorkerSetup.here(ship=False), 1))
        return actors[-1].start.remote(plan, ray.cloudpickle.dumps(ready.env_factory), index, incarnation)

    def publish(action, version):
        result = LearnerResult(vectors[action]._replace(version=version), None, None, {}, 0, 0, 1)
        ray.get(replay.record_result.remote(result), timeout=60)

    def act_as_learner(action, version):
        """Returns the rows that were made once the lag bound had passed."""
        began, steps_then = version, None
        while version < began + 150:
            steps = ray.get(replay.advance.remote(None, 0), timeout=60).env_steps
            steps_then = steps_then or (steps if version > began + 40 else None)
            if request := unpack(ray.get(replay.serve_learner.remote((next(calls), None)), timeout=60)):
                publish(action, version := version + request.updates)
        contents, table = ray.get(replay.contents.remote(), timeout=60)[0], Table(plan.replay.layout, streams=1)
        for number, chunk in contents.chunks.items():
            table.restore_chunk(number, ray.get(chunk) if isinstance(chunk, ray.ObjectRef) else chunk)
        table.restore_index(contents.row_index)
        rows = all_rows(table)
        assert_exact(rows)
        return version, set(zip(rows.obs[steps_then:, 0] // 100, rows.action[steps_then:], strict=True))

    vectors = [weights_that_choose(plan, action) for action in range(4)]
    ray.get([start(0, 0), start(1, 0)], timeout=200)
    publish(0, 0)
    for actor in actors:
        actor.run.remote([replay])
    version, seen = act_as_learner(1, 0)
    assert seen == {(1, 1), (2, 1)}

    ray.kill(actors[0])
    ray.get([replay.forget_runner.remote(0), start(0, 1)], timeout=200)
    actors[-1].run.remote([replay])
    assert act_as_learner(3, version)[1] == {(1, 3), (2, 3)}
    for actor in (replay, *actors):
        ray.kill(actor)


def test_a_chunk_lies_in_plasma_and_the_learner_trains_on_a_block_where_it_lies(shared_ray):
    from headrace.buffer.actor import seal_in_plasma

    chunk = np.arange(1 << 21, dtype=np.uint8).reshape(-1, 64)
    sealed = seal_in_plasma(chunk)
    assert (sealed == chunk).all()
    assert not sealed.flags.writeable
    with open("/proc/self/maps") as maps:
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if "plasma" in line]
    assert any(start <= sealed.ctypes.data < end for start, end in spans)

    plan = plan_for(train_batch_size=2048)
    ref = shared_ray.put(random_request(plan, plan.replay.limiter_config.max_block_updates))
    request = shared_ray.get(ref)
    staged = plan.make_learner().stage(request).block
    for sent, on_device in ((request.block.frames[0], staged.frames[0]), (request.block.reward, staged.reward)):
        assert any(start <= sent.ctypes.data < end for start, end in spans)
        assert on_device.unsafe_buffer_pointer() == sent.ctypes.data


def test_more_runners_than_a_fixed_ray_has_cpus_fail_with_the_sum(monkeypatch):
    monkeypatch.setattr("headrace.cluster.machine.available_memory", lambda: 1 << 40)
    with pytest.raises(
        headrace.InputError, match=r"65 CPUs \(64 for runners \+ 1 for the learner\).*Ray has 6 CPUs.*monitor.log"
    ):
        headrace.train(on_ray(runners=64, resource_timeout_s=1), output="run")
    assert not Path("run").exists()


def test_each_role_reserves_what_the_config_says():
    config = on_ray(
        num_cpus_per_env_runner=4, num_cpus_for_main_process=3, custom_resources_per_env_runner={"robot": 1}
    )
    config["config"] |= {"resource_timeout_s": 0, "evaluation_interval": 1, "evaluation_num_env_runners": 2}
    with pytest.raises(headrace.InputError) as caught:
        headrace.train(config, output="run")
    assert "19 CPUs (8 for runners + 8 for evaluation + 3 for the learner)" in str(caught.value)
    assert "4 robot (2 for runners + 2 for evaluation), and Ray has 0 robot free" in str(caught.value)


def test_shards_hold_every_step_once_and_resume_into_other_shards_and_runners(tmp_path):
    keys = {"n_step": 3, "frame_stack": 2, "evaluation_interval": 2, "evaluation_duration": 5}
    two_shards = {"optimizer": {"num_replay_buffer_shards": 2}, "evaluation_num_env_runners": 2}
    two_shards["evaluation_config"] = {"env_config": {"log": str(tmp_path)}}
    metrics = headrace.train(on_ray(steps=3000, runners=3, **keys, **two_shards), output="run").metrics
    worker_indices = {path.name.partition("-")[0] for path in tmp_path.glob("*.steps")}
    assert worker_indices == {"0", "100", "200"}  # the driver's check of the env, and the two evaluation runners
    first, second = (shard.row_index for shard in newest("run").shards())
    assert len(first.rows) + len(second.rows) == metrics["replay"]["size"] >= 3000 - 12 * 2
    assert min(len(set(first.masses)), len(set(second.masses))) > 100  # priorities came back to both
    rows = saved_rows("run")
    assert_exact(rows, n_step=3)
    assert len({tuple(obs[-1, :3]) for obs in rows.obs}) == len(rows.obs)
    evaluation = metrics["evaluation"]
    assert (evaluation["env_runners"]["num_episodes"], evaluation["num_updates_lifetime"]) == (5, 2950 // 4)

    after = headrace.train(on_ray(steps=4000, runners=1, **keys), output="run", resume=True).metrics
    assert after["replay"]["size"] + newest("run").shards()[0].row_index.incomplete_rows_dropped == 4000
    assert after["learners"]["num_updates_lifetime"] == 3950 // 4
    assert_exact(saved_rows("run"), n_step=3)


def store_bytes(ray):
    from ray._private import internal_api

    stats = internal_api.get_memory_info_reply(
        internal_api.get_state_from_address(ray.get_runtime_context().gcs_address)
    ).store_stats
    assert stats.spilled_bytes_total == stats.object_store_bytes_fallback == 0
    return stats.object_store_bytes_used


def test_memory_stays_bounded_through_a_paused_learner_checkpoints_and_twenty_wraps(shared_ray):
    keys = {"env": "ledger:Film", "model": {"custom_model": "networks:OnePixel"}, "training_intensity": 0.5}
    ready = prepared(steps=10**9, num_env_runners=1, replay_buffer_config={"capacity": 320}, max_policy_lag=8, **keys)
    baseline, used = store_bytes(shared_ray), []
    with RayPipeline(ready.plan, ready.env_factory, None, Demonstrations(), 0, joined=False) as pipeline:
        for wrap in range(1, 21):
            while pipeline.advance(320 * wrap).env_steps < 320 * wrap:
                pass
            (shard,) = pipeline.snapshot(with_replay=True, at_rest=False).shards
            assert all(shard.chunks[number].shape[1] > 140_000 for number in shard.chunks)
            used.append(store_bytes(shared_ray) - baseline)

        learner = shared_ray.get(pipeline.learner.location.remote()).pid
        os.kill(learner, signal.SIGSTOP)
        try:
            steps = [time.sleep(1) or pipeline.advance(None).env_steps for _ in range(3)]
        finally:
            os.kill(learner, signal.SIGCONT)
        used.append(store_bytes(shared_ray) - baseline)  # only now, since Ray asks every process for it
        del shard
        pipeline.drain(hurry=False)  # as a run does: Ray may be slow to free what is under way when its owner is killed
    assert steps[1] == steps[2]
    assert 0.9 * 320 * 140_000 < min(used[1:]) <= max(used) <= ready.plan.store_bytes_needed
    deadline = time.monotonic() + 60
    while store_bytes(shared_ray) > baseline:
        assert time.monotonic() < deadline
        time.sleep(0.2)


def test_rows_outlive_every_runner_that_wrote_them(shared_ray):
    from headrace.buffer.table import Table

    ready = prepared(steps=3000, num_env_runners=2, num_envs_per_env_runner=2, replay_buffer_config={"capacity": 3200})
    with RayPipeline(ready.plan, ready.env_factory, None, Demonstrations(), 0, joined=False) as pipeline:
        while pipeline.advance(3000).env_steps < 3000:
            pass
        runners = [psutil.Process(slot.location.pid) for slot in pipeline.runners.slots]
        for process in runners:
            assert not any("jaxlib" in mapped.path for mapped in process.memory_maps())  # they act through NumPy
            process.kill()
        psutil.wait_procs(runners, timeout=30)
        (shard,), table = pipeline.snapshot(with_replay=True, at_rest=True).shards, Table(ready.plan.replay.layout, 1)
        for number in shard.chunks:
            table.restore_chunk(number, shard.chunks[number])
        table.restore_index(shard.row_index)
    assert table.size == 3000
    assert_exact(all_rows(table))


def test_a_run_starts_with_the_runners_that_fit_beside_its_evaluator(capfd):
    config = on_ray(num_cpus_per_env_runner=2, resource_timeout_s=0.5, evaluation_interval=1, evaluation_duration=1)
    metrics = headrace.train(config, output="run").metrics
    assert (
        metrics["fault_tolerance"]["num_healthy_workers"],
        metrics["evaluation"]["env_runners"]["num_episodes"],
    ) == (1, 1)
    assert "Starting with 1 of 2 runners" in capfd.readouterr().err
