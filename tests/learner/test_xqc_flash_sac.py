"""Checks XQC's and FlashSAC's networks, losses and projections against float64 NumPy."""

from itertools import count

import by_hand
import jax
import numpy as np
import pytest
from making import plan_for, random_request

from headrace.configs.loading.trials import load_experiments
from headrace.configs.networks.sizes import count_networks
from headrace.core.messages import Block, TrainRequest
from headrace.core.specs import ActionSpec, LeafSpec, Specs
from headrace.learner.algorithms.base import Clock, build_algorithm
from headrace.learner.algorithms.categorical_head import scattered_projection
from headrace.learner.batches import to_batch
from headrace.run.pipeline.plan import make_plan

pytestmark = pytest.mark.slow

ALPHA, TAU, BATCH, KEY = 0.3, 0.1, 16, jax.random.PRNGKey(3)
SUPPORT = np.linspace(-5, 5, 101)


def projected_by_hand(atoms, probs, support):
    result = np.zeros(len(support))
    for atom, prob in zip(np.clip(atoms, support[0], support[-1]), probs, strict=True):
        above = max(1, np.searchsorted(support, atom))
        share = (atom - support[above - 1]) / (support[above] - support[above - 1])
        result[above - 1 : above + 1] += prob * (1 - share), prob * share
    return result


def torso(run, variables, name, x, training):
    """Returns a torso's output. FlashSAC's has blocks of the widths 8, 8 and 6 here, and XQC's has such layers."""
    params, norms, kernels = variables["params"][name], count(), count()

    def norm(x):
        layer = f"BatchNorm_{next(norms)}"
        running = variables["batch_stats"][name][layer]
        mean, variance = (x.mean(axis=0), x.var(axis=0)) if training else (running["mean"], running["var"])
        x = (x - mean) / np.sqrt(variance + (1e-3 if run == "XQC" else 1e-5))
        return x * params[layer]["scale"] + params[layer]["bias"]

    def dense(x):
        (kernel,) = params[f"Dense_{next(kernels)}"].values()
        return x @ np.asarray(kernel, float)

    def layer(x):
        return np.maximum(norm(dense(x)), 0)

    x = norm(np.asarray(x, float))
    if run == "XQC":
        return layer(layer(layer(x)))
    x = dense(x)
    x = x + layer(layer(x))
    x = dense(x + layer(layer(x)))
    x = x + layer(layer(x))
    return x / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + 1e-6) * params["RMSNorm_0"]["scale"]


def critic_probs(run, critics, inputs, training):
    features = [torso(run, critics, f"body{index}", inputs, training) for index in range(2)]
    logits = [by_hand.mlp(critics["params"][f"head{index}"], features[index], "relu", True) for index in range(2)]
    return by_hand.softmax(np.array(logits))


def sample(run, actor, obs, noise, training):
    outputs = by_hand.mlp(actor["params"]["head"], torso(run, actor, "body", obs, training), "relu", True)
    mean, raw = np.split(outputs[:BATCH], 2, axis=1)
    log_std = np.clip(raw, -10, 2) if run == "XQC" else -10 + 6 * (1 + np.tanh(raw))
    unsquashed = mean + np.exp(log_std) * noise
    log_density = -(noise**2) / 2 - log_std - np.log(2 * np.pi) / 2 + 2 * np.log(np.cosh(unsquashed))
    return np.tanh(unsquashed), log_density.sum(axis=1)


def shaken(variables, seed):
    """Returns the variables with noise added. The running variances stay positive."""
    stats = jax.tree.map(np.abs, by_hand.shaken(variables["batch_stats"], seed))
    return {"params": by_hand.shaken(variables["params"], seed), "batch_stats": stats}


def assert_projected(run, variables):
    for name, module in variables["params"].items():
        for kind, layer in module.items():
            if "kernel" in layer:
                np.testing.assert_allclose(np.linalg.norm(layer["kernel"], axis=0), 1, rtol=1e-5)
            elif run == "FlashSAC":
                length = np.linalg.norm(np.concatenate(list(layer.values())))
                assert length == pytest.approx(np.sqrt(len(layer["scale"])), rel=1e-5), (name, kind)


