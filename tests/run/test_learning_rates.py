"""Tests changing a learning rate between two calls of `train`."""

import json
import os
import signal
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from making import experiment, newest, plan_for, random_request

from headrace.algorithms import Settings
from headrace.configs import Algorithm, DQNConfig, SACConfig
from headrace.configs.loading.trials import load_experiments
from headrace.errors import InputError

LOGGED = "default_optimizer_learning_rate"


class Odometer:
    """Adds its learning rate to its one weight in each update, through an optimiser of Optax's."""

    class Settings(Settings):
        lr: float = 1.0
        unread_lr: float = 1.0

    def __init__(self, settings, specs):
        self.optimizer = optax.sgd(settings.lr)

    def init(self, key):
        return {"total": jnp.zeros(())}

    def weights(self, state):
        return state

    def act(self, weights, obs, key):
        return jnp.zeros(len(obs[0]), jnp.int32)

    def update(self, state, batch, key, clock):
        change, _ = self.optimizer.update({"total": -jnp.ones(())}, self.optimizer.init(state))
        return optax.apply_updates(state, change), batch.reward, {}


def odometer(**keys):
    config = experiment(**keys)["config"]
    del config["model"], config["hiddens"]
    return config | {"run": Odometer, "env": "ledger:Ledger"}


def reading(algo):
    return float(algo.get_policy().get_weights()["total"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("run", "rates"),
    [
        ("DQN", {"lr": [(0, 0.04), (100, 0.0)]}),
        pytest.param("SAC", {"actor_lr": 0.01, "critic_lr": 0.02, "alpha_lr": 0.0}, marks=pytest.mark.long),
    ],
)
def test_a_learner_with_changed_rates_learns_as_one_that_was_built_with_them(run, rates, compilations):
    plan = plan_for(run)
    changed = plan.make_learner()
    built = plan_for(run, **rates).make_learner()
    changed.set_learning_rates(dict.fromkeys(rates, 1.0))
    compilations.clear()
    changed.set_learning_rates(rates)
    request = random_request(plan, 5, env_steps=25)
    np.testing.assert_allclose(changed.train(request).weights.vector, built.train(request).weights.vector, atol=1e-5)
    assert compilations == []
    expected = built.snapshot()["learner"]
    for name, array in changed.snapshot()["learner"].items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("through_ray", [False, True])
def test_each_update_has_the_rate_in_force_also_after_a_restart_and_a_resume(through_ray, request):
    ray = request.getfixturevalue("shared_ray") if through_ray else None
    algo = Algorithm(odometer(num_env_runners=int(through_ray)) | {"max_failures": int(through_ray)}, output="run")
    expected = 0.0
    updates = 0

    def train(algo, rate):
        nonlocal expected, updates
        result = algo.train()
        expected += rate * (result["learners"]["num_updates_lifetime"] - updates)
        updates = result["learners"]["num_updates_lifetime"]
        assert (reading(algo), result["learners"][LOGGED]) == (expected, rate)
        return result

    train(algo, 1.0)
    for rate in (0.5, 0.25):
        algo.config["lr"] = rate
        assert train(algo, rate)["learners"]["num_compilations"] == 2
    before = algo.save("before")
    algo.config["lr"] = 4
    after = algo.save()
    assert [newest(path).manifest.config["lr"] for path in (before, after)] == [0.25, 4]
    assert json.loads(Path("run/params.json").read_text())["lr"] == 4
    if through_ray:
        os.kill(ray.get(algo._training.pipeline.learner.location.remote()).pid, signal.SIGKILL)
        assert train(algo, 4)["fault_tolerance"]["num_restores"] == 1
    algo.stop()

    again = Algorithm.from_checkpoint("run", num_env_runners=0)
    train(again, 4)
    again.stop()


def test_a_builders_config_shows_the_new_rate_and_its_copies_build_with_it():
    builder = DQNConfig().environment("CartPole-v1").training(lr_schedule=[[0, 0.5], [10, 0.1]])
    config = builder.build().config
    assert config.lr == [(0, 0.5), (10, 0.1)]
    config.lr = np.float32(0.5)
    config.lr /= 2
    assert (config.lr, load_experiments(config.copy())[0].settings.lr, builder.lr) == (0.25, 0.25, 5e-4)
    for bad in (-1, True, "fast", float("nan"), [[5, 0.1], [5, 0.2]]):
        with pytest.raises(InputError, match="lr: must be a number of at least 0"):
            config.lr = bad
    assert config.lr == 0.25

    older_names = {"actor_learning_rate": 0.1, "critic_learning_rate": 0.2}
    config = SACConfig().environment("Pendulum-v1").training(optimization=older_names).build().config
    config.training(actor_lr=0.3, alpha_lr=[[0, 0.4]])
    rates = load_experiments(config)[0].settings.learning_rates
    assert rates == {"actor_lr": 0.3, "critic_lr": 0.2, "alpha_lr": [(0, 0.4)]}
    with pytest.raises(InputError, match=r"lr: cannot be changed.*Only actor_lr, critic_lr, alpha_lr can"):
        config.lr = 0.1


def test_an_algorithm_that_would_not_follow_a_change_refuses_it():
    class Branching(Odometer):
        def __init__(self, settings, specs):
            self.optimizer = optax.sgd(settings.lr if settings.lr > 0 else 1.0)

    with pytest.raises(InputError, match=r"unread_lr: cannot be changed .* does not read settings\.unread_lr"):
        Algorithm(odometer()).config["unread_lr"] = 2
    with pytest.raises(InputError, match=r"(?s)lr: cannot be changed .*settings\.lr > 0"):
        Algorithm(odometer() | {"run": Branching}).config["lr"] = 2
