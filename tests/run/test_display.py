"""Tests what a run says about itself: the progress line, the schedules in its results, and its advice."""

import logging

import numpy as np
import pytest
from making import experiment, plan_for

import headrace
from headrace.actors.exploration import Exploration
from headrace.configs import DQNConfig
from headrace.core.messages import RunStats
from headrace.run.reporting import progress
from headrace.run.reporting.bottleneck import PARTS, TimeAccount, verdict
from headrace.run.reporting.progress_line import Pace, Status, legend, progress_line
from headrace.run.reporting.schedules import scheduled_values

STEPS = "num_env_steps_sampled_lifetime"
RESULT = {
    "training_iteration": 3,
    "time_total_s": 42.0,
    STEPS: 96_000,
    "num_env_steps_per_s": 2000.0,
    "learners/num_updates_lifetime": 48_000,
    "learners/num_updates_per_s": 1000.0,
    "replay/ratio": 64.0,
    "env_runners/episode_return_mean": 143.2,
    "env_runners/epsilon": 0.05,
    "evaluation/env_runners/episode_return_mean": 212.5,
}
SUCCESSES = {
    "env_runners/custom_metrics/is_success_mean": 0.61,
    "evaluation/env_runners/custom_metrics/is_success_mean": 0.9,
}
PACE = Pace(2280, 1140, "<0:46")


def settings_of(run="DQN", **keys):
    return plan_for(run, **keys).settings


def busy(part):
    return dict.fromkeys(PARTS, 0.0) | {part: 0.9}


def test_the_line_tells_exploring_episodes_from_greedy_ones():
    assert progress_line(Status(RESULT | SUCCESSES, None, busy("update")), PACE, settings_of()) == (
        "0:42  96,000 steps  return 143.2 (exploring, 61% success)  greedy 212.5 (90% success)  epsilon 0.05  "
        "2,280 steps/s  1,140 updates/s  ratio 64  bottleneck update  <0:46 left"
    )


@pytest.mark.parametrize(
    ("run", "keys", "changes", "absent"),
    [
        ("SAC", {}, {}, "greedy"),  # its evaluations sample their actions
        ("DQN", {"explore": False}, {}, "exploring"),
        ("DQN", {}, {"evaluation/env_runners/episode_return_mean": None}, "greedy"),
        ("DQN", {}, {f"env_runners/custom_metrics/success_{end}": 3 for end in ("mean", "max")}, "success"),
    ],
)
def test_the_line_claims_nothing_that_does_not_hold(run, keys, changes, absent):
    assert absent not in progress_line(Status(RESULT | changes), PACE, settings_of(run, **keys))


def test_a_narrow_terminal_keeps_the_returns():
    line = progress_line(Status(RESULT, None, busy("env")), PACE, settings_of(), width=79)
    assert line == "0:42  96,000 steps  return 143.2 (exploring)  greedy 212.5  <0:46 left"


@pytest.mark.parametrize(
    ("run", "keys", "ending"),
    [
        ("DQN", {}, "with exploration. For the greedy return, set evaluation_interval."),
        ("SAC", {}, "set evaluation_interval and evaluation_config.explore: false."),
        ("DQN", {"evaluation_interval": 1}, '"greedy" is that of the latest evaluation, without exploration.'),
        (
            "SAC",
            {"evaluation_interval": 1},
            "explores too. For the greedy return, set evaluation_config.explore: false.",
        ),
        ("DQN", {"explore": False}, "the last 100 training episodes."),
    ],
)
def test_the_legend_says_how_to_get_the_greedy_return(run, keys, ending):
    assert legend(settings_of(run, **keys)).endswith(ending)


@pytest.fixture
def shown(monkeypatch, caplog):
    """Gives a function that offers statuses to a display without a terminal, and returns what that prints."""
    monkeypatch.setattr(progress, "PLAIN_EVERY_S", 0)
    monkeypatch.setattr(progress, "LIVE_EVERY_S", 1e-12)
    monkeypatch.setattr(progress, "RATE_WINDOW_S", 1e-10)
    caplog.set_level(logging.INFO, "headrace")

    def show(statuses, stop):
        display = progress.Progress(settings_of(), stop)
        for status in statuses:
            display.offer(lambda status=status: status)
        return caplog.messages

    return show


def test_the_speed_of_warm_up_is_not_taken_for_that_of_learning(shown):
    def at(seconds, steps, warm_up_end):
        return Status(RESULT | {"time_total_s": seconds, STEPS: steps, "num_env_steps_per_s": 5000}, warm_up_end)

    _, _, warming_up, learning = shown(
        [at(1, 5000, 10_000), at(2, 10_000, 10_000), at(3, 10_100, None)], {STEPS: 20_000}
    )
    assert "10,000 steps (warm-up until 10,000)" in warming_up
    assert warming_up.endswith("5,000 steps/s  >0:02 left")
    assert "  100 steps/s" in learning
    assert learning.endswith("  1:39 left")


