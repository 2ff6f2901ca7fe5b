"""Checks DQN's quantile heads and its Munchausen target against NumPy, and against values from sb3-contrib."""

import itertools

import by_hand
import jax
import numpy as np
import pytest
from making import DISCRETE, plan_for, random_request

from headrace.actors.policy.inference import Inference
from headrace.core.messages import Batch
from headrace.core.specs import LeafSpec, Specs
from headrace.learner.algorithms import losses
from headrace.learner.algorithms.base import Clock, build_algorithm
from headrace.learner.batches import to_batch

QUANTILES = {"num_quantiles": 3}
IMPLICIT = {"num_quantiles": 3, "implicit_quantiles": True}
ATOMS = {"num_atoms": 9, "v_min": -4, "v_max": 4}
MIDPOINTS = np.array([1 / 6, 3 / 6, 5 / 6])
KEY = np.zeros(2, np.uint32)


def set_up(specs=None, **config):
    """Returns the plan, the algorithm, and a state whose online and target networks differ."""
    plan = plan_for(specs=specs, **{"train_batch_size": 16, "grad_clip": None, "hiddens": [5]} | config)
    algorithm = build_algorithm(plan.settings, plan.specs)
    state = by_hand.zeros(algorithm)
    online, target = (by_hand.shaken(state.online, seed) for seed in (1, 2))
    return plan, algorithm, state._replace(online=online, target=target)


def outputs_by_hand(variables, obs, fractions=None):
    """Returns a dueling network's outputs, [batch, 4, outputs]. An implicit one gives one for each fraction."""
    params = variables["params"]
    features = by_hand.mlp(params["body"]["fcnet"], obs, "tanh", last_is_linear=False)

    def heads(inputs):
        advantage = by_hand.mlp(params["advantage"], inputs, "relu", last_is_linear=True).reshape(len(obs), 4, -1)
        value = by_hand.mlp(params["value"], inputs, "relu", last_is_linear=True)[:, None]
        return value + advantage - advantage.mean(axis=1, keepdims=True)

    if "fractions" not in params:
        return heads(features)
    columns = []
    for fraction in np.broadcast_to(MIDPOINTS if fractions is None else fractions, (len(obs), 3)).T:
        cosines = np.cos(np.pi * np.outer(np.asarray(fraction, float), np.arange(64)))
        columns.append(heads(features * by_hand.mlp(params["fractions"]["cosines"], cosines, "relu", False)))
    return np.concatenate(columns, axis=-1)


def loss_by_hand(quantiles, fractions, targets):
    """Returns one transition's loss and its priority."""
    loss = priority = 0
    for (quantile, fraction), target in itertools.product(zip(quantiles, fractions, strict=True), targets):
        loss += (fraction if target >= quantile else 1 - fraction) * by_hand.huber(target - quantile) / len(targets)
        priority += abs(target - quantile) / len(targets)
    return loss, priority


