"""Tests configs that hold classes, functions and instances in place of import paths."""

import json
import random
import sys
import threading
from functools import partial
from pathlib import Path

import flax.linen as nn
import gymnasium as gym
import networks
import numpy as np
import own
import pytest
from ledger import Constant, Ledger
from making import cli, collect, experiment, newest, prepared, saved_rows

import headrace
from headrace import algorithms, configs
from headrace.actors.envs.vector import open_group
from headrace.checkpoint.store import LEARNER
from headrace.configs.loading.trials import load_experiments
from headrace.core.naming import name_of
from headrace.errors import InputError


def local_code(price):
    """Returns an env, a wrapper, a network and an algorithm that no process could import."""

    class Env(Constant):
        pass

    class Priced(gym.RewardWrapper):
        def __init__(self, env, factors):
            super().__init__(env)
            self.factors = factors

        def reward(self, reward):
            assert isinstance(self.factors, tuple)
            return price * np.prod(self.factors) * reward

    class Network(nn.Module):
        width: int = 2
        activation: object = nn.relu

        @nn.compact
        def __call__(self, obs):
            return self.activation(nn.Dense(self.width)(obs))

    class Marked(algorithms.DQN):
        class Settings(algorithms.DQN.Settings):
            mark: float = 0.0

        def update(self, state, batch, key, clock):
            state, priorities, metrics = super().update(state, batch, key, clock)
            return state, priorities, metrics | {"mark": price * self.settings.mark}

    return Env, Priced, Network, Marked


class Counting:
    def __init__(self, scale):
        self.scale = scale
        self.iterations = []

    def on_episode_end(self, episode):
        episode.custom_metrics["scaled"] = self.scale * episode.length

    def on_train_result(self, result):
        self.iterations.append(result["training_iteration"])


@pytest.mark.slow
@pytest.mark.parametrize("through_ray", [False, True])
def test_objects_train_and_must_be_passed_to_whatever_opens_the_checkpoint(through_ray, request):
    if through_ray:
        request.getfixturevalue("shared_ray")
    Env, Priced, Network, Marked = local_code(price=3)
    env = Env({"length": 4})
    wrappers = [{Priced: {"factors": (1, 2)}}, lambda env: gym.wrappers.TransformReward(env, lambda reward: reward + 1)]
    model = {"custom_model": Network(width=5)}
    callbacks = Counting(scale=10)
    keys = {"env_wrappers": wrappers, "model": model, "callbacks": callbacks, "mark": 2}
    keys |= {"num_env_runners": int(through_ray), "num_envs_per_env_runner": 2, "evaluation_interval": 1}
    config = experiment(env=env, steps=200, **keys) | {"run": Marked}
    metrics = headrace.train(config, output="run").metrics

    assert metrics["learners"]["mark"] == 6
    for played in (metrics["env_runners"], metrics["evaluation"]["env_runners"]):
        assert (played["episode_return_mean"], played["custom_metrics"]["scaled_mean"]) == (4 * 7, 40)
    assert set(saved_rows("run").reward) == {7}
    assert callbacks.iterations == [1]
    assert not hasattr(env, "t")  # which a reset would have set
    files = {path.suffix for path in newest("run").path.rglob("*") if path.is_file()}
    assert files == {".json", ".safetensors", ".bin"}
    assert newest("run").manifest.config["model"]["custom_model_config"] == {"width": 5}
    if through_ray:
        return

    code = {"algorithm": Marked, "model": {"custom_model": Network}}
    for load, problem in [
        (partial(headrace.load_policy, "run"), r"run: .*Marked cannot be imported.* algorithm=\.\.\. .* --run "),
        (partial(headrace.export, "run", "a.onnx", algorithm=Marked), r"model=\{'custom_model': \.\.\.\}.*--set model"),
        (partial(headrace.evaluate, "run", **code), r"env_wrappers: .*Priced.*<lambda>.* env_wrappers=\[\.\.\.\]"),
        (partial(headrace.evaluate, "run", env_wrappers=[], **code), r"env: .*Env\.<instance>.* env=\.\.\."),
        (partial(configs.Algorithm.from_checkpoint, "run"), r"from_checkpoint\(path, run=\.\.\.\)"),
        (partial(configs.Algorithm.from_checkpoint, "run", run=Marked), "(?s)env=.*env_wrappers=.*model=.*callbacks="),
        (partial(headrace.load_policy, "run", gamma=0.5), "gamma: cannot be given for a saved policy"),
        (partial(headrace.load_policy, "run", algorithm=Marked, model={"custom_model": Network(6)}), "shape"),
    ]:
        with pytest.raises(InputError, match=problem):
            load()
    policy = headrace.load_policy("run", trust_code=False, **code)
    assert policy.get_weights()["params/encoder/custom/Dense_0/kernel"].shape == (1, 5)
    assert headrace.evaluate("run", 1, env=env, env_wrappers=wrappers, **code)["episode_returns"] == [4 * 7]

    objects = {"env": env, "env_wrappers": wrappers, "model": model, "callbacks": None}
    again = configs.Algorithm.from_checkpoint("run", run=Marked, **objects)
    assert again.get_policy().q_values([1]).tolist() == policy.q_values([1]).tolist()
    again.stop()
    params = json.loads(Path("run/params.json").read_text())
    resumed = {"run": Marked, "stop": {"timesteps_total": 240}, "config": params | objects}
    resumed["config"]["env_wrappers"] = [{Priced: {"factors": [1, 2]}}, wrappers[1]]  # It gets its tuple back.
    assert headrace.train(resumed, output="run", resume=True).metrics["training_iteration"] == 2


