"""Tests runs that learn from logged data: their results, their checkpoints, and going on in an env."""

import json
from pathlib import Path

import numpy as np
import pytest
from making import newest, results, saved_rows
from tank import LENGTH, UPDATES, Tank, offline, write_log

import headrace
from headrace.buffer.table import Table
from headrace.checkpoint.store import LEARNER, checkpoints_in, is_rolling, remove_checkpoint
from headrace.configs import Algorithm
from headrace.configs.loading.trials import load_experiments
from headrace.errors import InputError
from headrace.run.offline.loading import load
from headrace.run.preparation.check import as_text, describe
from headrace.run.preparation.preflight import prepare
from headrace.tools.evaluate import evaluate

pytestmark = pytest.mark.slow


def prepared(config):
    return prepare(load_experiments(config)[0])


def steps_of(arrays):
    """Returns each episode's observations, actions, rewards and next observations."""
    observations = arrays["observations"].reshape(-1, LENGTH + 1, 1)
    actions = arrays["actions"].reshape(-1, LENGTH, *arrays["actions"].shape[1:])
    return observations[:, :-1], actions, arrays["rewards"].reshape(-1, LENGTH), observations[:, 1:]


@pytest.mark.parametrize(("run", "discrete"), [("IQL", False), ("CQL", True)])
def test_without_an_env_a_run_counts_updates_and_measures_held_out_episodes(run, discrete, capsys):
    obs, actions, rewards, next_obs = steps_of(write_log(discrete=discrete))
    config = offline(
        run,
        updates=70,
        gamma=0.9,
        n_step=2,
        input="dataset",
        input_config={"paths": "tank.npz"},
        action_space={"n": 3} if discrete else {"low": -4, "high": 4},
        observation_space={"low": -9, "high": 9},
        updates_per_iteration=30,
        data_evaluation={"held_out": 0.25, "fqe_updates": 0},
    )
    metrics = headrace.train(config, output="run").metrics
    assert [row["learners"]["num_updates_lifetime"] for row in results("run")] == [30, 60, 70]
    assert (metrics["num_env_steps_sampled_lifetime"], metrics["env_runners"]["episode_return_mean"]) == (0, None)
    assert "evaluation" not in metrics

    trained_on = np.ravel(saved_rows("run").obs)
    is_held_out = ~np.isin(obs[:, 0, 0], trained_on)
    assert (is_held_out.sum(), len(trained_on)) == (5, 15 * LENGTH)
    assert not np.isin(obs[is_held_out], trained_on).any()
    assert newest("run").obs_stats().observations == 15 * (LENGTH + 1)

    policy = headrace.load_policy("run")
    held_out = zip(*(np.concatenate(each[is_held_out]) for each in (obs, actions, rewards, next_obs)), strict=True)
    errors, distances = [], []
    for obs_t, action, reward, obs_tp1 in held_out:
        errors.append(reward + 0.9 * policy.q_values(obs_tp1, policy.act(obs_tp1)) - policy.q_values(obs_t, action))
        distances.append(policy.act(obs_t) != action if discrete else (policy.act(obs_t) - action) / 4)
    distance = np.mean(distances) if discrete else np.sqrt(np.mean(np.square(distances)))
    assert metrics["offline"] == {
        "data_return_mean": pytest.approx(rewards.sum(axis=1).mean()),
        "data_discounted_return_mean": pytest.approx((rewards @ 0.9 ** np.arange(LENGTH)).mean()),
        "held_out_td_error": pytest.approx(np.sqrt(np.mean(np.square(errors))), rel=1e-4),
        "held_out_action_distance": pytest.approx(distance, rel=1e-4),
        "fqe_discounted_return": None,
    }
    last_line = next(line for line in reversed(capsys.readouterr().err.splitlines()) if "updates/s" in line)
    assert "70 updates  held out: TD error" in last_line
    assert "return" not in last_line


@pytest.mark.long
def test_the_estimate_is_of_the_policy_and_only_beside_the_weights_that_it_is_of(capsys):
    write_log(episodes=100)
    config = offline(
        "BC", updates=3, gamma=0.9, updates_per_iteration=1, data_evaluation={"fqe_updates": 1000, "fqe_interval": 2}
    )
    headrace.train(config, output="run")
    estimates = [row["offline"]["fqe_discounted_return"] for row in results("run")]
    assert [estimate is not None for estimate in estimates] == [False, True, True]
    assert "The estimate is not a measurement" in capsys.readouterr().err

    policy, env, returns = headrace.load_policy("run"), Tank(), []
    for episode in range(100):
        obs = env.reset(seed=episode)[0]
        returns.append(0)
        for step in range(LENGTH):
            obs, reward, *_ = env.step(policy.act(obs))
            returns[-1] += 0.9**step * reward
    assert estimates[-1] == pytest.approx(np.mean(returns), rel=0.1)


