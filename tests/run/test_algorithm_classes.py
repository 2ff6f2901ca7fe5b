"""Tests RLlib's algorithm classes, such as `DQN`, and `from_checkpoint`."""

from pathlib import Path

import numpy as np
import pytest
from ledger import Constant
from making import experiment, newest

import headrace
from headrace.checkpoint.store import LEARNER
from headrace.configs import DQN, SAC, Algorithm, DQNConfig, SACConfig
from headrace.errors import InputError

FIXTURES = Path(__file__).parent.parent / "fixtures"


class Handle:
    """An object that a checkpoint cannot store."""


@pytest.mark.slow
def test_an_algorithm_from_a_checkpoint_trains_on_as_a_restored_one_does():
    keys = experiment(env_config={"lengths": (3, 5)})["config"]
    algo = DQN(config=keys, env="ledger:Ledger")
    algo.train()
    saved = algo.save("kept")
    algo.restore(saved)
    algo.train()
    expected = newest(algo.save()).files.read_arrays(LEARNER)
    algo.stop()

    again = Algorithm.from_checkpoint(saved, output="again")
    assert (type(again), again.iteration, again.config.env_config) == (DQN, 1, {"lengths": (3, 5)})
    obs = [1, 0, 2, 1]
    assert again.get_policy().q_values(obs).tolist() == headrace.load_policy(saved).q_values(obs).tolist()
    assert again.train()["timesteps_total"] == 400
    again.stop()
    np.testing.assert_equal(newest("again").files.read_arrays(LEARNER), expected)


@pytest.mark.slow
def test_what_a_checkpoint_could_not_keep_is_asked_for_by_name():
    def env(config):
        return Constant(config)

    config = DQNConfig().update_from_dict(experiment(env_config={"length": 4, "handle": Handle()})["config"])
    algo = config.build(env)
    assert isinstance(algo, DQN)
    algo.train()
    saved = algo.save()
    algo.stop()
    with pytest.raises(InputError, match=r"env: .*no importable name.*from_checkpoint\(path, env=\.\.\.\)"):
        DQN.from_checkpoint(saved)
    with pytest.raises(InputError, match=r"could not keep \['handle'\] \(of type Handle\).*env_config=\.\.\."):
        DQN.from_checkpoint(saved, env=env)
    again = DQN.from_checkpoint(checkpoint=saved.checkpoint, env=env, env_config={"handle": Handle()}, lr=0.01)
    assert (again.config.env_config["length"], again.config.lr, again.iteration) == (4, 0.01, 1)


@pytest.mark.parametrize("name", ["format_1/td3", "format_2/own", "format_3/sac"])
def test_a_released_checkpoint_gives_its_own_config_back(name, caplog):
    manifest = newest(FIXTURES / name).manifest
    algo = Algorithm.from_checkpoint(FIXTURES / name)
    assert (algo.iteration, algo.config["train_batch_size"]) == (
        manifest.iteration,
        manifest.config["train_batch_size"],
    )
    assert type(algo).__name__ == {"own:Noting": "Algorithm"}.get(manifest.run, manifest.run)
    assert not caplog.text


def test_a_class_refuses_what_is_not_for_it():
    for build, problem in [
        (lambda: DQN.from_checkpoint(FIXTURES / "format_3/sac"), "is of SAC, not DQN"),
        (lambda: DQN.from_checkpoint(FIXTURES / "best_2"), "is only a policy. Use headrace.load_policy"),
        (lambda: DQN.from_checkpoint(), "takes one checkpoint"),
        (lambda: SAC.from_checkpoint(FIXTURES / "format_3/sac", twin_q=False), "twin_q: is False, but"),
        (lambda: SAC.from_checkpoint(FIXTURES / "format_3/sac", policy_ids=["a"]), "^config: policy_ids"),
        (lambda: DQN(SACConfig(), "CartPole-v1"), "DQN takes a DQNConfig, not a SACConfig"),
        (lambda: DQN({"run": "SAC"}, "CartPole-v1"), "builds DQN, not SAC"),
        (lambda: DQN("CartPole-v1"), "config must be a builder or a dict"),
        (lambda: Algorithm({}, "CartPole-v1"), "Algorithm is only a base"),
    ]:
        with pytest.raises(InputError, match=problem):
            build()
