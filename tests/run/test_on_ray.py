"""The three roles as actors, on one shared Ray."""

from pathlib import Path

import numpy as np
import pytest
from forcing import weights_that_choose
from ledger import assert_exact
from making import all_rows, experiment, prepared, results, saved_rows

import headrace
from headrace.checked_files import CheckedFiles
from headrace.messages import Report

pytestmark = pytest.mark.usefixtures("shared_ray")


def on_ray(*args, runners=2, envs=4, **config):
    return experiment(*args, num_env_runners=runners, num_envs_per_env_runner=envs, **config)


def test_every_step_of_every_runner_reaches_replay_once_and_exactly(tmp_path):
    result = headrace.train(on_ray(steps=6000, frame_stack=2, env_config={"log": str(tmp_path)}), output="run")
    rows = saved_rows(result.path)
    assert_exact(rows)
    assert len({tuple(obs[-1, :3]) for obs in rows.obs}) == len(rows.obs) == 6000
    assert set(rows.obs[:, 0, 0]) == {100, 101, 102, 103, 200, 201, 202, 203}
    assert sum(int(path.read_text()) for path in tmp_path.glob("*.steps")) == 6000  # written by env.close()
    learners = result.metrics["learners"]
    assert (learners["num_updates_lifetime"], learners["num_compilations"]) == (5950 // 4, 1)
    assert len(set(headrace.load_replay(result.path)._table.contents().masses)) > 1000  # priorities came back


def test_ape_x_rows_are_exact_and_start_with_the_runners_priorities():
    config = on_ray("APEX", steps=3000, num_steps_sampled_before_learning_starts=10**6)
    result = headrace.train(config, output="run")
    assert_exact(saved_rows(result.path), n_step=3)
    assert len(set(headrace.load_replay(result.path)._table.contents().masses)) > 1000


@pytest.mark.parametrize(
    ("runners", "envs", "slow"), [(1, 1, "env"), (2, 8, "env"), (1, 1, "learner"), (2, 8, "learner")]
)
def test_the_ratio_holds_and_the_lag_is_bounded_whichever_side_is_slower(runners, envs, slow):
    slowing = {"env_config": {"sleep": 0.001}, "train_batch_size": 4, "training_intensity": 1}
    if slow == "learner":  # with weights large enough to travel by reference
        slowing = {"model": {"fcnet_hiddens": [512, 512]}, "train_batch_size": 64, "training_intensity": 16}
    config = on_ray(steps=4000, runners=runners, envs=envs, max_policy_lag=16, **slowing)
    rows = results(headrace.train(config, output="run").path)
    late = [row for row in rows if row["num_env_steps_sampled_lifetime"] > 1500]
    assert len(late) > 5
    for row in late:
        assert row["replay"]["ratio"] == pytest.approx(slowing["training_intensity"], rel=0.05)
        assert row["env_runners"]["policy_lag_mean"] <= 16
    assert max(row["env_runners"]["policy_lag_mean"] for row in late) > 0  # the roles did overlap


def test_published_weights_change_what_every_runner_does_also_a_restarted_one(shared_ray):
    from headrace.buffer.actor import ReplayActor
    from headrace.buffer.storage import load_table
    from headrace.run.ray_roles import RunnerActor

    ray = shared_ray
    ready = prepared(steps=10**9, num_env_runners=2, num_envs_per_env_runner=2, epsilon=0, max_policy_lag=8)
    plan, actors = ready.plan, []
    replay = ray.remote(ReplayActor).options(max_concurrency=8).remote(plan.replay)

    def start(index, incarnation):
        actors.append(ray.remote(RunnerActor).remote())
        return actors[-1].start.remote(plan, ray.cloudpickle.dumps(ready.maker), index, incarnation)

    def publish(action, version):
        vector = vectors[action]
        ray.get(replay.report.remote(Report(vector._replace(version=version), None, None, {}, 0, 0, 1)), timeout=60)

    def act_as_learner(action, version):
        """Returns the rows that were made once the lag bound had passed."""
        began, steps_then = version, None
        while version < began + 150:
            steps = ray.get(replay.advance.remote(None, 0), timeout=60).env_steps
            steps_then = steps_then or (steps if version > began + 40 else None)
            if draw := ray.get(replay.draw.remote(), timeout=60):
                publish(action, version := version + draw.updates)
        entry, listing = ray.get(replay.save.remote(folder := Path(f"after {action}").absolute()), timeout=60)
        rows = all_rows(load_table(entry, CheckedFiles(folder, listing), plan.specs))
        assert_exact(rows)
        return version, set(zip(rows.obs[steps_then:, 0] // 100, rows.action[steps_then:], strict=True))

    vectors = [weights_that_choose(plan, action) for action in range(4)]
    ray.get([start(0, 0), start(1, 0)], timeout=200)
    publish(0, 0)
    for actor in actors:
        actor.run.remote(replay)
    version, seen = act_as_learner(1, 0)
    assert seen == {(1, 1), (2, 1)}

    ray.kill(actors[0])
    ray.get([replay.forget.remote(0), start(0, 1)], timeout=200)
    actors[-1].run.remote(replay)
    assert act_as_learner(3, version)[1] == {(1, 3), (2, 3)}
    for actor in (replay, *actors):
        ray.kill(actor)


def test_a_chunk_in_plasma_is_read_without_a_copy_all_the_way_to_the_device(shared_ray):
    import jax

    from headrace.buffer.actor import seal_in_plasma
    from headrace.learner.feed import to_device

    chunk = np.arange(1 << 21, dtype=np.uint8).reshape(-1, 64)
    sealed = seal_in_plasma(chunk)
    assert (sealed == chunk).all()
    assert not sealed.flags.writeable
    with open("/proc/self/maps") as maps:
        spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in maps if "plasma" in line]
    assert any(start <= sealed.ctypes.data < end for start, end in spans)

    ref = shared_ray.put(chunk)
    first, second = shared_ray.get(ref), shared_ray.get(ref)
    assert np.shares_memory(first, second)
    assert to_device(first, jax.devices("cpu")[0]).unsafe_buffer_pointer() == first.ctypes.data


@pytest.mark.parametrize("kind", ["raise", "exit", "hang"])
def test_a_failed_runner_is_named_and_replaced_and_no_row_is_wrong(kind, tmp_path, capfd):
    fault = {"kind": kind, "at": 150, "id": 100, "once": str(tmp_path / "once")}
    config = on_ray(steps=2000, runners=1, n_step=3, env_config={"fault": fault}, env_runner_health_probe_timeout_s=3)
    result = headrace.train(config, output="run")
    assert result.metrics["fault_tolerance"]["num_remote_worker_restarts"] == 1
    assert result.metrics["num_env_steps_sampled_lifetime"] == 2000
    assert_exact(saved_rows(result.path), n_step=3)
    replay = result.metrics["replay"]
    assert 2000 - 4 * 2 <= replay["size"] + replay["num_incomplete_rows_dropped"] <= 2000
    told = capfd.readouterr().err
    assert "Restarting runner 1" in told
    assert {"raise": "in _misbehave", "exit": "runner 1 died", "hang": "runner 1 has hung"}[kind] in told


@pytest.mark.parametrize(("at", "config"), [(1, {}), (100, {"restart_failed_env_runners": False})])
def test_an_env_that_cannot_be_restarted_ends_the_run_with_its_traceback(at, config):
    config = on_ray(runners=1, steps=5000, env_config={"fault": {"kind": "raise", "at": at}}, **config)
    with pytest.raises(headrace.RunError, match=r"(?s)runner 1.*ledger\.py.*the ledger does not balance"):
        headrace.train(config, output="run")


def test_a_stall_says_who_waits_for_what():
    config = on_ray(runners=1, env_config={"fault": {"kind": "hang", "at": 30}}, stall_timeout_s=2)
    with pytest.raises(headrace.RunError, match="the learner waits for steps from runner 1"):
        headrace.train(config, output="run")


def test_more_runners_than_a_fixed_ray_has_cpus_fail_with_the_sum(monkeypatch):
    monkeypatch.setattr("headrace.cluster.machine.available_memory", lambda: 1 << 40)
    with pytest.raises(headrace.InputError, match=r"65 CPUs \(64 for runners \+ 1 for the learner\).*Ray has 6 CPUs"):
        headrace.train(on_ray(runners=64), output="run")
    assert not Path("run").exists()