@pytest.mark.long
@pytest.mark.slow
def test_code_of_a_script_needs_no_passing_there_and_can_move_to_a_module(monkeypatch, caplog):
    scripted = type("Small", (networks.Small,), {"__module__": "__main__"})
    with monkeypatch.context() as script:
        script.setattr(sys.modules["__main__"], "Small", scripted, raising=False)
        headrace.train(experiment(env=Ledger, steps=100, model={"custom_model": scripted}), output="run")
        expected = headrace.evaluate("run", 2)
        (loaded,) = load_experiments(experiment(model={"custom_model": "__main__:Small"}))
        assert loaded.settings.model.custom_model.target is scripted  # so Ray's workers get the class itself
    with pytest.raises(InputError, match="__main__:Small cannot be imported"):
        headrace.load_policy("run")
    option = ["--set", "model.custom_model=networks:Small"]
    played = cli("evaluate", "run", "--episodes", 2, "--json", "--no-code", "--env", "ledger:Ledger", *option)
    assert json.loads(played.stdout) == expected
    before = newest("run").files.read_arrays(LEARNER)["updates"]
    headrace.train(experiment(steps=140, model={"custom_model": "networks:Small"}), output="run", resume=True)
    assert newest("run").files.read_arrays(LEARNER)["updates"] == before + 10


@pytest.mark.long
@pytest.mark.slow
def test_a_module_that_holds_other_modules_resumes_and_loads_from_another_instance():
    def network():
        return nn.Sequential([nn.Dense(3), lambda x: x * x])

    first = network()  # It is kept, so that the next one has other addresses.
    headrace.train(experiment(steps=60, model={"custom_model": first}), output="run")
    headrace.train(experiment(steps=80, model={"custom_model": network()}), output="run", resume=True)
    with pytest.raises(InputError, match=r"could not keep \['layers'\]\[0\] \(of type Dense\).*module's instance"):
        headrace.load_policy("run")
    weights = headrace.load_policy("run", model={"custom_model": network()}).get_weights()
    assert weights["params/encoder/custom/layers_0/kernel"].shape == (4, 3)


def test_an_object_that_can_be_imported_is_saved_as_its_import_path():
    keys = {"model": {"custom_model": networks.Small(width=3)}, "env_wrappers": [gym.wrappers.ClipAction]}
    keys |= {"callbacks": own.Callbacks, "augmentation": own.without_rewards}
    (given,) = load_experiments(experiment(env=Ledger, **keys) | {"run": own.Noting})
    keys = {"model": {"custom_model": "networks:Small", "custom_model_config": {"width": 3}}}
    keys |= {"env_wrappers": ["gymnasium.wrappers.transform_action:ClipAction"]}
    keys |= {"callbacks": "own:Callbacks", "augmentation": "own:without_rewards"}
    (named,) = load_experiments(experiment(env="ledger:Ledger", **keys) | {"run": "own:Noting"})
    assert (given.settings.run, json.dumps(given.config_json())) == ("own:Noting", json.dumps(named.config_json()))
    assert load_experiments(configs.DQNConfig().environment(Ledger).training(run=own.Noting))[0].settings.marker == 1
    assert load_experiments({"env": Ledger, "run": configs.SAC})[0].settings.run == "SAC"


