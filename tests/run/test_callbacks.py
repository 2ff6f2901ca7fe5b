"""Tests the user's callbacks, and the metrics that they and the env's infos add to the results."""

import itertools
import sys

import gymnasium as gym
import numpy as np
import own
import pytest
from ledger import Constant
from making import collect, experiment, newest, prepared, results

import headrace
from headrace.actors.envs.infos import own_part
from headrace.configs import DQNConfig
from headrace.run.reporting.metric_names import MetricNames

LENGTH_4 = {"env": "own:Costly", "env_config": {"lengths": [4]}}


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (None, {"cost": 3.5, "a_b": 1.0}),
        (["cost"], {"cost": 3.5}),
        ({"cost": "sum", "text": "sum", "absent": "max"}, {"cost": 0.5 + 1.5 + 2.5 + 3.5}),
        *(({"cost": fold}, {"cost": value}) for fold, value in (("mean", 2.0), ("min", 0.5), ("max", 3.5))),
        ([], None),
    ],
)
def test_numbers_from_info_are_folded_over_each_episode_across_fragments(wanted, expected):
    fragments, _ = collect(prepared(**LENGTH_4, info_metrics=wanted, num_envs_per_env_runner=2), [3, 6])
    assert [each for fragment in fragments for each in fragment.episode_metrics] == ([expected] * 4 if expected else [])


@pytest.mark.parametrize("mode", ["SAME_STEP", "NEXT_STEP"])
def test_each_env_of_a_vector_gets_the_info_of_its_own_last_step(mode):
    makers = [lambda length=length: own.Costly({"lengths": [length]}) for length in (1, 5)]
    envs = gym.vector.SyncVectorEnv(makers, autoreset_mode=gym.vector.AutoresetMode[mode])
    envs.reset()
    infos = envs.step(np.zeros(2, int))[4]
    assert [own_part(infos | {"events": []}, 2, index)["cost"] for index in range(2)] == [0.5, 0.5]


def test_callbacks_report_numbers_that_a_run_can_stop_on_and_cannot_change_ours():
    config = experiment(**LENGTH_4, callbacks="own:Callbacks", evaluation_interval=1)
    rows = results(headrace.train(config | {"stop": {"custom_metrics/hundreds": 4}}, output="run").path)
    assert [(row["training_iteration"], row["custom_metrics"]["hundreds"]) for row in rows] == [(1, 2), (2, 4)]
    trained, evaluated = (part["env_runners"]["custom_metrics"] for part in (rows[-1], rows[-1]["evaluation"]))
    assert (trained["twice_mean"], trained["last_cost_max"], trained["cost_min"], evaluated["twice_mean"]) == (
        8,
        3.5,
        3.5,
        9,
    )
    assert "env_runners/custom_metrics/twice_mean" in next(open("run/progress.csv"))  # noqa: SIM115


def test_a_stop_on_a_metric_that_never_comes_is_told_of(capsys):
    config = experiment(**LENGTH_4)
    config["stop"]["env_runners/custom_metrics/cots_mean"] = 1
    headrace.train(config)
    assert "has had no value so far. Did you mean env_runners/custom_metrics/cost_mean?" in capsys.readouterr().err


def test_a_key_of_info_metrics_that_never_comes_gets_one_notice(capsys):
    headrace.train(experiment(**LENGTH_4, steps=1000, info_metrics=["cost", "cots"]))
    (notice,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Notice: info_metrics")]
    assert notice.endswith("had a number for cots. Did you mean cost?")


def test_a_builder_takes_a_class_and_its_exception_loses_nothing():
    class Failing:
        def on_train_result(self, *, result, **_):
            if result["training_iteration"] == 2:
                raise KeyError("mine")

    config = DQNConfig.from_dict(experiment()["config"]).environment("ledger:Ledger").callbacks(Failing)
    with pytest.raises(headrace.RunError, match=r"(?s)on_train_result failed.*test_callbacks\.py.*mine"):
        headrace.train(config, output="run")
    assert len(results("run")) == newest("run").manifest.iteration == 2


@pytest.mark.parametrize(
    ("callbacks", "message"), [("own:PerSample", "has on_sample_end"), ("own:Calbacks", "Did you mean Callbacks")]
)
def test_callbacks_that_would_never_be_called_are_refused(callbacks, message):
    with pytest.raises(headrace.InputError, match=f"callbacks: .*{message}"):
        prepared(callbacks=callbacks)


class Unruly(Constant):
    """Its info has a new key in every episode, and numbers whose sum no float holds."""

    names = itertools.count()

    def step(self, action):
        info = {"huge": sys.float_info.max, "beyond": 10**400, f"order_{next(self.names)}": 1}
        return *super().step(action)[:4], info


@pytest.mark.slow
def test_names_that_keep_changing_are_bounded_over_a_resumed_run_and_huge_values_are_reported(capsys):
    config = experiment(env=Unruly, steps=600, env_config={"length": 1}, min_sample_timesteps_per_iteration=100)
    headrace.train(config, output="run")
    assert capsys.readouterr().err.count("is not reported") == 1
    headrace.train(config | {"stop": {"timesteps_total": 800}}, output="run", resume=True)
    reported = [row["env_runners"]["custom_metrics"] for row in results("run")]
    assert len({name for row in reported for name in row}) == 3 * 64
    assert {row["huge_mean"] for row in reported} == {sys.float_info.max}


def test_the_keys_that_a_callback_adds_are_bounded_but_for_those_that_the_run_stops_on():
    names = MetricNames({}, keep=["key_299"])
    kept = [key for index in range(300) for key in names.of_callback({f"key_{index}": 1})]
    assert kept == [f"key_{index}" for index in (*range(256), 299)]
