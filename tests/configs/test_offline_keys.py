"""Tests how the config of a run that learns from logged data is read, and what it refuses."""

import numpy as np
import pytest
from gymnasium import spaces

from headrace.actors.envs.spaces import specs_of
from headrace.configs import CQLConfig, result_keys
from headrace.configs.loading.trials import Overrides, load_experiments
from headrace.errors import InputError
from headrace.run.preparation.offline_data import _built


def load(*sets, run="IQL", env=None, stops=(), **keys):
    (experiment,) = load_experiments({"run": run, "env": env, "input": "data.csv", **keys}, Overrides(sets, stops))
    return experiment


def test_rllibs_older_keys_are_read():
    experiment = load(
        run="CQL",
        env="Pendulum-v1",
        input="dataset",
        input_config={"paths": ["a.zip"], "format": "json"},
        actions_in_input_normalized=True,
        num_workers=2,
        evaluation_config={"input": "sampler", "explore": False},
        stop={"timesteps_total": 800},
    )
    settings = experiment.settings
    assert (settings.sources, settings.input_config.actions_normalized, settings.num_env_runners) == (
        ["a.zip"],
        True,
        0,
    )
    assert (settings.evaluation_interval, experiment.stop) == (1, {result_keys.TRAINED: 800})
    assert [notice.split(": ")[1] for notice in experiment.notices] == ["num_workers", "stop.timesteps_total"]


def test_rllibs_builder_is_read():
    builder = CQLConfig().offline_data(
        input_=["data"], input_read_schema={"obs": "o", "actions": "a", "dones": "d"}, dataset_num_iters_per_learner=5
    )
    (experiment,) = load_experiments(builder)
    settings = experiment.settings
    columns = settings.input_config.columns
    assert (settings.sources, settings.least_updates_per_iteration, settings.evaluators) == (["data"], 5, 0)
    assert (columns.obs, columns.action, columns.terminated) == (["o"], ["a"], "d")


@pytest.mark.parametrize("env", [None, "Pendulum-v1"])
@pytest.mark.parametrize("run", ["BC", "TD3BC", "IQL", "CQL"])
def test_a_runs_own_params_give_the_same_settings_and_no_notice(run, env):
    first = load(run=run, env=env)
    (again,) = load_experiments(first.config_json(), Overrides(run=run))
    assert (again.env, again.settings.model_dump(), again.notices) == (env, first.settings.model_dump(), [])


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"input": None}, "input: is missing, and IQL learns from logged data"),
        ({"input": "sampler"}, "env: is missing"),
        ({"input": "sampler", "run": "BC", "env": "A"}, "BC only imitates"),
        ({"input": "dataset"}, "input_config.paths must name the data"),
        ({"input": {"a.json": 0.25, "sampler": 0.75}, "env": "A"}, "cannot be a mapping. To learn in the env"),
        ({"input": ["a.json", "sampler"]}, "cannot list sampler beside data"),
        ({"run": "SAC", "env": "A"}, "Only BC, TD3BC, IQL and CQL"),
        ({"input_config": {"colums": {}}}, "colums: is not a known key. Did you mean columns"),
        ({"demonstrations": {"source": "b.csv"}}, "cannot be used beside input"),
        ({"action_space": {"low": 0}}, "action_space: must be a Gymnasium space, or a mapping"),
        ({"run": "TD3BC", "critic_bc_coef": 0.1, "n_step": 3}, "critic_bc_coef needs n_step: 1"),
        ({"run": "TD3BC", "critic_bc_coef": 0.1, "input": "sampler", "env": "A"}, "only an offline run has"),
        ({"stop": {"episode_reward_mean": 1}, "env": "A"}, "Use evaluation/env_runners/episode_return_mean"),
        ({"stop": {"evaluation/episode_reward_mean": 1}}, "never have a value without an env"),
        ({"stop": {result_keys.FQE_RETURN: 1}}, "fqe_interval: must be set"),
        ({"stop": {result_keys.HELD_OUT_DISTANCE: 1}, "env": "A"}, "held_out: must be above 0"),
        ({"stop": {result_keys.FQE_RETURN: 1}, "input": "sampler", "env": "A"}, "since the run is not offline"),
    ],
)
def test_what_cannot_work_is_refused_by_name(keys, problem):
    with pytest.raises(InputError, match=problem) as error:
        load(**keys)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("change", "env"),
    [
        ("training_intensity=4", None),
        ("replay_buffer_config.capacity=10", None),
        ("evaluation_interval=2", None),
        ("horizon=5", None),
        ("recipe=auto", "A"),
        ("alpha_lr=0.1", None),
        ("action_space.n=2", "A"),
    ],
)
def test_a_key_that_has_nothing_to_act_on_gets_a_notice(change, env):
    (notice,) = load(change, env=env).notices
    assert "has no effect" in notice
    assert notice.split(": ")[1] in change


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(np.float32([-np.inf, 0]), np.float32([1, 5])),
        spaces.Box(0, 255, (9, 9, 3), np.uint8),
        spaces.Dict(a=spaces.Discrete(3, start=1), b=spaces.Tuple([spaces.MultiDiscrete([2, 4]), spaces.Box(0, 1)])),
    ],
)
def test_a_gymnasium_space_survives_a_checkpoints_json(space):
    saved = load(observation_space=space).config_json()
    (again,) = load_experiments(saved, Overrides(run="IQL"))
    rebuilt = _built(again.settings.observation_space)
    assert rebuilt == space
    assert specs_of(rebuilt, spaces.Discrete(2), None) == specs_of(space, spaces.Discrete(2), None)
