"""Tests a loaded policy's actions, samples, Q-values and weights against forward passes in plain NumPy."""

import json
import shutil
from pathlib import Path

import by_hand
import numpy as np
import pytest
from boards import board
from making import CONTINUOUS, DISCRETE, experiment, newest, plan_for
from safetensors.numpy import load_file

import headrace
from headrace.checkpoint.store import LEARNER, NORMALISER, POLICY, open_checkpoint, writing_checkpoint
from headrace.configs.loading.trials import load_experiments
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.core.nested import unflatten
from headrace.core.specs import ActionSpec, LeafSpec, Specs
from headrace.errors import InputError
from headrace.learner.algorithms.base import build_algorithm
from headrace.learner.trees import to_arrays
from headrace.run.pipeline.plan import make_plan
from headrace.run.stepwise import Algorithm

FIXTURES = Path(__file__).parent / "fixtures"
OBS = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)
MASKED = Specs(
    (LeafSpec(("action_mask",), (4,), "int8"), LeafSpec(("state",), (3,), "float32")),
    ActionSpec((), "int64", (4,), (10,)),
    mask=0,
)
PRIVILEGED = Specs((LeafSpec(("seen",), (3,), "float32"), LeafSpec(("secret",), (1,), "float32")), CONTINUOUS.action)


def saved(run, specs, whole=True, normaliser=None, **config):
    """Writes a checkpoint with random weights, and returns its loaded policy and the state that it holds."""
    source = experiment(run, **config) if run in ALGORITHMS else {"env": "ledger:Ledger", "run": run}
    (loaded,) = load_experiments(source)
    algorithm = build_algorithm(make_plan(loaded.settings, specs, loaded.stop).settings, specs)
    state = by_hand.shaken(by_hand.zeros(algorithm), seed=1)
    template = open_checkpoint(FIXTURES / "best_2").manifest
    changes = {"run": run, "config": loaded.config_json(), "specs": specs, "exact_values": {}}
    with writing_checkpoint(Path("saved"), template.model_copy(update=changes)) as draft:
        draft.files.write_arrays(POLICY, to_arrays(algorithm.weights(state)))
        if whole:
            draft.files.write_arrays(LEARNER, to_arrays({"algorithm": state}))
        if normaliser is not None:
            draft.files.write_arrays(NORMALISER, {"normaliser": normaliser})
    return headrace.load_policy("saved"), state


def q_network(params, inputs, support=None):
    """Returns the Q-values of a dueling network. Noisy layers count with their mean weights."""

    def head(name, features):
        layers = {key.removeprefix("Noisy"): layer for key, layer in params[name].items()}
        outputs = by_hand.mlp(layers, features, "relu", last_is_linear=True)
        return outputs if support is None else outputs.reshape(len(inputs), -1, len(support))

    features = by_hand.mlp(params["body"]["fcnet"], inputs, "tanh", last_is_linear=False)
    advantage = head("advantage", features)
    outputs = head("value", features) + advantage - advantage.mean(axis=1, keepdims=True)
    return outputs if support is None else by_hand.softmax(outputs) @ support


def renormalised_critics(variables, inputs):
    """Returns CrossQ's critics' outputs, which are normalised by the running statistics before and after each layer."""

    def normalise(x, body, index):
        stats = variables["batch_stats"][body][f"BatchRenorm_{index}"]
        layer = variables["params"][body][f"BatchRenorm_{index}"]
        return (x - stats["mean"]) / np.sqrt(stats["variance"] + 1e-3) * layer["scale"] + layer["bias"]

    values = []
    for index in range(2):
        body = f"body{index}"
        hidden = by_hand.mlp(variables["params"][body]["MLP_0"], normalise(inputs, body, 0), "relu", False)
        values.append(by_hand.mlp(variables["params"][f"head{index}"], normalise(hidden, body, 1), "relu", True))
    return np.array(values)


def released(name):
    """Returns a released checkpoint's policy, its recorded observations and actions, and the networks' inputs."""
    folder = FIXTURES / name
    expected = json.loads((folder / "expected.json").read_text())
    observations = np.array(expected["observations"], np.float32)
    inputs = observations
    normaliser = open_checkpoint(folder).normaliser()
    if normaliser is not None:
        inputs = np.clip((observations - normaliser[0]) * normaliser[1], -10, 10)
    return headrace.load_policy(folder), observations, expected["actions"], inputs


