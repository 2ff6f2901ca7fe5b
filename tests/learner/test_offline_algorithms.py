"""Checks the losses of BC, TD3+BC, IQL and CQL, and their gradients, against NumPy."""

import by_hand
import jax
import numpy as np
import pytest
from making import CONTINUOUS, DISCRETE, plan_for, random_request

from headrace.learner.algorithms.base import Clock, build_algorithm
from headrace.learner.batches import to_batch

pytestmark = pytest.mark.slow

KEY, SIZE = jax.random.PRNGKey(3), 16
NETWORKS = ("actor", "critics", "target_actor", "target_critics", "value")


class Update:
    """One update of a state whose networks all differ, with its batch as plain arrays."""

    def __init__(self, run, specs, extras=None, **config):
        plan = plan_for(run, specs, train_batch_size=SIZE, **config)
        algorithm = build_algorithm(plan.settings, specs)
        state = by_hand.zeros(algorithm)
        names = [name for name in NETWORKS if name in state._fields]
        shaken = {name: by_hand.shaken(getattr(state, name), seed) for seed, name in enumerate(names)}
        self.state = state._replace(**shaken)
        self.block = block = random_request(plan, 1).block
        batch = to_batch(block, specs, 1)._replace(extras=extras or {})
        self.at = lambda number: update(self.state, batch, KEY, Clock(number, 0))
        update = jax.jit(algorithm.update)
        self.after, self.priorities, self.metrics = self.at(2)
        self.obs, self.next_obs = block.frames[0].swapaxes(0, 1)
        self.action = block.action if specs.action.discrete else (block.action - [0, 400]) / [1, 100]

    def check(self, metric, loss_of, network, moments):
        params = getattr(self.state, network)
        assert self.metrics[metric] == pytest.approx(loss_of(params), rel=1e-3)
        direction, expected = by_hand.slope(loss_of, params)
        assert by_hand.slope_seen_by_adam(getattr(self.after, moments), direction) == pytest.approx(expected, rel=3e-3)

    def q(self, critics, obs, action):
        if action.ndim == 1:
            return by_hand.critics(critics, obs)[:, np.arange(SIZE), action]
        return by_hand.critics(critics, np.hstack([obs, action]))[..., 0]

    def td_loss(self, q, target):
        return (self.block.weight * (q - target) ** 2 / 2).mean(axis=1).sum()


def actor_outputs(variables, obs):
    params = variables["params"]
    layers = params["body"].get("fcnet") or params["body"]["post_fcnet"]
    return by_hand.mlp(params["head"], by_hand.mlp(layers, obs, "relu", False), "relu", True)


def log_probs_of(logits, actions):
    return np.log(by_hand.softmax(logits))[np.arange(SIZE), actions]


def normal_density(value, mean, std):
    return np.exp(-(((value - mean) / std) ** 2) / 2) / (std * np.sqrt(2 * np.pi))


@pytest.mark.parametrize("specs", [CONTINUOUS, DISCRETE], ids=["continuous", "discrete"])
def test_bc(specs):
    u = Update("BC", specs)

    def loss(params):
        outputs = actor_outputs(params, u.obs)
        if specs.action.discrete:
            return -(u.block.weight * log_probs_of(outputs, u.action)).mean()
        return (u.block.weight[:, None] * (np.tanh(outputs) - u.action) ** 2).mean()

    u.check("loss", loss, "actor", "moments")


def normalised_critics(variables, inputs):
    params, values = variables["params"], []
    for index in range(2):
        body = params[f"body{index}"]
        x = by_hand.mlp(body["fcnet0"], inputs, "relu", False)
        x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-6)
        x = x * np.asarray(body["fcnet0_norm"]["scale"]) + np.asarray(body["fcnet0_norm"]["bias"])
        values.append(by_hand.mlp(params[f"head{index}"], x, "relu", True)[:, 0])
    return np.array(values)


