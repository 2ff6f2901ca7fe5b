"""Tests scripts that build an algorithm and advance it themselves."""

import time
from pathlib import Path

import pytest
from ledger import Constant
from making import experiment, newest, results

import headrace
from headrace.configs import DQNConfig


def builder(**keys):
    return DQNConfig().update_from_dict(experiment(**keys)["config"])


def test_a_script_written_for_rllib_trains_saves_restores_evaluates_and_acts():
    registry = pytest.importorskip("ray.tune.registry")
    registry.register_env("my-env", lambda config: Constant({"length": config["length"] + config.worker_index}))
    config = builder().environment("my-env", env_config={"length": 4}).evaluation(evaluation_duration=2)
    algo = config.build(output="run")
    first, second = algo.train(), algo.train()
    assert (first["timesteps_total"], second["num_env_steps_sampled_lifetime"], algo.iteration) == (200, 400, 2)
    assert second["episode_reward_mean"] == second["env_runners"]["episode_return_mean"] == 4
    assert algo.evaluate()["env_runners"]["episode_return_mean"] == 4
    action = algo.compute_single_action([1.0])
    saved = algo.save("kept")
    algo.train()
    algo.stop()
    assert (newest("run").manifest.iteration, len(results("run"))) == (3, 3)
    assert headrace.load_policy(saved.checkpoint.path).act([1.0]) == action

    again = config.build_algo()
    again.restore(saved)
    assert again.train()["timesteps_total"] == 600
    again.stop()


@pytest.mark.usefixtures("shared_ray")
def test_through_ray_nothing_trains_between_two_calls():
    algo = builder(num_env_runners=1).environment("ledger:Ledger").build()
    try:
        untrained = algo.get_policy().q_values([1, 0, 2, 1])
        steps = algo.train()["timesteps_total"]
        assert (algo.get_policy().q_values([1, 0, 2, 1]) != untrained).all()
        time.sleep(1)
        assert len(headrace.load_replay(algo.save())) == steps
        assert algo.train()["timesteps_total"] > steps
    finally:
        algo.stop()


def test_saving_replaces_an_earlier_checkpoint_and_nothing_else():
    algo = builder().environment("ledger:Ledger").build()
    algo.train()
    algo.save("kept")
    algo.train()
    assert newest(algo.save("kept")).manifest.iteration == newest("kept").manifest.iteration == 2
    Path("kept/notes.txt").write_text("mine")
    assert Path(algo.save("kept")).parent.name == "kept"
    assert Path("kept/notes.txt").read_text() == "mine"
    algo.stop()
    assert (algo.iteration, len(list(Path("runs").iterdir()))) == (2, 1)