@pytest.mark.parametrize("name", ["format_1/dqn", "format_3/dqn", "best_2"])
def test_a_released_q_network_gives_its_values_its_actions_and_its_weights(name):
    policy, observations, actions, inputs = released(name)
    stored = load_file(FIXTURES / name / POLICY)
    config = open_checkpoint(FIXTURES / name).manifest.config
    support = np.linspace(config["v_min"], config["v_max"], config["num_atoms"]) if config["num_atoms"] > 1 else None
    expected = q_network(unflatten(stored, "/")["params"], inputs, support)
    for array in policy.get_weights().values():
        array[...] = 0  # they are the caller's own
    np.testing.assert_equal(policy.get_weights(), stored)
    np.testing.assert_allclose([policy.q_values(obs) for obs in observations], expected, atol=1e-4)
    assert policy.act_batch(observations).tolist() == expected.argmax(axis=1).tolist() == actions


@pytest.mark.parametrize("name", ["format_1/td3", "format_2/tqc", "format_2/crossq", "format_3/sac"])
def test_released_critics_value_an_action_in_the_envs_units(name):
    policy, observations, actions, inputs = released(name)
    critics = unflatten(load_file(FIXTURES / name / LEARNER), "/")["algorithm"]["critics"]
    tried = np.linspace(300, 500, len(inputs))[:, None]
    forward = renormalised_critics if "crossq" in name else by_hand.critics
    outputs = forward(critics, np.hstack([inputs, (tried - 400) / 100]))
    expected = outputs.mean(axis=(0, 2)) if "tqc" in name else outputs[..., 0].min(axis=0)
    values = [policy.q_values(obs, action) for obs, action in zip(observations, tried, strict=True)]
    assert values == pytest.approx(expected, abs=1e-4)
    assert type(values[0]) is float
    np.testing.assert_allclose(policy.act_batch(observations), actions, rtol=1e-5)


def test_a_batch_of_images_gets_the_released_actions():
    folder = FIXTURES / "format_2/networks/board"
    images = np.array([board((8, 8, 9), number) for number in range(5)])
    actions = json.loads((folder / "expected.json").read_text())["actions"]
    np.testing.assert_allclose(headrace.load_policy(folder).act_batch(images), actions, atol=1e-5)


def convolved(layer, image, stride):
    """Returns the flat features of one convolution without padding, over an image of [height, width, channels]."""
    windows = np.lib.stride_tricks.sliding_window_view(image, layer["kernel"].shape[:2], axis=(0, 1))
    sums = np.einsum("yxcij,ijco->yxo", windows[::stride, ::stride], np.asarray(layer["kernel"], float))
    return np.maximum(sums + layer["bias"], 0).reshape(1, -1)


@pytest.mark.parametrize("run", ["SimpleQ", "SAC"])
def test_q_values_see_a_stack_of_images_whose_channels_come_first(run):
    leaf = LeafSpec((), (3, 9, 9), "uint8", scale=1 / 255, chosen_axes=(1, 2))
    specs = Specs((leaf,), (CONTINUOUS if run == "SAC" else DISCRETE).action)
    policy, state = saved(run, specs, frame_stack=2, model={"conv_filters": [[2, 3, 2, "valid"]]})
    frames = [board(leaf.shape, number) for number in (1, 2)]
    policy.act(frames[0])
    image = np.concatenate(frames).transpose(1, 2, 0) / 255
    params = (state.critics if run == "SAC" else state.online)["params"]
    features = convolved(params["encoder"]["image0"]["Convolution_0"], image, stride=2)
    if run == "SAC":
        heads = {"params": {name: layers for name, layers in params.items() if name != "encoder"}}
        expected = by_hand.critics(heads, np.hstack([features, [[0.5, -0.5]]])).min()
        assert policy.q_values(frames[1], [0.5, 350]) == pytest.approx(expected, abs=1e-4)
    else:
        expected = by_hand.mlp(params["head"], features, "relu", last_is_linear=True)[0]
        np.testing.assert_allclose(policy.q_values(frames[1]), expected, atol=1e-4)


def test_every_built_in_algorithm_has_q_values_from_a_field_of_its_state_or_from_its_weights():
    for run in ALGORITHMS.keys() - {"BC"}:  # BC learns no values
        plan = plan_for(run)
        algorithm = build_algorithm(plan.settings, plan.specs)
        assert callable(algorithm.action_values)
        assert hasattr(algorithm, "critics_field") == hasattr(algorithm, "critics")


