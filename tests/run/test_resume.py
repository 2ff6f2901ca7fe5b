"""Tests saving checkpoints and resuming from them, in one process."""

import errno
import json
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from ledger import assert_exact
from making import all_rows, experiment, newest, prepared, random_request, results, saved_rows

import headrace
from headrace.buffer import ReplayBuffer
from headrace.checkpoint.manifest import FORMAT_VERSION
from headrace.checkpoint.store import checkpoints_in, open_checkpoint
from headrace.core.checked_files import CheckedFiles
from headrace.run.pipeline.in_process import InProcessPipeline
from headrace.run.preparation.demonstrations import Demonstrations
from headrace.tools.evaluate import evaluate

STEPS = "num_env_steps_sampled_lifetime"
FIXTURES = Path(__file__).parent.parent / "fixtures"


def config(steps, every=1, keep=None, **keys):
    made = experiment(steps=steps, **{"replay_buffer_config": {"capacity": 2000}, **keys})
    return made | {"checkpoint_config": {"checkpoint_frequency": every, "num_to_keep": keep}}


@pytest.fixture(scope="module")
def first_part(tmp_path_factory):
    return headrace.train(config(600), output=tmp_path_factory.mktemp("runs") / "run").path


@pytest.fixture
def run(first_part):
    return shutil.copytree(first_part, Path("run"))


@pytest.mark.slow
def test_five_saves_and_loads_change_nothing_and_the_next_update_is_the_uninterrupted_one():
    from headrace.buffer.shard import Shard
    from headrace.configs.schema.sections import CheckpointSettings
    from headrace.run.pipeline.coordinator import Coordinator
    from headrace.run.pipeline.prefill import prefill
    from headrace.run.saving.directory import RunDirectory
    from headrace.run.saving.saver import Saver

    keys = {"env_config": {"continuous": True}, "observation_filter": "MeanStdFilter", "n_step": 3}
    ready = prepared("SAC", steps=10**6, replay_buffer_config={"capacity": 150}, **keys)
    original = pipeline = InProcessPipeline(ready.plan, ready.env_factory, None, Demonstrations())
    while pipeline.advance(300).env_steps < 300:
        pass
    template = open_checkpoint(FIXTURES / "format_3/sac").manifest
    listings = []
    with RunDirectory(Path("run"), resume=False) as directory:
        for iteration in range(5):
            saver = Saver(directory, CheckpointSettings(), None, patience_s=60)
            manifest = template.model_copy(update={"iteration": iteration, "specs": ready.plan.specs})
            path = saver.start(manifest, pipeline.snapshot(True, True), lambda: None)
            assert saver.is_free(60, must_have_worked=True)
            saved = open_checkpoint(path)
            listings.append({key: value for key, value in saved.manifest if key != "iteration"})
            if iteration in (0, 4):
                pipeline = InProcessPipeline(ready.plan, ready.env_factory, saved, Demonstrations())
            else:
                # The rounds between reuse the compiled learner, to save time.
                pipeline.shard, pipeline.coordinator = Shard(ready.plan.replay, 0), Coordinator(ready.plan.replay)
                pipeline.learner.restore(saved.files.read_arrays("learner.safetensors"))
                prefill(ready.plan.replay, [pipeline.shard.table], pipeline.coordinator, saved, Demonstrations())
                pipeline.coordinator.record_result(pipeline.learner.initial_result())
    assert all(listing == listings[0] for listing in listings)
    blocks = [each.shard.table.sample(16, beta=0.4) for each in (original, pipeline)]
    np.testing.assert_equal(*map(tuple, blocks))
    request = random_request(ready.plan, 2)._replace(block=blocks[0], normaliser=original.policy_snapshot().normaliser)
    np.testing.assert_equal(*(each.learner.train(request).weights.vector for each in (original, pipeline)))


