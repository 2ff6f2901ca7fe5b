"""Tests how `--resume` and the readers handle a run directory that is not as a run left it."""

import json
import shutil
import time
from pathlib import Path

import pytest
from making import experiment, results

import headrace
from headrace.checkpoint.store import POLICY, checkpoints_in, open_checkpoint, read_from, remove_checkpoint
from headrace.configs.schema.algorithms import DQNSettings
from headrace.run.preparation.demonstrations import Demonstrations
from headrace.run.reporting.bottleneck import PARTS, verdict
from headrace.run.saving.directory import RunDirectory

STEPS = "num_env_steps_sampled_lifetime"


def config(steps, checkpoints=(), **keys):
    return experiment(steps=steps, **keys) | {"checkpoint_config": {"checkpoint_frequency": 1, **dict(checkpoints)}}


def numbers(run):
    return [int(path.name[-6:]) for path in checkpoints_in(run)]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def first_part(tmp_path_factory):
    scored = {"checkpoint_score_attribute": "replay/size"}
    return headrace.train(config(600, scored), output=tmp_path_factory.mktemp("runs") / "run").path


@pytest.fixture
def run(first_part):
    return shutil.copytree(first_part, Path("run"))


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("progress.csv", "rollout/ep_rew_mean,time/fps\n21.5,900\n"),
        ("params.json", '{"env": "CartPole-v1", "lr": 0.001}'),
        ("result.json", '{"training_iteration": 1, "timestamp": 5, "time_total_s": 2}\n'),
    ],
)
def test_another_tools_files_are_neither_replaced_nor_offered_for_resuming(name, text, resume):
    Path("run").mkdir()
    Path("run", name).write_text(text)
    with pytest.raises(headrace.InputError, match=rf"another tool \({name}\)") as raised:
        headrace.train(experiment(), output="run", resume=resume)
    assert "--resume" not in str(raised.value)
    assert contents(Path("run")) == {Path("run", name): text.encode()}


@pytest.mark.parametrize(
    "change",
    [{"checkpoint_score_attribute": STEPS}, {"checkpoint_score_order": "min"}, {"checkpoint_score_attribute": None}],
)
def test_checkpoints_that_were_scored_in_another_way_are_kept(run, change):
    checkpoints = {"checkpoint_score_attribute": "replay/size", "num_to_keep": 1} | change
    headrace.train(config(1200, checkpoints), output=run, resume=True)
    assert numbers(run) == [1, 2, 3, *([4] if "min" in change.values() else []), 6]


@pytest.mark.slow
def test_checkpoints_that_were_scored_in_another_env_are_kept(run):
    checkpoints = {"checkpoint_score_attribute": "replay/size", "num_to_keep": 1}
    headrace.train(config(1000, checkpoints, env_config={"unused": 1}), output=run, resume=True)
    assert numbers(run) == [1, 2, 3, 5]


@pytest.mark.slow
def test_the_best_policy_is_set_aside_only_when_the_env_changes(capfd):
    def train_until(steps, reward):
        # The object prints with its address, which is no change of env.
        objects.append(object())
        keys = {"env_config": {"reward": reward, "handle": objects[-1]}, "evaluation_interval": 1}
        made = config(steps, {"num_to_keep": 1}, env="ledger:Constant", evaluation_duration=1, **keys)
        headrace.train(made, output="run", resume=True)

    def scores(folder):
        return [open_checkpoint(path).manifest.score for path in checkpoints_in(Path(folder))]

    objects = []
    train_until(200, reward=3)
    train_until(400, reward=1)
    assert (scores("run/best"), scores("run/set_aside/1/best")) == ([5], [15])
    assert "was scored with another env_config" in capfd.readouterr().err
    train_until(600, reward=1)
    assert (scores("run/best"), len(list(Path("run/set_aside").iterdir()))) == ([5], 1)
    assert numbers(Path("run")) == [3]


def test_a_damaged_manifest_spares_only_its_own_checkpoint(run, capfd):
    (run / "checkpoint_000002/manifest.json").write_text("{")
    checkpoints = {"checkpoint_score_attribute": "replay/size", "num_to_keep": 1}
    headrace.train(config(1200, checkpoints), output=run, resume=True)
    assert numbers(run) == [2, 6]
    assert capfd.readouterr().err.count("checkpoint_000002 is kept") == 1


@pytest.mark.parametrize(
    ("change", "old", "new"), [(shutil.move, 3, 99), (shutil.move, 3, 0), (shutil.copytree, 1, 99)]
)
def test_a_renamed_or_copied_checkpoint_is_judged_by_what_it_holds(run, change, old, new):
    before = results(run)
    change(run / f"checkpoint_{old:06d}", run / f"checkpoint_{new:06d}")
    headrace.train(config(800), output=run, resume=True)
    assert results(run)[:3] == before
    assert numbers(run) == [open_checkpoint(path).manifest.iteration for path in checkpoints_in(run)] == [1, 2, 3, 4]