def test_the_quantile_loss_is_that_of_sb3_contrib():
    quantiles = np.float32([[-1.5, 0.25, 2], [0.5, 0.1, 3]])
    targets = np.float32([[0, 0.5, 4, -3], [1, 1, -0.2, 2.5]])
    drawn = np.float32([[0.9, 0.05, 0.4], [0.3, 0.7, 0.2]])
    # These are from `quantile_huber_loss` in sb3-contrib 2.9.2, called on one row at a time.
    for fractions, expected in ((np.tile(MIDPOINTS, (2, 1)), [1.882813, 0.711042]), (drawn, [3.614063, 1.81675])):
        loss, _ = losses.quantile_regression_loss(quantiles, fractions, targets)
        np.testing.assert_allclose(loss, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("double_q", [True, False])
def test_the_loss_priorities_and_gradient_of_qr_dqn_match_a_hand_computation(double_q):
    plan, algorithm, state = set_up(double_q=double_q, **QUANTILES)
    block = random_request(plan, 1).block
    obs, next_obs = block.frames[0].swapaxes(0, 1)
    rows = np.arange(16)
    chosen = outputs_by_hand(state.online if double_q else state.target, next_obs).mean(axis=-1).argmax(axis=1)
    targets = block.reward[:, None] + block.discount[:, None] * outputs_by_hand(state.target, next_obs)[rows, chosen]

    def losses_and_priorities(variables):
        quantiles = outputs_by_hand(variables, obs)[rows, block.action]
        return np.array([loss_by_hand(quantiles[row], MIDPOINTS, targets[row]) for row in rows]).T

    def loss_of(variables):
        return np.mean(block.weight * losses_and_priorities(variables)[0])

    after, priorities, metrics = jax.jit(algorithm.update)(state, to_batch(block, plan.specs, 1), KEY, Clock(1, 0))
    np.testing.assert_allclose(priorities, losses_and_priorities(state.online)[1], rtol=1e-4)
    assert metrics["loss"] == pytest.approx(loss_of(state.online), rel=1e-4)
    assert metrics["q_mean"] == pytest.approx(outputs_by_hand(state.online, obs)[rows, block.action].mean(), abs=1e-5)
    direction, expected = by_hand.slope(loss_of, state.online)
    assert by_hand.slope_seen_by_adam(after.moments, direction) == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
def test_an_implicit_network_is_trained_at_the_fractions_that_it_draws_for_each_observation():
    _, algorithm, state = set_up(**IMPLICIT)
    rng = np.random.default_rng(0)
    obs = rng.normal(size=(400, 1, 3)).astype(np.float32)
    targets = rng.normal(0, 2, (400, 5)).astype(np.float32)

    @jax.jit
    def outputs_and_losses(key):
        outputs, _ = algorithm.network.train(state.online, (obs,), key=key)
        return outputs, algorithm.losses(outputs[:, 2], targets)

    outputs, got = jax.device_get(outputs_and_losses(KEY))
    fractions = outputs[:, 0, 1]
    assert len(np.unique(fractions, axis=0)) == 400
    np.testing.assert_allclose(np.quantile(fractions, [0, 0.25, 0.5, 0.75, 1]), [0, 0.25, 0.5, 0.75, 1], atol=0.05)
    assert not np.array_equal(outputs_and_losses(KEY + 1)[0][:, 0, 1], fractions)
    quantiles = outputs_by_hand(state.online, obs[:, 0], fractions)
    np.testing.assert_allclose(outputs[:, :, 0], quantiles, atol=1e-3)
    expected = [loss_by_hand(quantiles[row, 2], fractions[row], targets[row]) for row in range(400)]
    np.testing.assert_allclose(np.transpose(got), expected, atol=1e-3)


@pytest.mark.parametrize("head", [QUANTILES, IMPLICIT])
def test_the_q_values_and_the_numpy_policy_use_the_mean_of_evenly_spaced_quantiles(head):
    plan, algorithm, state = set_up(**head)
    obs = np.random.default_rng(0).normal(0, 3, (50, 1, 3)).astype(np.float32)
    expected = outputs_by_hand(state.online, obs[:, 0]).mean(axis=-1)
    np.testing.assert_allclose(jax.jit(algorithm.action_values)(state.online, (obs,), None), expected, atol=1e-4)
    inference = Inference(plan.settings, plan.specs, envs=50)
    inference.load_vector(np.concatenate([leaf.ravel() for leaf in jax.tree.leaves(state.online)]))
    assert inference.without_jax().act([obs]).tolist() == expected.argmax(axis=1).tolist()


MASKED = Specs((LeafSpec(("action_mask",), (4,), "int8"),), DISCRETE.action, mask=0)
MASKS = np.int8(list(itertools.product([0, 1], repeat=4)))


def masked_batch():
    """Returns transitions whose observations are their masks. The empty mask is among them, and allows everything."""
    rng = np.random.default_rng(0)
    masks = MASKS[::-1]
    actions = np.array([rng.choice(np.flatnonzero(mask) if mask.any() else 4) for mask in masks])
    discount = rng.choice([0, 0.9, 0.81], 16, p=[0.2, 0.4, 0.4])
    return Batch((masks[:, None],), actions, rng.normal(0, 0.3, 16), discount, (MASKS[:, None],), np.ones(16))


@pytest.mark.parametrize("head", [QUANTILES, IMPLICIT])
def test_the_target_quantiles_are_those_of_the_best_legal_next_action(head):
    _, algorithm, state = set_up(MASKED, **head)
    batch = masked_batch()
    q_tp1 = outputs_by_hand(state.online, MASKS).mean(axis=-1)
    best = np.where(MASKS | ~MASKS.any(axis=1, keepdims=True), q_tp1, -np.inf).argmax(axis=1)
    assert (best != q_tp1.argmax(axis=1)).any()
    quantiles_tp1 = outputs_by_hand(state.target, MASKS)[np.arange(16), best]
    expected = batch.reward[:, None] + batch.discount[:, None] * quantiles_tp1
    np.testing.assert_allclose(jax.jit(algorithm.target)(state.online, state.target, batch, None), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("head", "double_q", "network"),
    [
        ({}, False, "target"),
        ({}, True, "online"),
        (QUANTILES, True, "target"),
        (IMPLICIT, False, "online"),
        (ATOMS, False, "target"),
    ],
)
def test_the_munchausen_target_matches_the_papers_formula_over_the_legal_actions(head, double_q, network):
    alpha, temperature, floor = 0.7, 0.2, -0.25
    keys = {"munchausen_alpha": alpha, "munchausen_temperature": temperature, "munchausen_clip": floor}
    _, algorithm, state = set_up(MASKED, munchausen=True, munchausen_network=network, double_q=double_q, **keys, **head)
    batch = masked_batch()
    support = np.linspace(-4, 4, 9)

    def policy(variables, mask):
        """Returns the probability of each legal action."""
        (outputs,) = outputs_by_hand(variables, mask[None])
        q = by_hand.softmax(outputs) @ support if head is ATOMS else outputs.mean(axis=-1)
        legal = np.flatnonzero(mask) if mask.any() else np.arange(4)
        return dict(zip(legal, by_hand.softmax(q[legal] / temperature), strict=True))

    expected, scaled_log_probs = [], []
    for row in range(16):
        policy_t = policy(getattr(state, network), batch.obs[0][row, 0])
        scaled_log_probs.append(temperature * np.log(policy_t[batch.action[row]]))
        reward = batch.reward[row] + alpha * max(scaled_log_probs[-1], floor)
        policy_tp1 = policy(state.online if double_q else state.target, MASKS[row])
        (outputs,) = outputs_by_hand(state.target, MASKS[row][None])
        if head is ATOMS:
            entropy = -sum(prob * np.log(prob) for prob in policy_tp1.values())
            returns = reward + batch.discount[row] * (support + temperature * entropy)
            probs = sum(prob * by_hand.softmax(outputs[action]) for action, prob in policy_tp1.items())
            expected.append([probs @ np.interp(returns, support, one_hot) for one_hot in np.eye(9)])
        else:
            value = sum(prob * (outputs[action] - temperature * np.log(prob)) for action, prob in policy_tp1.items())
            expected.append(reward + batch.discount[row] * value)
    assert any(floor < each < 0 for each in scaled_log_probs)
    assert min(scaled_log_probs) < floor
    got = jax.jit(algorithm.target)(state.online, state.target, batch, None)
    np.testing.assert_allclose(got, np.squeeze(expected), atol=1e-4)


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("head", [QUANTILES, IMPLICIT])
def test_the_learned_quantiles_spread_over_the_rewards_in_order(head):
    _, algorithm, _ = set_up(lr=[[0, 0.02], [1500, 0]], hiddens=[16], train_batch_size=64, **head)
    # Every transition ends its episode, with a reward from 0 to 30. Huber's threshold of 1 is small beside that.
    obs = (np.ones((64, 1, 3), np.float32),)
    batch = Batch(obs, np.zeros(64, int), np.linspace(0, 30, 64), np.zeros(64), obs, np.ones(64))

    def update(step, state):
        return algorithm.update(state, batch, jax.random.fold_in(KEY, step), Clock(step, step))[0]

    state = jax.jit(lambda: jax.lax.fori_loop(0, 1500, update, algorithm.init(KEY)))()
    np.testing.assert_allclose(algorithm.network(state.online, obs)[0, 0, 0], 30 * MIDPOINTS, atol=1.5)