@pytest.mark.slow
def test_resume_continues_the_curve_with_no_burst_and_no_doubled_result(run):
    before = results(run)
    result = headrace.train(config(1000), output=run, resume=True)
    rows = results(run)
    assert rows[:3] == before
    assert [(row["training_iteration"], row[STEPS]) for row in rows] == [(i, 200 * i) for i in range(1, 6)]
    assert [row["learners"]["num_updates_lifetime"] for row in rows] == [(200 * i - 50) // 4 for i in range(1, 6)]
    assert sorted(times := [row["time_total_s"] for row in rows]) == times
    assert (result.metrics["replay"]["size"], result.metrics["learners"]["num_compilations"]) == (1000, 1)
    assert len((run / "progress.csv").read_text().splitlines()) == 6
    assert_exact(saved_rows(run))


@pytest.mark.slow
def test_a_finished_run_resumes_to_nothing_and_an_empty_directory_starts_afresh(run):
    files = {path: path.read_bytes() for path in run.rglob("*") if path.is_file()}
    assert headrace.train(config(600), output=run, resume=True).metrics == results(run)[-1]
    assert {path: path.read_bytes() for path in run.rglob("*") if path.is_file()} == files
    assert headrace.train(config(10), output="new", resume=True).metrics[STEPS] == 10


def test_without_its_replay_a_run_refills_it_and_owes_no_updates():
    headrace.train(config(1000, every=0, store_buffer_in_checkpoints=False), output="run")
    with pytest.raises(headrace.InputError, match="holds no replay"):
        headrace.load_replay("run")
    metrics = headrace.train(config(1200), output="run", resume=True).metrics
    assert (metrics["replay"]["size"], metrics["learners"]["num_updates_lifetime"]) == (200, 950 // 4 + 150 // 4)


@pytest.mark.slow
def test_another_ratio_applies_only_to_new_steps(run):
    metrics = headrace.train(config(800, training_intensity=8), output=run, resume=True).metrics
    assert (metrics["learners"]["num_updates_lifetime"], metrics["replay"]["ratio"]) == (550 // 4 + 200, 8)


def test_a_damaged_checkpoint_is_named_and_set_aside_with_the_results_after_the_one_before(run, capfd):
    (run / "checkpoint_000003/replay/0/rows.safetensors").write_bytes(b"spoilt")
    (run / ".checkpoint_000004.partial").mkdir()
    with (run / "result.json").open("a") as file:
        file.write('{"training_iteration": 4, "time_to')
    headrace.train(config(800), output=run, resume=True)
    assert "checkpoint_000003/replay/0/rows.safetensors: is damaged" in capfd.readouterr().err
    assert [row[STEPS] for row in results(run)] == [200, 400, 600, 800]
    assert json.loads((run / "set_aside/1/result.json").read_text().splitlines()[0])[STEPS] == 600
    assert (run / "set_aside/1/checkpoint_000003").exists()
    assert not list(run.glob(".*"))
    assert len(headrace.load_replay(run)) == 800


def test_if_every_checkpoint_is_damaged_nothing_is_started_afresh(run):
    for path in checkpoints_in(run):
        (path / "learner.safetensors").unlink()
    with pytest.raises(headrace.InputError, match=r"checkpoint_000001/learner\.safetensors"):
        headrace.train(config(800), output=run, resume=True)
    assert len(results(run)) == 3


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"hiddens": [3]}, r"hiddens: is \[3\], but"),
        ({"frame_stack": 2}, "frame_stack"),
        ({"env": "CartPole-v1"}, "other spaces"),
        ({"run": "SAC"}, "is of DQN"),
    ],
)
def test_a_config_that_does_not_suit_the_checkpoint_is_refused(run, change, message):
    with pytest.raises(headrace.InputError, match=message):
        headrace.train(config(800, **change), output=run, resume=True)


def test_restore_starts_a_new_run_from_a_copied_checkpoint(run):
    shutil.move(run / "checkpoint_000002", "elsewhere")
    shutil.rmtree(run)
    result = headrace.train(config(600) | {"restore": "elsewhere", "storage_path": "all runs"})
    assert (result.path.parent.name, [row[STEPS] for row in results(result.path)]) == ("all runs", [400, 600])


def test_sealed_chunks_are_written_once_and_the_open_one_never_shared(first_part):
    older, newer = (sorted((path / "replay/0").glob("*.bin")) for path in checkpoints_in(first_part)[-2:])
    shared = [os.path.samefile(*pair) for pair in zip(older, newer, strict=False)]
    assert shared == [True] * (len(older) - 1) + [False]
    assert len(older) > 3


@pytest.mark.parametrize(("order", "kept"), [("max", [4, 5]), ("min", [1, 2, 5])])
def test_the_best_checkpoints_are_kept_and_the_newest_too(order, kept):
    made = config(1000, keep=2)
    made["checkpoint_config"] |= {"checkpoint_score_attribute": "replay/size", "checkpoint_score_order": order}
    headrace.train(made, output="run")
    assert [int(path.name[-1]) for path in checkpoints_in(Path("run"))] == kept


