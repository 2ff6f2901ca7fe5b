"""Whole runs with hindsight: their pace, their checkpoints, and what other features make of them."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from goal_ledger import check_batch
from making import experiment, newest, on_ray

import headrace
from headrace.cli import app
from headrace.errors import InputError
from headrace.learner.learner import Learner

pytestmark = pytest.mark.slow

LEDGER = "goal_ledger:GoalLedger"


def goals_in_replay(run, **expected):
    return check_batch(headrace.load_replay(run, seed=0).sample(500), **expected)[1]


def rows_and_dropped(run):
    shards = newest(run).replay()
    return sum(len(each.row_index.rows) + each.row_index.incomplete_rows_dropped for each in shards)


@pytest.fixture
def blocks(monkeypatch):
    """Gets each block that a learner in this process trains on."""
    seen = []
    train = Learner.train

    def noting(self, request):
        seen.append(request.block)
        return train(self, request)

    monkeypatch.setattr(Learner, "train", noting)
    return seen


def test_a_run_keeps_its_replay_ratio_reports_success_and_serves_later_runs(blocks, capsys, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", os.environ.get("JAX_PLATFORMS", "cpu"))  # The command would leave it set.
    keys = {"hindsight": True, "n_step": 2, "num_envs_per_env_runner": 2, "evaluation_interval": 1}
    metrics = headrace.train(experiment(env=LEDGER, **keys), output="run").metrics
    assert metrics["num_env_steps_sampled_lifetime"] == rows_and_dropped("run") == 400
    assert metrics["learners"]["num_updates_lifetime"] == (400 - 50) * 2 // 8
    assert max(len(block.reward) for block in blocks) <= 8 * 8  # A block has half of the 16 updates of lag.
    for section in (metrics, metrics["evaluation"]):
        assert 0 < section["env_runners"]["custom_metrics"]["is_success_mean"] < 1
    assert (np.concatenate([block.frames[1][:, 0, 1] for block in blocks]) > 0).mean() == pytest.approx(0.8, abs=0.06)
    assert json.loads(Path("run/params.json").read_text())["hindsight"] == {"strategy": "future", "n_sampled_goal": 4}

    rate = headrace.evaluate("run")["custom_metrics"]["is_success_mean"]
    app(["evaluate", "run"], standalone_mode=False)
    assert capsys.readouterr().out.endswith(f"; {rate:.0%} success.\n")

    for other in ({"hindsight": False, "n_step": 10}, {"hindsight": {"n_sampled_goal": 2}}):
        with pytest.raises(InputError, match=r"hindsight: does not suit .* stored with n_sampled_goal: 4"):
            headrace.train(experiment(env=LEDGER, steps=600, **keys | other), output="run", resume=True)

    # As demonstrations, the run's steps have their real goals, and they stay so in a run that relabels its own.
    blocks.clear()
    keys |= {"hindsight": {"n_sampled_goal": 9}, "demonstrations": {"source": "run", "share": 0.5}}
    headrace.train(experiment(env=LEDGER, steps=200, **keys) | {"init_from": "run"}, output="later")
    is_relabelled = np.concatenate([block.frames[1][:, 0, 1].reshape(-1, 8) for block in blocks]) > 0
    assert not is_relabelled[:, :4].any()
    assert is_relabelled[:, 4:].mean() == pytest.approx(0.9, abs=0.08)


def test_warm_up_lasts_until_the_first_episode_has_ended():
    keys = {"hindsight": True, "num_steps_sampled_before_learning_starts": 0, "training_intensity": 8}
    metrics = headrace.train(experiment("TD3", "goal_ledger:SteeredWalk", steps=30, **keys)).metrics
    assert metrics["learners"]["num_updates_lifetime"] == 30 - 5


def test_shards_on_ray_hold_exact_rows_and_resume_in_one_process(shared_ray):
    keys = {"hindsight": {"strategy": "episode"}, "n_step": 3, "frame_stack": 2}
    sharded = {"optimizer": {"num_replay_buffer_shards": 2}, "num_steps_sampled_before_learning_starts": 0}
    metrics = headrace.train(on_ray(env=LEDGER, steps=800, **keys, **sharded), output="run").metrics
    assert len(newest("run").replay()) == 2
    assert rows_and_dropped("run") == metrics["num_env_steps_sampled_lifetime"]
    assert (goals_in_replay("run", n_step=3) > 0).mean() == pytest.approx(0.8, abs=0.06)

    smaller = {"gamma": 0.5, "replay_buffer_config": {"capacity": 500}}
    headrace.train(experiment(env=LEDGER, steps=1000, **keys, **smaller), output="run", resume=True)
    assert (goals_in_replay("run", n_step=3, gamma=0.5) > 0).mean() == pytest.approx(0.8, abs=0.06)