@pytest.mark.parametrize(
    "buffer", ["EpisodeReplayBuffer", pytest.param("PrioritizedEpisodeReplayBuffer", marks=pytest.mark.long)]
)
def test_a_run_resumes_exactly_from_a_rolling_checkpoint(buffer):
    write_log()
    keys = {"replay_buffer_config": {"type": buffer}, "lr": [[0, 0.01], [128, 0.001]], "updates_per_iteration": 500}
    whole = headrace.train(offline(updates=128, **keys), output="whole")
    assert whole.metrics["learners"]["default_optimizer_learning_rate"] == pytest.approx(0.001)

    config = offline(updates=128, **keys) | {"checkpoint_config": {"rolling_interval_s": 1e-9}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("headrace.run.saving.saver.Saver._prune", lambda *_: None)
        headrace.train(config, output="run")
    first, *later = checkpoints_in(Path("run"))
    assert (first.name, is_rolling(first)) == ("checkpoint_000000_step_32", True)
    for path in later:
        remove_checkpoint(path)
    headrace.train(offline(updates=128, **keys), output="run", resume=True)
    np.testing.assert_equal(*(newest(run).files.read_arrays(LEARNER) for run in ("run", "whole")))


def test_a_resume_needs_the_same_data_and_init_from_does_not():
    write_log()
    keys = {"store_buffer_in_checkpoints": False, "action_space": {"low": -2, "high": 2}}
    headrace.train(offline(**keys), output="run")
    resumed = headrace.train(offline(updates=30, **keys), output="run", resume=True)
    assert (resumed.metrics["replay"]["size"], newest("run").obs_stats().observations) == (180, 198)

    write_log(seed=1)
    with pytest.raises(InputError, match=r"input: gives other training episodes .* init_from"):
        headrace.train(offline(updates=40, **keys), output="run", resume=True)
    assert len(results("run")) == 2
    assert headrace.train(offline(**keys) | {"init_from": "run"}).metrics["learners"]["num_updates_lifetime"] == 20


def test_each_step_holds_the_logged_next_action_and_a_users_own_fields():
    arrays = write_log(episodes=3)
    np.savez("tank.npz", **arrays, **{"extras/cost": np.arange(30.0)})
    Path("mine.py").write_text(
        "from headrace.algorithms import TD3BC\nclass Mine(TD3BC):\n    extra_fields = {'cost': ()}\n"
    )
    run = prepared(offline("TD3BC", env=Tank, critic_bc_coef=0.1) | {"run": "mine:Mine"})
    table = Table(run.plan.replay.layout, streams=1)
    load(run.data, run.plan, table, for_fqe=False)
    cost, has_next, next_action = table.read(np.arange(30)).extras
    np.testing.assert_equal(cost, np.arange(30))
    np.testing.assert_equal(has_next, np.arange(30) % LENGTH != LENGTH - 1)
    np.testing.assert_equal(next_action, has_next[:, None] * np.roll(arrays["actions"], -1, axis=0) / 2)


def test_samples_are_bounded_and_an_episode_that_ended_by_itself_gets_the_longest_horizon(monkeypatch):
    monkeypatch.setattr("headrace.run.offline.loading.MAX_FQE_TRANSITIONS", 4)
    np.savez(
        "tank.npz",
        observations=np.arange(12.0),
        actions=np.linspace(-1, 1, 9),
        rewards=np.full(9, 5.0),
        episode_lengths=[2, 4, 3],
        terminated=[True, False, False],
    )
    run = prepared(offline("IQL", n_step=3, gamma=0.5, clip_rewards=2, data_evaluation={"held_out": 0}))
    data = load(run.data, run.plan, None, for_fqe=True)
    assert (data.first_steps.frames[0][:, 0, 0].tolist(), data.horizons.tolist()) == ([0, 3, 8], [4, 4, 3])
    assert data.discounted_return_mean == pytest.approx((3 + 3.75 + 3.5) / 3)
    assert np.diff(data.transitions.frames[0][..., 0]).ravel().tolist() == [1] * 4


@pytest.mark.long
def test_it_learns_from_random_actions_is_evaluated_in_its_env_and_goes_on_there_without_collapsing():
    write_log(episodes=100)
    keys = {"gamma": 0.9, "actor_lr": 0.01, "critic_lr": 0.01, "tau": 0.05, "train_batch_size": 64, "alpha": 10}
    keys |= {"critic_hiddens": [32], "evaluation_duration": 50}
    first = headrace.train(offline("TD3BC", 1000, Tank, critic_bc_coef=0.01, **keys), output="run").metrics
    learned = first["evaluation"]["env_runners"]["episode_return_mean"]
    assert first["offline"]["data_return_mean"] < -10 < -3 < learned
    assert (first["replay"]["size"], first["offline"]["held_out_td_error"]) == (1000, None)
    assert headrace.load_policy("run/best").act(np.float32([1.5])) < -1

    keys |= {"demonstrations": {"source": "run", "share": 0.5}, "num_steps_sampled_before_learning_starts": 100}
    keys |= {"input": "sampler", "min_sample_timesteps_per_iteration": 110, "evaluation_interval": 1}
    headrace.train(offline("TD3BC", 300, Tank, **keys) | {"init_from": "run"}, output="online")
    rows = results("online")
    assert rows[-1]["num_env_steps_sampled_lifetime"] == rows[-1]["replay"]["size"] == 440
    assert min(row["evaluation"]["env_runners"]["episode_return_mean"] for row in rows) > -3


@pytest.mark.long
def test_a_policy_with_the_datas_bounds_can_be_evaluated_in_an_env_and_go_on_there(capsys):
    write_log(limit=1.95)
    headrace.train(offline("IQL"), output="run")
    with pytest.raises(InputError, match=r"without an env\. Name one with --env"):
        evaluate("run", episodes=1, seed=0)
    assert evaluate("run", episodes=2, seed=0, env="tank:Tank")["episode_lengths"] == [LENGTH, LENGTH]

    online = offline("IQL", env=Tank, input=None) | {"init_from": "run", "stop": {"timesteps_total": 10}}
    headrace.train(online)
    assert "Its actions are now scaled to [-2, 2]" in capsys.readouterr().err
    online["config"]["action_bound"] = 1
    with pytest.raises(InputError, match=r"has other spaces .* give it that env, or action_space"):
        headrace.train(online)


def test_a_program_can_step_a_run_evaluate_it_and_load_it_again():
    write_log()
    config = offline(updates_per_iteration=5, data_evaluation={"fqe_updates": 10})
    algorithm = Algorithm({"run": "BC", **config["config"]})
    result = algorithm.train()
    assert (result["learners"]["num_updates_lifetime"], result["offline"]["fqe_discounted_return"]) == (5, None)
    assert algorithm.evaluate()["offline"]["fqe_discounted_return"] < 0
    again = Algorithm.from_checkpoint(algorithm.save())
    algorithm.stop()
    assert again.train()["learners"]["num_updates_lifetime"] == 10
    again.stop()


def test_check_describes_the_data_and_names_an_algorithm_that_cannot_take_it():
    write_log(discrete=True)
    trial = describe(load_experiments(offline("CQL"))[0], with_env=True)
    assert (trial["env"], trial["derived"]["replay_ratio"], trial["derived"]["data"]["episodes"]) == (None, None, 20)
    assert "200 transitions in 20 episodes" in as_text(trial)
    assert "target sync" in as_text(trial)
    assert "target sync" not in as_text(trial | {"run": "BC"})
    with pytest.raises(InputError, match=r"TD3BC cannot take the data's discrete actions\. Use BC, IQL, CQL"):
        prepared(offline("TD3BC"))


def test_a_plot_is_against_updates():
    pytest.importorskip("matplotlib")
    from headrace.tools import plot

    write_log()
    headrace.train(offline(updates_per_iteration=10), output="run")
    panel = plot.draw([plot._read(Path("run"))], "env_runners/episode_return_mean").axes[0]
    assert (panel.get_xlabel(), panel.get_ylabel()) == ("updates", "offline/held_out_action_distance")
    assert panel.lines[0].get_xdata().tolist() == [10, 20]


@pytest.mark.long
@pytest.mark.usefixtures("shared_ray")
def test_a_sweep_without_an_env_is_ranked_by_the_estimate():
    pytest.importorskip("ray.tune")
    write_log(episodes=100)
    keys = {"gamma": 0.9, "critic_lr": 0.01, "tau": 0.05, "alpha": 10, "data_evaluation": {"fqe_updates": 500}}
    config = offline("TD3BC", 500, actor_lr={"grid_search": [0, 0.01]}, **keys)
    result = headrace.train(config, output="sweep")
    untrained, trained = json.loads(Path("sweep/summary.json").read_text())
    assert (untrained["return_mean"], trained["return_mean"]) == (None, None)
    assert untrained["fqe_discounted_return_mean"] < trained["fqe_discounted_return_mean"]
    assert result.checkpoint == result.trials[1].checkpoint
    assert result.metrics["learners"][UPDATES.removeprefix("learners/")] == 500