@pytest.mark.parametrize(
    ("stop", "ending"),
    [
        ({STEPS: 10**6, "time_total_s": 50}, "steps/s  0:08 left"),
        ({"time_total_s": 50, "env_runners/episode_return_mean": 500}, "steps/s  <0:08 left"),
        ({STEPS: 10**6, "env_runners/episode_return_mean": 500}, "steps/s"),
    ],
)
def test_in_warm_up_only_a_time_limit_gives_an_upper_bound_on_the_time_left(stop, ending, shown):
    assert shown([Status(RESULT, warm_up_end=100_000)], stop)[-1].endswith(ending)


def test_the_advice_comes_once_during_the_run(shown):
    messages = shown([Status(RESULT | {"time_total_s": seconds}, None, busy("env")) for seconds in (3, 12, 13, 99)], {})
    assert ["The bottleneck is env" in message for message in messages] == [False] * 3 + [True] + [False] * 2


def test_the_fractions_of_time_leave_out_warm_up():
    def totals(updates, **seconds):
        stats = RunStats(updates=updates)
        stats.seconds.update(seconds)
        return stats

    account = TimeAccount(totals(7), 100, runners=1)
    account.note(totals(7, env=30), 130)
    account.note(totals(8, env=50), 150)
    assert account.while_learning(totals(9, env=50, update=1), 151) is None
    assert account.at_end(totals(9, env=50, update=1), 151)["env"] == 50 / 51
    fractions = account.at_end(totals(99, env=51, update=9), 160)
    assert (fractions["env"], fractions["update"]) == (0.1, 0.9)


@pytest.mark.parametrize("part", ["env", "inference", "replay"])
@pytest.mark.parametrize(("run", "intensity"), [("DQN", None), ("DQN", 2), ("APEX", None)])
def test_advice_to_add_envs_warns_exactly_if_that_changes_the_replay_ratio(part, run, intensity):
    before, after = (settings_of(run, num_env_runners=count, training_intensity=intensity) for count in (1, 2))
    advice = verdict(busy(part), before)
    assert "num_env_runners" in advice
    assert ("Set training_intensity: 8 too" in advice) == (before.replay_ratio != after.replay_ratio)


def test_advice_to_train_less_says_that_it_lowers_the_replay_ratio():
    assert "lowers the replay ratio from 2," in verdict(busy("update"), settings_of())


@pytest.mark.parametrize(
    ("run", "keys"),
    [
        ("APEX", {"num_env_runners": 3}),
        ("APEX", {"num_env_runners": 1}),
        ("APEX", {}),
        ("DQN", {"num_env_runners": 2, "epsilon": 0.3}),
        ("DQN", {"explore": False}),
        ("DQN", {"exploration_config": {"type": "SoftQ"}}),
    ],
)
def test_epsilon_is_how_often_the_runners_act_randomly(run, keys):
    plan = plan_for(run, **keys)
    rng = np.random.default_rng(0)
    explorations = [
        Exploration(plan.settings, plan.specs, index, 50_000, rng) for index in range(plan.settings.runners)
    ]
    frequencies = [exploration.plan(4000, 1).acts_randomly.mean() for exploration in explorations]
    logged = scheduled_values(plan.settings, 4000)
    mean = logged["env_runners/epsilon"]
    assert [mean, logged.get("env_runners/epsilon_min", mean), logged.get("env_runners/epsilon_max", mean)] == (
        pytest.approx([np.mean(frequencies), min(frequencies), max(frequencies)], abs=0.01)
    )


def test_an_actor_critic_logs_each_of_its_rates_and_no_epsilon():
    settings = settings_of("SAC", actor_lr=[[0, 0.004], [100, 0]], critic_lr=0.002, alpha_lr=0)
    assert scheduled_values(settings, 25) == {
        "learners/policy_learning_rate": pytest.approx(0.003),
        "learners/qf_learning_rate": 0.002,
        "learners/alpha_learning_rate": 0,
    }


@pytest.mark.slow
def test_schedules_go_on_across_a_resume_and_a_script_gets_rllibs_names(capsys):
    keys = {"epsilon": [[0, 1], [1000, 0]], "lr": [[0, 0.01], [500, 0]]}
    run = headrace.train(experiment(**keys), output="run").path
    told = capsys.readouterr().err
    assert "Warm-up: until env step 50," in told
    assert '"return" is the mean of the last 100 training episodes, with exploration.' in told
    results = headrace.load_results(run)
    assert results["env_runners/epsilon"] == pytest.approx([0.8, 0.6])
    assert results["learners/default_optimizer_learning_rate"] == pytest.approx([0.006, 0.002])

    algo = DQNConfig().update_from_dict(experiment(**keys)["config"]).environment("ledger:Ledger").build()
    algo.restore(run)
    result = algo.train()
    algo.stop()
    assert result["env_runners"]["epsilon"] == pytest.approx(0.4)
    assert result["learners"]["default_policy"]["default_optimizer_learning_rate"] == 0
    assert result["info"]["learner"]["default_policy"]["learner_stats"]["cur_lr"] == 0
    assert "Warm-up" not in capsys.readouterr().err