@pytest.mark.parametrize("rebrac", [False, True])
def test_td3_bc(rebrac):
    rng = np.random.default_rng(5)
    extras = {"next_action": rng.uniform(-1, 1, (SIZE, 2)), "has_next_action": rng.integers(2, size=SIZE) * 1.0}
    keys = {"actor_bc_coef": 0.3, "critic_bc_coef": 0.7, "critic_layer_norm": True, "input": "data"}
    u = Update("TD3BC", CONTINUOUS, extras, **(keys if rebrac else {"alpha": 1.5}))
    q = (lambda critics, obs, action: normalised_critics(critics, np.hstack([obs, action]))) if rebrac else u.q

    noise = np.clip(0.2 * jax.random.normal(jax.random.split(KEY, 3)[0], (SIZE, 2)), -0.5, 0.5)
    action_tp1 = np.clip(np.tanh(actor_outputs(u.state.target_actor, u.next_obs)) + np.asarray(noise), -1, 1)
    value_tp1 = q(u.state.target_critics, u.next_obs, action_tp1).min(axis=0)
    if rebrac:
        value_tp1 -= 0.7 * extras["has_next_action"] * ((action_tp1 - extras["next_action"]) ** 2).sum(axis=1)
    target = u.block.reward + u.block.discount * value_tp1
    u.check("critic_loss", lambda params: u.td_loss(q(params, u.obs, u.action), target), "critics", "critic_moments")

    def policy_q(params):
        values = q(u.after.critics, u.obs, np.tanh(actor_outputs(params, u.obs)))
        return values.min(axis=0) if rebrac else values[0]

    scale = np.abs(policy_q(u.state.actor)).mean()

    def actor_loss(params):
        squares = (np.tanh(actor_outputs(params, u.obs)) - u.action) ** 2
        if rebrac:
            return 0.3 * squares.sum(axis=1).mean() - policy_q(params).mean() / scale
        return squares.mean() - 1.5 * policy_q(params).mean() / scale

    u.check("actor_loss", actor_loss, "actor", "actor_moments")


@pytest.mark.parametrize(("specs", "beta"), [(CONTINUOUS, 2), (DISCRETE, "auto")], ids=["continuous", "discrete"])
def test_iql(specs, beta):
    u = Update("IQL", specs, expectile=0.8, beta=beta, max_weight=0.3, tau=0.1)
    target_q = u.q(u.state.target_critics, u.obs, u.action).min(axis=0)

    def value(params, obs):
        return by_hand.critics(params, obs)[0, :, 0]

    def value_loss(params):
        error = target_q - value(params, u.obs)
        return (u.block.weight * np.abs(0.8 - (error < 0)) * error**2).mean()

    target = u.block.reward + u.block.discount * value(u.state.value, u.next_obs)
    advantage = target_q - value(u.state.value, u.obs)
    weights = np.minimum(np.exp(advantage * (3 / np.abs(advantage).max() if beta == "auto" else beta)), 0.3)
    assert weights.min() < weights.max() == 0.3

    def actor_loss(params):
        outputs = actor_outputs(params, u.obs)
        if specs.action.discrete:
            log_probs = log_probs_of(outputs, u.action)
        else:
            std = np.exp(params["params"]["log_std"])
            log_probs = np.log(normal_density(u.action, np.tanh(outputs), std)).sum(axis=1)
        return -(u.block.weight * weights * log_probs).mean()

    u.check("value_loss", value_loss, "value", "value_moments")
    u.check("critic_loss", lambda params: u.td_loss(u.q(params, u.obs, u.action), target), "critics", "critic_moments")
    u.check("actor_loss", actor_loss, "actor", "actor_moments")
    trees = (u.after.target_critics, u.state.target_critics, u.after.critics)
    for new, old, online in zip(*map(jax.tree.leaves, trees), strict=True):
        np.testing.assert_allclose(new, 0.1 * online + 0.9 * old, atol=1e-6)


def squashed(actor, obs, noise):
    """Returns a tanh-squashed Gaussian's actions for this noise, and their log densities."""
    mean, log_std = np.split(actor_outputs(actor, obs), 2, axis=1)
    std = np.exp(np.clip(log_std, -5, 2))
    unsquashed = mean + std * np.asarray(noise, float)
    return np.tanh(unsquashed), np.log(normal_density(unsquashed, mean, std) * np.cosh(unsquashed) ** 2).sum(axis=1)