def test_two_checkpoints_whose_names_were_swapped_get_their_own_back(run):
    before = results(run)
    for old, new in ((3, 9), (2, 3), (9, 2)):
        shutil.move(run / f"checkpoint_{old:06d}", run / f"checkpoint_{new:06d}")
    headrace.train(config(800), output=run, resume=True)
    assert results(run)[:3] == before
    assert not (run / "set_aside").exists()


def test_restoring_from_a_live_run_takes_another_checkpoint_if_the_chosen_one_is_pruned(run, monkeypatch):
    def prune_the_newest_once(*_):
        if numbers(run) == [1, 2, 3]:
            remove_checkpoint(run / "checkpoint_000003")
        return Demonstrations()

    monkeypatch.setattr("headrace.run.training.demonstrations_for", prune_the_newest_once)
    headrace.train(config(600) | {"restore": str(run)}, output="other")
    assert [row[STEPS] for row in results("other")] == [400, 600]


def test_blank_and_damaged_lines_cost_no_other_result(run):
    first, _, third = (run / "result.json").read_text().splitlines()
    (run / "result.json").write_text(f'\ufeff{first}\r\n\r\n{{"training_it\r\n  \r\n{third}\r\n\r\n')
    headrace.train(config(800), output=run, resume=True)
    assert [row[STEPS] for row in results(run)] == [200, 600, 800]
    assert (run / "set_aside/1/result.json").read_text() == '{"training_it\n'


@pytest.mark.slow
def test_a_restore_that_fails_leaves_the_directory_as_it_was(run, monkeypatch):
    # The mismatch goes unnoticed, as it would for a key of a user's own algorithm.
    monkeypatch.setattr("headrace.run.saving.resume.check_suits", lambda *_: None)
    with (run / "result.json").open("a") as file:
        file.write(json.dumps(results(run)[-1] | {"training_iteration": 4}) + "\n")
    before = contents(run)
    with pytest.raises(headrace.InputError, match="the saved arrays"):
        headrace.train(config(800, hiddens=[3]), output=run, resume=True)
    assert contents(run) == before


def test_a_checkpoint_that_is_pruned_while_it_is_read_is_still_read_whole(run):
    expected = (run / "checkpoint_000003" / POLICY).read_bytes()

    def prune_and_read(checkpoint):
        remove_checkpoint(checkpoint.path)
        checkpoint.files.verify()
        return checkpoint.files.read(POLICY)

    assert read_from(run, prune_and_read) == expected


def test_a_reader_lists_again_if_the_checkpoints_that_it_found_have_gone(run, monkeypatch):
    def replaced_meanwhile(path):
        if not (run / "checkpoint_000004").exists():
            shutil.copytree(path, run / "checkpoint_000004")
            for each in checkpoints_in(run)[:-1]:
                remove_checkpoint(each)
        return open_checkpoint(path)

    monkeypatch.setattr("headrace.checkpoint.store.open_checkpoint", replaced_meanwhile)
    assert read_from(run, lambda checkpoint: checkpoint.path.name) == "checkpoint_000004"


def test_trained_transitions_are_counted_with_the_batch_size_that_they_had(run):
    learners = headrace.train(config(800, train_batch_size=50), output=run, resume=True).metrics["learners"]
    assert learners["num_env_steps_trained_lifetime"] == 550 // 4 * 8 + 200 * 2


def test_the_total_time_has_no_gap_between_one_result_and_the_next(monkeypatch):
    write = RunDirectory.write
    monkeypatch.setattr(RunDirectory, "write", lambda *arguments: (time.sleep(0.5), write(*arguments)))
    headrace.train(experiment(steps=600), output="run")
    first, _, last = results("run")
    assert last["time_total_s"] - first["time_total_s"] >= 1.0


@pytest.mark.parametrize(
    ("runners", "shares", "said"),
    [
        (0, {}, "goes to results"),
        (0, {"env": 0.2, "inference": 0.3, "update": 0.4}, "The bottleneck is inference"),
        (1, {"transfer": 0.1, "update": 0.42}, "mostly wait"),
        (1, {"transfer": 0.1, "update": 0.9}, "The bottleneck is update"),
    ],
)
def test_a_part_is_called_the_bottleneck_only_if_it_is_busy(runners, shares, said):
    line = verdict(dict.fromkeys(PARTS, 0.0) | shares, DQNSettings(num_env_runners=runners))
    assert said in line
    assert ("bottleneck" in line) == ("bottleneck" in said)