def test_discrete_sac_obeys_the_mask_and_samples_from_its_softmax():
    policy, state = saved("SAC", MASKED)
    obs = {"action_mask": np.array([1, 0, 1, 1]), "state": OBS[0]}
    inputs = np.concatenate([obs["action_mask"], obs["state"]])
    forbidden = np.array([0, -np.inf, 0, 0])
    expected = by_hand.critics(state.critics, inputs).min(axis=0) + forbidden
    np.testing.assert_allclose(policy.q_values(obs), expected, atol=1e-5)
    assert policy.q_values(obs, 12) == pytest.approx(expected[2], abs=1e-5)

    probabilities = by_hand.softmax(by_hand.actor(state.actor, inputs) + forbidden)
    policy.reset(seed=0)
    samples = policy.act_batch([obs] * 4000, explore=True)
    assert np.bincount(samples - 10, minlength=4) / 4000 == pytest.approx(probabilities, abs=0.04)
    assert 11 not in samples
    assert policy.act(obs) == 10 + probabilities.argmax()
    for wrong in (0, 14, 10.5):
        with pytest.raises(InputError, match=r"whole numbers from \[10\] to \[13\]"):
            policy.q_values(obs, wrong)


def test_sac_samples_its_gaussian_and_a_seed_repeats_the_samples():
    policy, state = saved("SAC", CONTINUOUS, whole=False)
    mean, log_std = np.split(by_hand.actor(state.actor, OBS[0]), 2)

    def samples(seed):
        policy.reset(seed)
        return np.array([policy.act(OBS[0], explore=True) for _ in range(600)])

    drawn = samples(seed=3)
    unsquashed = np.arctanh(np.clip((drawn - [0, 400]) / [1, 100], -1 + 1e-7, 1 - 1e-7))
    standardised = (unsquashed - mean) / np.exp(log_std)
    assert standardised.mean(axis=0) == pytest.approx(0, abs=0.15)
    assert standardised.std(axis=0) == pytest.approx(1, abs=0.15)
    assert (samples(seed=3) == drawn).all()
    assert (samples(seed=None) != drawn).any()
    assert policy.act(OBS[0]) == pytest.approx(np.tanh(mean) * [1, 100] + [0, 400], rel=1e-5)
    with pytest.raises(InputError, match=r"is only a policy, without the critics.*load the run directory"):
        policy.q_values(OBS[0], [0, 400])


def test_a_policy_alone_has_q_values_if_its_runners_needed_the_critics():
    policy, state = saved("APEX_DDPG", CONTINUOUS, whole=False)
    expected = by_hand.critics(state.critics, np.append(OBS[0], [-1, 0.25])).min()
    assert policy.q_values(OBS[0], [-1, 425]) == pytest.approx(expected, abs=1e-5)


def test_noisy_layers_are_sampled_only_when_exploring():
    policy, _ = saved("DQN", DISCRETE, noisy=True)
    policy.reset(seed=0)
    assert len({policy.act(OBS[0], explore=True) for _ in range(50)}) > 1
    assert len({policy.act(OBS[0]) for _ in range(50)}) == 1


def test_q_values_see_the_filtered_stack_before_and_after_acting_and_batches_keep_no_state(caplog):
    normaliser = np.array([[1, 0, -1], [2, 0.5, 1]], np.float32)
    policy, state = saved("DQN", DISCRETE, normaliser=normaliser, frame_stack=3, observation_filter="MeanStdFilter")

    def expected(stacks):
        return q_network(state.online["params"], ((stacks - normaliser[0]) * normaliser[1]).reshape(len(stacks), -1))

    episode = OBS[[0, 1, 2, 2, 3, 4]]
    stacks = episode[np.maximum(np.arange(6)[:, None] + [-2, -1, 0], 0)]
    for obs, values in zip(episode, expected(stacks), strict=True):
        assert policy.q_values(obs) == pytest.approx(values, abs=1e-5)
        assert policy.act_batch(stacks).tolist() == expected(stacks).argmax(axis=1).tolist()
        assert policy.act(obs) == values.argmax()
        assert policy.q_values(obs) == pytest.approx(values, abs=1e-5)
    obs[...] = OBS[5]  # as an env does that reuses its array
    assert policy.q_values(obs) == pytest.approx(expected(OBS[None, 3:])[0], abs=1e-5)

    assert not caplog.text
    first_stacks = np.repeat(OBS[:, None], 3, axis=1)
    assert policy.act_batch(OBS).tolist() == expected(first_stacks).argmax(axis=1).tolist()
    assert "the first of an episode" in caplog.text
    with pytest.raises(
        ValueError, match=r"obs has shape \(3,\), but a batch has shape \[batch, 3\] or \[batch, 3, 3\]"
    ):
        policy.act_batch(OBS[0])