def test_a_full_disk_is_reported_and_loses_neither_the_run_nor_a_checkpoint(monkeypatch, capfd):
    write, opened = CheckedFiles.write, Path.open

    def full_at_the_second(files, name, data):
        if "000002" in str(files.directory) and "chunk" in name:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(files, name, data)

    def full_once(path, mode="r", *args, **keys):
        if path.name == "progress.csv" and mode == "ab" and not Path("was full").exists():
            Path("was full").touch()
            raise OSError(errno.ENOSPC, "No space left on device")
        return opened(path, mode, *args, **keys)

    monkeypatch.setattr(CheckedFiles, "write", full_at_the_second)
    monkeypatch.setattr(Path, "open", full_once)
    headrace.train(config(600), output="run")
    assert capfd.readouterr().err.count("No space left") == 2
    assert sorted(path.name for path in Path("run").glob("*checkpoint*")) == ["checkpoint_000001", "checkpoint_000003"]
    assert [row[STEPS] for row in results("run")] == [200, 400, 600]
    assert len(headrace.load_replay("run")) == 600


def test_a_kill_at_any_stage_of_a_save_leaves_the_earlier_checkpoint_the_newest(run):
    script = """
import os, sys
from pathlib import Path
from headrace.checkpoint.store import open_checkpoint, writing_checkpoint

def stage(name):
    if name == sys.argv[1]:
        os.kill(os.getpid(), 9)

Path.rename = lambda *_: stage("rename")
manifest = open_checkpoint(Path("run/checkpoint_000003")).manifest
with writing_checkpoint(Path("run/checkpoint_000004"), manifest) as draft:
    stage("start")
    draft.files.write("policy.safetensors", b"x")
    stage("files")
"""
    for stage in ("start", "files", "rename"):
        assert subprocess.run([sys.executable, "-c", script, stage], timeout=60).returncode == -9
        assert newest(run).path.name == "checkpoint_000003"
    newest(run).files.verify()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("keys", "message", "last"),
    [
        (
            {"env_config": {"fault": {"kind": "infinity", "at": 500}}},
            r"the env \(vector_index 0\) gave a NaN or an infinity in obs",
            "checkpoint_000003",
        ),
        (
            {"lr": [[450, 0.001], [460, 1e30]], "model": {"fcnet_hiddens": [8], "fcnet_activation": "relu"}},
            "the learner's .* became NaN",
            "checkpoint_000002",
        ),
    ],
)
def test_a_value_that_is_not_finite_stops_the_run_and_is_in_no_checkpoint(keys, message, last):
    with pytest.raises(headrace.RunError, match=message):
        headrace.train(config(1000, keep=1, **keys), output="run")
    assert newest("run").path.name == last
    assert_exact(saved_rows("run"))
    assert all(np.isfinite(array).all() for array in newest("run").files.read_arrays("learner.safetensors").values())


@pytest.mark.slow
def test_a_run_at_a_uri_is_saved_pruned_resumed_and_loaded():
    from headrace.core.paths import to_path

    uri = "memory://bucket/some run"
    headrace.train(config(600, keep=2), output=uri)
    with pytest.raises(headrace.InputError, match="already holds a run"):
        headrace.train(config(600), output=uri)
    (to_path(uri) / "checkpoint_000003/policy.safetensors").write_bytes(b"spoilt")
    headrace.train(config(800, keep=2), output=uri, resume=True)
    assert [path.name for path in checkpoints_in(to_path(uri))] == ["checkpoint_000003", "checkpoint_000004"]
    assert [json.loads(line)[STEPS] for line in (to_path(uri) / "result.json").read_text().splitlines()] == [
        200,
        400,
        600,
        800,
    ]
    assert len(headrace.load_replay(uri)) == 800
    assert list(Path().iterdir()) == []


def test_a_directory_in_use_is_not_resumed(run):
    from headrace.run.saving.directory import RunDirectory

    with RunDirectory(run, resume=True), pytest.raises(headrace.InputError, match="still going"):
        headrace.train(config(800), output=run, resume=True)


@pytest.mark.slow
@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_the_kept_checkpoints_of_every_format_version_open_whole_and_resume(version):
    folders = sorted(path.parent for path in (FIXTURES / f"format_{version}").glob("*/expected.json"))
    assert folders
    for folder in folders:
        expected = json.loads((folder / "expected.json").read_text())
        policy, rows = headrace.load_policy(folder), saved_rows(folder)
        np.testing.assert_allclose(
            [policy.act(obs) for obs in expected["observations"]], expected["actions"], rtol=1e-4
        )
        assert len(rows.reward) == expected["rows"]
        assert_exact(rows, n_step=expected["experiment"]["config"]["n_step"])
        metrics = headrace.train(expected["experiment"] | {"restore": str(folder)}, output=folder.name).metrics
        assert metrics["learners"]["num_updates_lifetime"] > expected["updates"]