@pytest.mark.parametrize(("run", "target_entropy"), [("XQC", -1), ("FlashSAC", np.log(2 * np.pi * np.e * 0.15**2))])
def test_an_update_matches_a_hand_computation(run, target_entropy):
    layers = {"fcnet_hiddens": [8, 8, 6]}
    keys = {"q_model_config": layers, "policy_model_config": layers, "critic_lr": 0.01, "actor_lr": 0.01}
    plan = plan_for(run, train_batch_size=BATCH, initial_alpha=ALPHA, tau=TAU, **keys)
    algorithm = build_algorithm(plan.settings, plan.specs)
    first = jax.device_get(jax.jit(algorithm.init)(KEY))
    state = first._replace(
        actor=shaken(first.actor, 0), critics=shaken(first.critics, 1), target_critics=shaken(first.critics, 2)
    )
    batch = jax.device_get(to_batch(random_request(plan, 1).block, plan.specs, 1))
    update = jax.jit(algorithm.update)
    after, priorities, metrics = jax.device_get(update(state, batch, KEY, Clock(6, 0)))

    obs, next_obs = batch.obs[0][:, 0], batch.next_obs[0][:, 0]
    noise_t, noise_tp1 = (np.asarray(jax.random.normal(key, (BATCH, 2)), float) for key in jax.random.split(KEY, 4)[:2])
    # XQC trains its critics first, and FlashSAC its actor and its temperature.
    seen_by_critics, seen_by_actor = (state, after) if run == "XQC" else (after, state)
    action_tp1, log_prob_tp1 = sample(run, seen_by_critics.actor, next_obs, noise_tp1, training=False)
    joint = np.vstack([np.hstack([obs, batch.action]), np.hstack([next_obs, action_tp1])])
    probs_tp1 = critic_probs(run, state.target_critics, joint, training=True)[:, BATCH:]
    lowest = (probs_tp1 @ SUPPORT).argmin(axis=0)
    assert set(lowest) == {0, 1}
    bonus = -np.exp(seen_by_critics.log_alpha["params"]) * log_prob_tp1
    atoms = batch.reward[:, None] + batch.discount[:, None] * (SUPPORT + bonus[:, None])
    target = np.array([projected_by_hand(atoms[row], probs_tp1[lowest[row], row], SUPPORT) for row in range(BATCH)])

    def critic_loss(params):
        probs = critic_probs(run, state.critics | {"params": params}, joint, training=True)[:, :BATCH]
        return np.mean(batch.weight * -(target * np.log(probs)).sum(axis=-1))

    actor_input = obs if run == "XQC" else np.vstack([obs, next_obs])

    def actor_loss(params):
        action, log_prob = sample(run, state.actor | {"params": params}, actor_input, noise_t, training=True)
        q = critic_probs(run, seen_by_actor.critics, np.hstack([obs, action]), training=False) @ SUPPORT
        return np.mean(ALPHA * log_prob - q.min(axis=0))

    for name, loss_of, network, opt_state in (
        ("critic_loss", critic_loss, state.critics, after.critic_moments),
        ("actor_loss", actor_loss, state.actor, after.actor_moments),
    ):
        assert metrics[name] == pytest.approx(loss_of(network["params"]), rel=1e-3)
        direction, slope = by_hand.slope(loss_of, network["params"])
        assert by_hand.slope_seen_by_adam(opt_state, direction) == pytest.approx(slope, rel=5e-3)
    q = critic_probs(run, state.critics, joint, training=True)[:, :BATCH] @ SUPPORT
    np.testing.assert_allclose(priorities, np.abs(q - target @ SUPPORT).mean(axis=0), atol=1e-3)
    entropy = -sample(run, state.actor, actor_input, noise_t, training=True)[1].mean()
    alpha_slope = by_hand.slope_seen_by_adam(after.alpha_moments, 1.0)
    assert alpha_slope == pytest.approx(ALPHA * (entropy - target_entropy), rel=1e-3)

    for variables in (first.actor, first.critics, after.actor, after.critics):
        assert_projected(run, variables)
    # Adam's first step is the learning rate, against the gradient's sign. Only then are the weights projected.
    old, mu, new = (
        tree["body0"] for tree in (state.critics["params"], after.critic_moments.mu, after.critics["params"])
    )
    stepped = jax.tree.map(lambda value, mean: value - 0.01 * mean / (np.abs(mean) + 1e-9), old, mu)
    kernel = stepped["Dense_1"]["kernel"]
    np.testing.assert_allclose(new["Dense_1"]["kernel"], kernel / np.linalg.norm(kernel, axis=0), atol=1e-4)
    norm = np.array([stepped["BatchNorm_1"]["scale"], stepped["BatchNorm_1"]["bias"]])
    factor = 1 if run == "XQC" else np.sqrt(norm.shape[1]) / np.linalg.norm(norm)
    np.testing.assert_allclose([new["BatchNorm_1"]["scale"], new["BatchNorm_1"]["bias"]], factor * norm, atol=1e-4)
    networks = (after.target_critics, state.target_critics, after.critics)
    for new, old, online in zip(*(jax.tree.leaves(each["params"]) for each in networks), strict=True):
        np.testing.assert_allclose(new, TAU * online + (1 - TAU) * old, atol=1e-6)

    def input_mean(network, body):
        return network["batch_stats"][body]["BatchNorm_0"]["mean"]

    expected = 0.99 * input_mean(state.critics, "body1") + 0.01 * joint.mean(axis=0)
    np.testing.assert_allclose(input_mean(after.critics, "body1"), expected, atol=1e-5)
    expected = 0.99 * input_mean(state.actor, "body") + 0.01 * actor_input.mean(axis=0)
    np.testing.assert_allclose(input_mean(after.actor, "body"), expected, atol=1e-5)
    states = [update(state, batch, KEY, Clock(number, 0))[0] for number in (1, 2, 3)]
    assert [each.actor_moments.count for each in states] == ([0, 0, 1] if run == "XQC" else [0, 1, 0])
    when_skipped = expected if run == "XQC" else input_mean(state.actor, "body")
    np.testing.assert_allclose(input_mean(states[0].actor, "body"), when_skipped, atol=1e-5)