def test_the_actor_and_the_critics_each_need_only_their_own_parts(compilations):
    policy, state = saved("TD3", PRIVILEGED, actor_obs_keys=["seen"], critic_obs_keys=["secret"], frame_stack=2)
    stacks = np.stack([OBS, OBS[::-1]], axis=1)
    actions = np.tanh(by_hand.actor(state.actor, stacks.reshape(6, -1))) * [1, 100] + [0, 400]
    compilations.clear()
    for size in (5, 6):
        np.testing.assert_allclose(policy.act_batch({"seen": stacks[:size]}), actions[:size], rtol=1e-5, atol=1e-5)
    assert len(compilations) <= 1
    assert policy.act_batch([]).shape == (0, 2)

    policy.act({"seen": OBS[0]})
    with pytest.raises(InputError, match=r"the critics see obs\['secret'\] in earlier steps"):
        policy.q_values({"secret": [2.0]}, [0.5, 350])
    policy.act({"seen": OBS[1], "secret": [1.0]})
    expected = by_hand.critics(state.critics, np.array([1, 2, 0.5, -0.5])).min()
    assert policy.q_values({"secret": [2.0]}, [0.5, 350]) == pytest.approx(expected, abs=1e-5)
    for action, problem in [
        (None, r"Name one, as in q_values\(obs, action\)"),
        ([0.5, -0.5], r"numbers from \[-1.*, 300.*\] to \[1.*, 500"),
        ([0.5, np.nan], "the env's actions are"),
        ([0.5], r"has shape \(1,\), but the action space has shape \(2,\)"),
        ("left", "must be numbers"),
    ]:
        with pytest.raises(InputError, match=problem):
            policy.q_values({"secret": [2.0]}, action)


def test_a_checkpoint_that_has_lost_its_learner_still_acts_and_one_that_is_loaded_may_be_deleted():
    copy = shutil.copytree(FIXTURES / "format_3/sac", Path("copy"))
    whole = headrace.load_policy(copy)
    (copy / LEARNER).unlink()
    stripped = headrace.load_policy(copy)
    shutil.rmtree(copy)
    obs = [7, 5, 4, 2]
    assert stripped.act(obs) == whole.act(obs)
    assert np.isfinite(whole.q_values(obs, 400))
    with pytest.raises(InputError, match=r"learner.safetensors: cannot be read.*That file holds the critics"):
        stripped.q_values(obs, 400)


def test_an_algorithm_of_ones_own_has_q_values_if_it_says_how(monkeypatch):
    policy, state = saved("own:Bandit", DISCRETE)
    assert policy.act_batch(OBS).tolist() == [state.argmax()] * 6
    with pytest.raises(InputError, match=r"own:Bandit gives no Q-values, since it has no method action_values"):
        policy.q_values(OBS[0])

    monkeypatch.setattr("own.Bandit.action_values", lambda self, weights, obs, action: weights[None], raising=False)
    assert headrace.load_policy("saved").q_values(OBS[0]).tolist() == state.tolist()
    monkeypatch.setattr("own.Bandit.action_values", lambda self, weights, obs, action: weights)
    with pytest.raises(InputError, match=r"action_values returns shape \(4,\), not \(1, 4\)"):
        headrace.load_policy("saved").q_values(OBS[0])
    monkeypatch.setattr("own.Bandit.critics_field", "critics", raising=False)
    with pytest.raises(InputError, match="its state has no such field"):
        headrace.load_policy("saved").q_values(OBS[0])


@pytest.mark.slow
def test_a_built_algorithms_policy_has_the_critics_of_its_latest_iteration():
    algo = Algorithm(experiment("SAC", env_config={"continuous": True}))
    obs = np.array([1, 0, 2, 1], np.float32)
    seen = []
    for _ in range(2):
        algo.train()
        seen.append(algo.get_policy().q_values(obs, 450))
        critics = unflatten(newest(algo.save()).files.read_arrays(LEARNER), "/")["algorithm"]["critics"]
        assert seen[-1] == pytest.approx(by_hand.critics(critics, np.append(obs, 0.5)).min(), abs=1e-5)
    assert seen[0] != seen[1]
    assert algo.compute_single_action(obs, explore=True) != algo.compute_single_action(obs)
    algo.stop()