@pytest.mark.slow
def test_evaluation_is_apart_from_training_and_scores_the_checkpoints():
    keys = {"env_config": {"reward": 3.0}, "clip_rewards": True, "evaluation_interval": 2, "evaluation_duration": 3}
    keys["evaluation_config"] = {"env_config": {"length": 2}}
    made = config(1000, env="ledger:Constant", **keys)
    made["checkpoint_config"]["checkpoint_score_attribute"] = "evaluation/episode_reward_mean"
    headrace.train(made, output="run")
    rows = results("run")
    assert [row["evaluation"]["env_runners"]["episode_return_mean"] for row in rows] == [None, 6, 6, 6, 6]
    assert [row["evaluation"]["num_updates_lifetime"] for row in rows] == [None, 87, 87, 187, 237]
    assert (rows[-1]["evaluation"]["env_runners"]["num_episodes"], rows[-1]["env_runners"]["episode_return_mean"]) == (
        3,
        15,
    )
    assert rows[-1]["replay"]["size"] == 1000
    assert [open_checkpoint(path).manifest.score for path in checkpoints_in(Path("run"))] == [6] * 5
    assert evaluate("run", episodes=4, seed=0) == {
        "episode_return_mean": 6,
        "episode_returns": [6] * 4,
        "episode_lengths": [2] * 4,
        "custom_metrics": {},
    }


@pytest.mark.slow
def test_evaluate_repeats_with_its_seed_and_plays_as_the_loaded_policy_does():
    import gymnasium as gym

    headrace.train(experiment(env="CartPole-v1", frame_stack=2, observation_filter="MeanStdFilter"), output="run")
    env, policy, lengths = gym.make("CartPole-v1"), headrace.load_policy("run"), []
    for episode in range(6):
        obs, _ = env.reset(seed=None if episode else 5)
        policy.reset()
        lengths.append(1)
        while not any((outcome := env.step(policy.act(obs)))[2:4]):
            obs, lengths[-1] = outcome[0], lengths[-1] + 1
    assert evaluate("run", episodes=6, seed=5)["episode_lengths"] == lengths


def test_evaluate_says_how_to_name_an_env_that_only_the_script_had():
    from ledger import Constant

    headrace.train(experiment(env=lambda config: Constant(config), steps=10), output="run")
    with pytest.raises(headrace.InputError, match="--env module:Name"):
        evaluate("run", 1, 0)
    assert evaluate("run", 1, 0, env="ledger:Constant")["episode_returns"] == [5]


def test_a_manifest_that_cannot_be_read_just_now_costs_no_checkpoint_and_a_deleted_log_comes_back(run, monkeypatch):
    def unreachable(path):
        (run / "progress.csv").unlink()
        raise TimeoutError

    monkeypatch.setattr("headrace.run.saving.saver.open_checkpoint", unreachable)
    made = config(1200, keep=1, every=4)
    made["checkpoint_config"]["checkpoint_score_attribute"] = "replay/size"
    monkeypatch.setattr(
        "headrace.run.saving.saver.Saver.is_free", lambda self, *_, **__: self._done is None or self._done.wait(60)
    )
    headrace.train(made, output=run, resume=True)
    assert (len(checkpoints_in(run)), len(results(run))) == (5, 6)


def test_a_save_that_hangs_is_reported(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr("headrace.run.saving.saver.save_shard", lambda *_: released.wait(30) and 1 / 0)
    with pytest.raises(headrace.RunError, match=r"waits for a checkpoint in .* no file has been written"):
        headrace.train(config(10, stall_timeout_s=0.5), output="run")
    released.set()


def test_the_kept_best_policy_and_episodes_file_open_whole():
    expected, policy = (
        json.loads((FIXTURES / "best_2/expected.json").read_text()),
        headrace.load_policy(FIXTURES / "best_2"),
    )
    assert [policy.act(obs) for obs in expected["observations"]] == expected["actions"]
    replay = ReplayBuffer(1000, n_step=2)
    replay.load(FIXTURES / "episodes_1.npz")
    assert len(replay) == len(headrace.load_replay(FIXTURES / "format_2/own"))
    assert_exact(all_rows(replay._table), n_step=2)
