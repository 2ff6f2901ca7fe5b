"""Tests whole runs with no env runner actors: their logs, their checkpoints and what they learn."""

import csv
import json
import shutil
import struct
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from ledger import assert_exact
from making import DETERMINISTIC, ONLINE, SOFT, cli, experiment, newest, plan_for, results, saved_rows, write_config
from tensorboardX.proto.event_pb2 import Event

import headrace
from headrace.configs.result_keys import EPSILON, LEARNING_RATES, METRICS
from headrace.core.messages import RunStats
from headrace.run.reporting.bottleneck import time_shares, verdict

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    config = experiment(steps=1000, n_step=3, num_envs_per_env_runner=2, replay_buffer_config={"capacity": 300})
    config["checkpoint_config"] = {"checkpoint_frequency": 2, "num_to_keep": 2}
    return headrace.train(config, output=tmp_path_factory.mktemp("runs") / "it's a run")


def test_the_run_directory_holds_the_same_results_three_ways(finished):
    rows = results(finished.path)
    assert [row["num_env_steps_sampled_lifetime"] for row in rows] == [200, 400, 600, 800, 1000]
    assert rows[-1] == finished.metrics
    assert rows[-1]["learners"]["num_updates_lifetime"] == 950 // 4
    assert (rows[-1]["replay"]["size"], rows[-1]["learners"]["num_compilations"]) == (300, 1)
    assert json.loads((finished.path / "params.json").read_text())["n_step"] == 3

    table = list(csv.DictReader((finished.path / "progress.csv").read_text().splitlines()))
    assert set(table[0]) == {*METRICS, "learners/loss", "learners/q_mean", EPSILON, LEARNING_RATES["lr"]}
    assert [float(line["replay/ratio"]) for line in table] == [row["replay"]["ratio"] for row in rows]

    data, events = next(finished.path.glob("events.out.tfevents.*")).read_bytes(), []
    while data:
        (length,) = struct.unpack_from("<Q", data)
        events.append(Event.FromString(data[12 : 12 + length]))
        data = data[16 + length :]
    assert [event.step for event in events[1:]] == [200, 400, 600, 800, 1000]
    last = {value.tag: value.simple_value for value in events[-1].summary.value}
    assert last["env_runners/episode_return_mean"] == pytest.approx(rows[-1]["env_runners"]["episode_return_mean"])


def test_the_last_row_describes_the_final_checkpoint(finished):
    assert sorted(path.name for path in finished.path.glob("*checkpoint*")) == [
        "checkpoint_000004",
        "checkpoint_000005",
    ]
    assert newest(finished.path).files.read_arrays("learner.safetensors")["updates"] == 950 // 4
    assert len(headrace.load_replay(finished.path)) == 300
    assert_exact(saved_rows(finished.checkpoint), n_step=3)
    assert {path.suffix for path in finished.checkpoint.rglob("*.*")} == {".json", ".safetensors", ".bin"}


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("policy.safetensors", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "policy.safetensors: is damaged"),
        ("manifest.json", lambda data: data[:100], "manifest.json: is damaged"),
        ("manifest.json", lambda data: data.replace(b'"tanh"', b'"relu"'), "manifest.json: is damaged"),
        ("manifest.json", lambda data: data.replace(b'"format_version": ', b'"format_version": 99'), "version 99"),
    ],
)
def test_a_damaged_or_newer_checkpoint_is_named(finished, name, damage, message):
    copy = shutil.copytree(finished.checkpoint, Path("copy"))
    (copy / name).write_bytes(damage((copy / name).read_bytes()))
    with pytest.raises(headrace.InputError, match=message):
        headrace.load_policy(copy)