def test_a_name_does_not_lead_to_another_object():
    assert name_of(partial(Ledger, {})) == "ledger:Ledger.<partial>"
    assert name_of(Ledger({}).reset) == "ledger:Ledger.reset.<object>"
    assert name_of(type("Ledger", (Ledger,), {"__module__": "ledger"})) == "ledger:Ledger.<object>"
    assert name_of(gym.wrappers.TimeLimit(Ledger({}), 5)) == "ledger:Ledger.<instance>"


def test_a_grid_keeps_objects_of_the_same_name_apart():
    envs = [gym.make("CartPole-v1", max_episode_steps=steps) for steps in (5, 6)]
    wrappers = [[lambda env: env] for _ in range(2)]
    trials = load_experiments(experiment(env={"grid_search": envs}, env_wrappers={"grid_search": wrappers}))
    assert len(trials) == 4
    assert not any("0x" in trial.name for trial in trials)
    Network = local_code(price=1)[2]
    first, _ = load_experiments(experiment(model={"custom_model": {"grid_search": [Network(3), Network(4)]}}))
    assert first.setting == "experiment model.custom_model=Network(width = 3, activation = relu)"


class Rolling(Constant):
    def __init__(self):
        super().__init__({})
        self.generators = [np.random.default_rng(1), np.random.RandomState(1), random.Random(1)]
        self.first = self.generators[0]

    def roll(self):
        assert self.first is self.generators[0]
        return [generator.random() for generator in self.generators]


def test_copies_of_an_instance_draw_their_own_numbers_from_the_runs_seed():
    factory = prepared(env=Rolling(), num_envs_per_env_runner=3).env_factory
    rolls, repeated, others = ([env.roll() for env in open_group(factory, 0, seed=seed).members] for seed in (1, 1, 2))
    assert rolls == repeated
    assert len(np.unique([rolls, others])) == 18


def test_a_copy_has_the_instance_as_it_was_and_its_lambdas_read_the_copy():
    inner = Constant({"length": 3})
    ready = prepared(env=gym.wrappers.TransformReward(inner, lambda _: inner.t), num_envs_per_env_runner=2)
    inner.config["length"] = 99
    (fragment,), _ = collect(ready, [3])
    assert fragment.episodes == [(1 + 2 + 3, 3)] * 2
    assert not hasattr(inner, "t")


def test_an_env_whose_copies_are_built_anew_gets_a_notice():
    class Rebuilt(Constant, gym.utils.EzPickle):
        def __init__(self):
            Constant.__init__(self, {})
            gym.utils.EzPickle.__init__(self)

    (notice,) = prepared(env=Rebuilt()).experiment.notices
    assert "env: Rebuilt is copied by calling its constructor again" in notice


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"env": Constant({"lock": threading.Lock()})}, "env: is an instance.*cannot be pickled.*a function that"),
        ({"env": Constant({}), "env_config": {"length": 2}}, "env_config: cannot apply to an env that is already"),
        ({"env_wrappers": [gym.Wrapper(Constant({}))]}, "must be a wrapper's class, or a function of the env"),
        ({"env_wrappers": [own.Callbacks]}, "env_wrappers: own:Callbacks is a class, but not an env wrapper"),
        ({"model": {"custom_model": 3}}, "custom_model: must be an import path"),
        ({"callbacks": 3}, "callbacks: must be a class"),
        ({"env": "a:f.<locals>.Env"}, "env: a:f.<locals>.Env cannot be imported, and must be given again"),
    ],
)
def test_an_object_that_cannot_serve_is_refused(keys, problem):
    with pytest.raises(InputError, match=problem):
        prepared(**keys)


def test_an_instance_of_an_algorithm_is_refused():
    with pytest.raises(InputError, match="run: is an instance, but each process builds the algorithm from its class"):
        load_experiments(experiment() | {"run": object.__new__(own.Noting)})


@pytest.mark.usefixtures("shared_ray")
def test_an_object_that_ray_cannot_send_is_named():
    lock = threading.Lock()
    with pytest.raises(InputError, match=r"env_wrappers: cannot be sent to Ray's actors: .*lock"):
        headrace.train(experiment(env_wrappers=[lambda env: lock and env], num_env_runners=1), output="run")
    assert not Path("run").exists()