def test_the_projection_shares_each_atom_between_its_neighbours_and_clips_at_the_ends():
    support = np.linspace(-1, 3, 5, dtype=np.float32)
    atoms = np.float32([[-7, -1, 0.25, 3, 9], [2, 2, 2, 2, 2]])
    probs = np.float32([[0.1, 0.1, 0.4, 0.15, 0.25], [0.2] * 5])
    expected = [[0.2, 0.3, 0.1, 0, 0.4], [0, 0, 0, 1, 0]]
    np.testing.assert_allclose(scattered_projection(atoms, probs, support), expected, atol=1e-6)


def xqc_parameters(inputs, width, outputs):
    return 2 * inputs + inputs * width + 3 * width**2 + 4 * 2 * width + (width + 1) * outputs


def flash_parameters(inputs, width, outputs):
    block = 2 * 4 * width**2 + 2 * (4 * width + width)
    return 2 * inputs + inputs * width + 2 * block + width + (width + 1) * outputs


@pytest.mark.long
@pytest.mark.parametrize(
    ("config", "critic", "actor", "published_millions", "batch_size", "updates_per_step"),
    [
        ("halfcheetah-xqc-gpu", xqc_parameters(23, 512, 101), xqc_parameters(17, 256, 12), 0.85, 256, 2),
        ("halfcheetah-flashsac-gpu", flash_parameters(23, 256, 101), flash_parameters(17, 128, 12), 1.1, 512, 1),
    ],
)
def test_a_published_size_has_its_parameters_and_takes_updates(
    config, critic, actor, published_millions, batch_size, updates_per_step
):
    specs = Specs((LeafSpec((), (17,), "float32"),), ActionSpec((6,), "float32", low=(-1,) * 6, high=(1,) * 6))
    (experiment,) = load_experiments(config)
    settings = experiment.settings
    assert (settings.train_batch_size, settings.updates_per_env_step) == (batch_size, updates_per_step)
    learner = make_plan(settings, specs, {}).make_learner()
    state = learner.state.algorithm
    sizes = [sum(leaf.size for leaf in jax.tree.leaves(each["params"])) for each in (state.critics, state.actor)]
    assert sizes == [2 * critic, actor]
    assert critic / 1e6 == pytest.approx(published_millions, rel=0.015)
    assert count_networks(settings, specs).weights == pytest.approx(sum(sizes), rel=0.01)

    rng, rows = np.random.default_rng(0), 3 * batch_size
    block = Block(
        frames=(rng.normal(size=(rows, 2, 17)).astype(np.float32),),
        shift=np.ones(rows, np.uint8),
        action=rng.uniform(-1, 1, (rows, 6)).astype(np.float32),
        reward=np.ones(rows, np.float32),
        discount=np.zeros(rows, np.float32),
        weight=np.ones(rows, np.float32),
        id=np.arange(rows),
    )
    first, second = (learner.train(TrainRequest(block, 3, 0)) for _ in range(2))
    assert second.metrics["critic_loss"] < first.metrics["critic_loss"]
    assert learner.state.algorithm.actor_moments.count == 6 // settings.policy_delay