def test_a_failed_save_leaves_no_checkpoint_and_says_why(monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("headrace.run.saving.saver.save_shard", full)
    with pytest.raises(headrace.RunError, match="No space left"):
        headrace.train(experiment(steps=10), output="run")
    assert not list(Path("run").glob("*checkpoint*"))


@pytest.mark.parametrize(("run", "env"), [("DQN", "CartPole-v1"), ("SAC", "Pendulum-v1")])
def test_a_seed_repeats_bit_for_bit_in_another_process_and_another_seed_does_not(run, env):
    def files(output):
        return newest(output).manifest.files

    config = experiment(run, env, steps=600, num_envs_per_env_runner=2)
    headrace.train(config, output="first")
    assert cli("train", write_config(config), "--output", "second").returncode == 0
    config["config"]["seed"] = 1
    headrace.train(config, output="other")
    assert files("first") == files("second") != files("other")


@pytest.mark.parametrize(
    ("run", "ending", "length", "value"),
    [
        *((run, "truncated", 5, 10) for run in ONLINE),
        *((run, "terminated", 1, 1) for run in ("SimpleQ", "DQN", "SAC", "TD3")),
        ("APEX", "both", 1, 1),
        ("DDPG", "both", 1, 1),
    ],
)
def test_time_limits_bootstrap_and_terminations_do_not(run, ending, length, value):
    continuous = run in (*SOFT, *DETERMINISTIC)
    rates = {"critic_lr": 0.01, "tau": 0.1} if continuous else {"lr": 0.01}
    rates |= {"initial_alpha": 0} if run in SOFT else {}
    if run in ("XQC", "FlashSAC"):  # Episodes this short have running returns far below their values.
        rates |= {"v_min": 0, "v_max": 20, "critic_lr": 0.03}
    env = {"ending": ending, "length": length, "continuous": continuous}
    config = experiment(run, "ledger:Constant", 600, env_config=env, gamma=0.9, training_intensity=32, **rates)
    config["config"]["target_network_update_freq"] = 0 if continuous else 128 if run == "APEX" else 4
    assert headrace.train(config, output="run").metrics["learners"]["q_mean"] == pytest.approx(value, rel=0.03)


@pytest.mark.parametrize(
    "config",
    [
        {"train_batch_size": 1, "num_steps_sampled_before_learning_starts": 0, "n_step": 5, "max_policy_lag": 1},
        {"replay_buffer_config": {"capacity": 1}, "training_intensity": 0.3, "num_envs_per_env_runner": 7},
        {"num_steps_sampled_before_learning_starts": 10_000, "min_sample_timesteps_per_iteration": 0},
    ],
)
def test_tiny_settings_finish(config):
    metrics = headrace.train(experiment(steps=140, **config), output="run").metrics
    assert metrics["num_env_steps_sampled_lifetime"] == 140
    assert bool(metrics["learners"]["num_updates_lifetime"]) != ("min_sample_timesteps_per_iteration" in config)


def test_nothing_compiles_after_the_start_through_warm_up_schedules_and_wraps(compilations, monkeypatch):
    from headrace.run.pipeline.in_process import InProcessPipeline

    advance, counts = InProcessPipeline.advance, []
    monkeypatch.setattr(InProcessPipeline, "advance", lambda *args: counts.append(len(compilations)) or advance(*args))
    config = experiment("APEX", steps=1500, lr=[[0, 1e-3], [900, 0]], replay_buffer_config={"capacity": 100})
    headrace.train(config, output="run")
    assert len(counts) > 20
    assert counts[0] == counts[-1] > 0


class Guess(gym.Env):
    """Pays for naming the number that it shows, which lies near 1,000."""

    observation_space = gym.spaces.Discrete(3, start=1000)

    def __init__(self, config):
        self.action_space = gym.spaces.Box(300, 500, (1,)) if config["continuous"] else gym.spaces.Discrete(3, start=-1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.shown = int(self.np_random.integers(3))
        return 1000 + self.shown, {}

    def step(self, action):
        guess = (action[0] - 340) / 60 if np.ndim(action) else action + 1
        return 1000, -abs(guess - self.shown), True, False, {}


FAST_ACTOR_CRITIC = {"actor_lr": 0.003, "critic_lr": 0.01}
FAST_SAC = FAST_ACTOR_CRITIC | {"alpha_lr": 0.01, "q_model_config": {"fcnet_hiddens": [32, 32]}}
FAST_DDPG = FAST_ACTOR_CRITIC | {"critic_hiddens": [32, 32], "exploration_config": {"random_timesteps": 1000}}


@pytest.mark.parametrize(
    ("run", "continuous", "settings"),
    [
        ("SimpleQ", False, {"lr": 0.01}),
        ("DQN", False, {"lr": 0.01, "num_atoms": 11, "v_min": -2, "v_max": 0, "noisy": True, "hiddens": [8]}),
        ("APEX", False, {"lr": 0.01}),
        ("APEX", False, {"lr": 0.01, "num_quantiles": 4, "implicit_quantiles": True, "munchausen": True, "n_step": 1}),
        ("SAC", False, FAST_SAC),
        ("SAC", True, FAST_SAC),
        *((run, True, FAST_DDPG) for run in DETERMINISTIC),
    ],
)
def test_each_algorithm_learns_and_its_moved_checkpoint_acts_greedily_in_the_envs_units(run, continuous, settings):
    config = experiment(run, Guess, 1500, env_config={"continuous": continuous}, train_batch_size=32, **settings)
    config["config"]["training_intensity"] = 32
    policy = headrace.load_policy(shutil.move(headrace.train(config, output="run").checkpoint, "moved"))
    actions = [[float(np.ravel(policy.act(1000 + shown))[0]) for shown in range(3)] for _ in range(20)]
    assert all(each == actions[0] for each in actions)
    assert actions[0] == (pytest.approx([340, 400, 460], abs=15) if continuous else [-1, 0, 1])
    with pytest.raises(ValueError, match="has shape"):
        policy.act([1, 2])


def test_a_run_stops_at_its_return_threshold():
    config = experiment(env=Guess, steps=50_000, env_config={"continuous": False}, lr=0.01, epsilon=[[0, 1], [1000, 0]])
    config["stop"]["env_runners/episode_return_mean"] = -0.05
    returns = [row["env_runners"]["episode_return_mean"] for row in results(headrace.train(config, output="run").path)]
    assert returns[-1] >= -0.05 > max(returns[:-1])


def test_ape_x_reports_the_least_exploring_third_of_its_runners():
    firsts = [plan_for("APEX", num_env_runners=count).replay.first_reporting_runner for count in (0, 1, 3, 4, 32)]
    assert firsts == [0, 0, 2, 2, 21]
    assert plan_for("DQN", num_env_runners=4).replay.first_reporting_runner == 0


def test_a_run_names_its_bottleneck(capfd):
    headrace.train(experiment(steps=600, env_config={"sleep": 0.003}, training_intensity=0.5), output="run")
    assert "The bottleneck is env: raise num_env_runners" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ({"env": 5, "inference": 12, "update": 7}, "bottleneck is inference:"),  # two runners, so 85% of their time
        ({"env": 9, "update": 9.5, "replay": 3}, "bottleneck is update:"),
        ({"env": 6, "update": 4, "replay": 3}, "The roles mostly wait"),
    ],
)
def test_the_bottleneck_is_the_busiest_role_unless_all_of_them_wait(seconds, expected):
    after = RunStats()
    after.seconds.update(seconds)
    settings = plan_for(num_env_runners=2).settings
    assert expected in verdict(time_shares(RunStats(), after, 10, runners=2), settings)
