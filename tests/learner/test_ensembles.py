"""Checks the keys that make DroQ and RLPD of SAC: ensembles, layer normalisation, dropout and a delayed actor."""

from itertools import combinations

import by_hand
import jax
import numpy as np
import pytest
from making import CONTINUOUS, DISCRETE, experiment, plan_for, random_request

import headrace
from headrace.configs.loading.trials import load_experiments
from headrace.learner.algorithms.base import Clock, build_algorithm
from headrace.learner.algorithms.sac import squashed_sample
from headrace.learner.batches import to_batch
from headrace.learner.networks.torsos import RegularisedBody

pytestmark = pytest.mark.slow

ALPHA, KEY = 0.3, jax.random.PRNGKey(3)


def set_up(run, specs=CONTINUOUS, **keys):
    plan = plan_for(run, specs, train_batch_size=16, **keys)
    algorithm = build_algorithm(plan.settings, plan.specs)
    state = jax.jit(algorithm.init)(KEY)
    state = state._replace(critics=by_hand.shaken(state.critics, 1), target_critics=by_hand.shaken(state.critics, 2))
    return algorithm, state, jax.device_get(to_batch(random_request(plan, 1).block, plan.specs, 1))


def normalised_critics(variables, obs, action):
    params, values = variables["params"], []
    for index in range(len(params) // 2):
        body = params[f"body{index}"]
        x = by_hand.mlp({"Dense_0": body["Dense_0"]}, np.hstack([obs[0][:, 0], action]), "relu", True)
        x = (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + 1e-6)
        x = np.maximum(x * body["LayerNorm_0"]["scale"] + body["LayerNorm_0"]["bias"], 0)
        values.append(by_hand.mlp(params[f"head{index}"], x, "relu", True)[:, 0])
    return np.array(values)


def test_rlpds_target_is_the_lower_of_a_random_pair_and_its_delayed_actor_follows_the_mean():
    keys = {"num_critics": 3, "num_target_critics": 2, "critic_layer_norm": True, "actor_q": "mean", "policy_delay": 2}
    algorithm, state, batch = set_up("SAC", initial_alpha=ALPHA, deterministic_backup=True, **keys)
    update = jax.jit(algorithm.update)
    q_t = normalised_critics(state.critics, batch.obs, batch.action)
    pairs = []
    for number in range(1, 21):
        key = jax.random.PRNGKey(number)
        after, _, metrics = update(state, batch, key, Clock(number, 0))
        key_t, key_tp1 = jax.random.split(key, 4)[:2]
        action_tp1, _ = squashed_sample(algorithm.actor(state.actor, batch.next_obs), key_tp1)
        q_tp1 = normalised_critics(state.target_critics, batch.next_obs, action_tp1)
        for pair in combinations(range(3), 2):
            errors = q_t - batch.reward - batch.discount * q_tp1[list(pair)].min(axis=0)
            if metrics["critic_loss"] == pytest.approx((batch.weight * errors**2 / 2).mean(axis=1).sum(), rel=1e-5):
                pairs.append(pair)
                break
        assert after.actor_moments.count == after.alpha_moments.count == (number % 2 == 0)
    assert len(pairs) == 20
    assert len(set(pairs)) == 3
    action_t, log_prob_t = squashed_sample(algorithm.actor(state.actor, batch.obs), key_t)
    value = normalised_critics(after.critics, batch.obs, action_t).mean()
    assert metrics["actor_loss"] == pytest.approx(ALPHA * float(log_prob_t.mean()) - value, rel=1e-4)


def test_td3s_target_takes_the_lowest_of_all_critics_or_of_a_random_subset():
    keys = {"num_critics": 3, "num_target_critics": 1, "critic_layer_norm": True, "smooth_target_policy": False}
    algorithm, state, batch = set_up("TD3", **keys)
    action_tp1 = np.tanh(by_hand.actor(state.actor, batch.next_obs[0][:, 0]))
    each = batch.reward + batch.discount * normalised_critics(state.target_critics, batch.next_obs, action_tp1)
    target = jax.jit(algorithm.target)
    np.testing.assert_allclose(target(state.actor, state.target_critics, batch, None), each.min(axis=0), atol=1e-4)
    targets = [target(state.actor, state.target_critics, batch, jax.random.PRNGKey(seed)) for seed in range(20)]
    distances = np.abs(np.array(targets)[:, None] - each).max(axis=-1)
    assert distances.min(axis=1).max() < 1e-4
    assert set(distances.argmin(axis=1)) == {0, 1, 2}


def test_dropout_drops_its_share_of_units_before_the_activation_and_only_in_training():
    network = plan_for(
        "SAC", q_model_config={"fcnet_hiddens": [64], "fcnet_activation": "tanh"}
    ).settings.q_model_config
    body, x = RegularisedBody(CONTINUOUS, network, dropout=0.25), np.ones((200, 3), np.float32)
    variables = body.init(KEY, x)
    plain = by_hand.mlp(variables["params"], x, "tanh", last_is_linear=True)
    np.testing.assert_allclose(body.apply(variables, x), np.tanh(plain), atol=1e-5)
    dropped = np.asarray(body.apply(variables, x, None, True, rngs={"dropout": KEY}))
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.02)
    np.testing.assert_allclose(dropped, np.where(dropped == 0, 0, np.tanh(plain / 0.75)), atol=1e-5)


def test_the_target_critics_have_dropout_and_the_actor_has_none():
    algorithm, state, batch = set_up("SAC", DISCRETE, critic_dropout=0.5)
    policy = algorithm.actor(state.actor, batch.obs)
    # With discrete actions the value is an exact sum, so only dropout can make it depend on the key.
    value = jax.jit(algorithm.next_value_and_entropy)
    first, second = (value(policy, state.target_critics, batch.obs, jax.random.PRNGKey(seed))[0] for seed in (0, 1))
    assert not np.allclose(first, second)
    np.testing.assert_array_equal(algorithm.actor.train(state.actor, batch.obs, key=KEY)[0], policy)


def test_a_saved_state_goes_on_with_another_policy_delay():
    plain, delayed = (plan_for("SAC", policy_delay=delay).make_learner() for delay in (1, 3))
    request = random_request(plan_for("SAC"), 4)
    plain.train(request)
    delayed.restore(plain.snapshot()["learner"])
    delayed.train(request)
    plain.restore(delayed.snapshot()["learner"])
    state = plain.state.algorithm
    assert (state.critic_moments.count, state.actor_moments.count) == (8, 5)


@pytest.mark.parametrize(
    ("run", "keys", "message"),
    [
        ("SAC", {"num_target_critics": 3}, "the number of critics is 2"),
        ("DDPG", {"num_critics": 5, "num_target_critics": 2}, "set twin_q: true"),
        ("TQC", {"actor_q": "mean"}, "actor_q: is not supported by TQC"),
        ("XQC", {"critic_dropout": 0.1}, "critic_dropout: is not supported by XQC"),
        ("IQL", {"policy_delay": 2}, "policy_delay: is not supported by IQL"),
        ("FlashSAC", {"v_min": 5}, "must be below v_max"),
        ("IQL", {"input": "logged.npz", "scale_rewards": True}, "an offline run has none"),
        ("XQC", {"replay_buffer_config": {"worker_side_prioritization": True}}, "runners do not know the scale"),
    ],
)
def test_what_an_algorithm_cannot_honour_is_refused(run, keys, message):
    with pytest.raises(headrace.InputError, match=message):
        load_experiments(experiment(run, **keys))