@pytest.mark.parametrize("keys", [{}, {"deterministic_backup": False, "bc_iters": 2}], ids=["plain", "cloning"])
def test_continuous_cql(keys):
    u = Update("CQL", CONTINUOUS, num_actions=3, temperature=0.5, min_q_weight=2, **keys)
    key_t, key_tp1, sample_key, _, _ = jax.random.split(KEY, 5)
    action_tp1, log_prob_tp1 = squashed(u.state.actor, u.next_obs, jax.random.normal(key_tp1, (SIZE, 2)))
    value_tp1 = u.q(u.state.target_critics, u.next_obs, action_tp1).min(axis=0) - (log_prob_tp1 if keys else 0)
    target = u.block.reward + u.block.discount * value_tp1  # The temperature alpha is 1.

    uniform_key, *policy_keys = jax.random.split(sample_key, 3)
    uniform = np.asarray(jax.random.uniform(uniform_key, (SIZE, 3, 2), minval=-1, maxval=1))
    proposals = [(uniform[:, index], np.log(1 / 4)) for index in range(3)]
    for obs, key in zip((u.obs, u.next_obs), policy_keys, strict=True):
        proposals += [
            squashed(u.state.actor, obs, noise) for noise in jax.random.normal(key, (SIZE, 3, 2)).swapaxes(0, 1)
        ]

    def critic_loss(params):
        q_t = u.q(params, u.obs, u.action)
        terms = [np.exp((u.q(params, u.obs, action) - log_density) / 0.5) for action, log_density in proposals]
        gaps = (u.block.weight * (0.5 * np.log(sum(terms)) - q_t)).mean(axis=1)
        return u.td_loss(q_t, target) + 2 * gaps.sum() / 2

    def actor_loss(params, clones=bool(keys)):
        action, log_prob = squashed(params, u.obs, jax.random.normal(key_t, (SIZE, 2)))
        if not clones:
            return (log_prob - u.q(u.after.critics, u.obs, action).min(axis=0)).mean()
        mean, log_std = np.split(actor_outputs(params, u.obs), 2, axis=1)
        logged = np.clip(u.action, -0.999, 0.999)
        density = normal_density(np.arctanh(logged), mean, np.exp(np.clip(log_std, -5, 2))) / (1 - logged**2)
        return (log_prob - np.log(density).sum(axis=1)).mean()

    u.check("critic_loss", critic_loss, "critics", "critic_moments")
    u.check("actor_loss", actor_loss, "actor", "actor_moments")
    if keys:
        u.after, _, metrics = u.at(3)
        assert metrics["actor_loss"] == pytest.approx(actor_loss(u.state.actor, clones=False), rel=1e-3)


@pytest.mark.parametrize("threshold", [None, 0.01, 100])
def test_discrete_cql(threshold):
    u = Update("CQL", DISCRETE, **({"lagrangian": True, "lagrangian_thresh": threshold} if threshold else {}))
    action_tp1 = by_hand.critics(u.state.critics, u.next_obs).min(axis=0).argmax(axis=1)
    target = u.block.reward + u.block.discount * u.q(u.state.target_critics, u.next_obs, action_tp1).min(axis=0)

    def loss(params):
        q_t = u.q(params, u.obs, u.action)
        gaps = (u.block.weight * (np.log(np.exp(by_hand.critics(params, u.obs)).sum(axis=2)) - q_t)).mean(axis=1)
        return u.td_loss(q_t, target) + gaps.sum() / 2

    u.check("critic_loss", loss, "critics", "critic_moments")
    if threshold:  # Adam's first step is the learning rate. The multiplier grows if the gap is above the threshold.
        direction = np.sign(u.metrics["conservative_gap"] - threshold)
        assert direction == (1 if threshold < 1 else -1)
        assert u.after.log_multiplier["params"] == pytest.approx(direction * 1e-3, rel=1e-3)
