"""A simulator behind a Gymnasium id's `vector_entry_point` is built once in a process, and can be evaluated."""

import os
from pathlib import Path

import gymnasium as gym
import pytest
from ledger import assert_exact
from making import experiment, prepared, saved_rows
from simulators import VectorLedger

import headrace
from headrace.actors.envs import simulators
from headrace.configs.loading.trials import load_experiments
from headrace.errors import InputError
from headrace.run.preparation.check import describe_all
from headrace.tools.evaluate import evaluate

ENV_ID = "EntryPointLedger-v0"


@pytest.fixture(autouse=True)
def a_new_process(monkeypatch):
    """Registers the id, and returns a function after which the test behaves as if it were in a new process."""
    spec = gym.envs.registration.EnvSpec(ENV_ID, vector_entry_point=lambda **config: VectorLedger(config))
    monkeypatch.setitem(gym.registry, ENV_ID, spec)

    def forget():
        monkeypatch.setattr(simulators, "_process", simulators._Process())
        Path(f"{os.getpid()}.built").unlink(missing_ok=True)

    forget()
    return forget


def keys(**others):
    env_config = {"log": os.getcwd(), "final": "batch"}  # With `log`, a second build raises.
    mode = "VECTOR_ENTRY_POINT"
    return {
        "env": ENV_ID,
        "env_config": env_config,
        "num_envs_per_env_runner": 3,
        "gym_env_vectorize_mode": mode,
    } | others


@pytest.mark.slow
def test_checking_training_and_evaluating_each_build_it_once(a_new_process):
    assert len(describe_all(load_experiments(experiment(**keys(lr={"grid_search": [0.1, 0.2]}))), with_env=True)) == 2
    a_new_process()
    headrace.train(experiment(**keys(), steps=99), output="run")
    rows = saved_rows("run")
    assert_exact(rows._replace(obs=rows.obs["policy"], next_obs=rows.next_obs["policy"]))
    a_new_process()
    assert evaluate("run", 3, seed=0)["episode_lengths"] == [1, 3, 5]
    with pytest.raises(InputError, match="--video: a vector env cannot be recorded"):
        evaluate("run", 1, seed=0, video=Path("run.mp4"))


def test_trials_with_other_numbers_of_envs_do_not_share_it():
    config = experiment(**keys(env_config={"final": "batch"}, num_envs_per_env_runner={"grid_search": [2, 3]}))
    trials = describe_all(load_experiments(config), with_env=True)
    assert [trial["config"]["num_envs_per_env_runner"] for trial in trials] == [2, 3]


def test_subprocesses_are_refused_before_it_is_built():
    with pytest.raises(InputError, match="gym_env_vectorize_mode: is ASYNC, but the env is a vector already"):
        prepared(**keys(gym_env_vectorize_mode="ASYNC"))
    assert not list(Path().glob("*.built"))
