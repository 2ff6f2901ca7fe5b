"""Checks DDPG's and TD3's updates against NumPy."""

import by_hand
import jax
import numpy as np
import pytest
from making import plan_for, random_request

from headrace.learner.algorithms.base import Clock, build_algorithm
from headrace.learner.batches import to_batch

pytestmark = pytest.mark.slow

KEY, TAU = jax.random.PRNGKey(3), 0.1


def set_up(run, **config):
    """Returns the settings, a jitted update, a state whose four networks all differ, and a block with its batch."""
    plan = plan_for(run, train_batch_size=16, tau=TAU, **config)
    algorithm = build_algorithm(plan.settings, plan.specs)
    state = jax.jit(algorithm.init)(KEY)
    names = ("actor", "critics", "target_actor", "target_critics")
    state = state._replace(**{name: by_hand.shaken(getattr(state, name), seed) for seed, name in enumerate(names)})
    block = random_request(plan, 1).block
    return plan.settings, jax.jit(algorithm.update), state, block, to_batch(block, plan.specs, 1)


def q_by_hand(critics, obs, action):
    return by_hand.critics(critics, np.hstack([obs, action]))[..., 0]


@pytest.mark.parametrize(
    ("run", "config"),
    [
        ("DDPG", {"l2_reg": 0.01}),
        ("APEX_DDPG", {"use_huber": True, "huber_threshold": 0.5, "target_network_update_freq": 0}),
        ("TD3", {"target_noise": 0.6}),
        ("TD3", {"target_noise": 0.6, "noise_units": "normalized"}),
    ],
)
def test_both_losses_and_their_gradients_match_a_hand_computation(run, config):
    settings, update, state, block, batch = set_up(run, **config)
    after, priorities, metrics = update(state, batch, KEY, Clock(2, 0))
    obs, next_obs = block.frames[0].swapaxes(0, 1)
    action = (block.action - [0, 400]) / [1, 100]  # from the env's bounds to [-1, 1]

    action_tp1 = np.tanh(by_hand.actor(state.target_actor, next_obs))
    if run == "TD3":
        half_range = [1, 1] if "noise_units" in config else [1, 100]  # the env's second dimension is much wider
        noise = np.clip(0.6 * jax.random.normal(jax.random.split(KEY, 3)[0], (16, 2)), -0.5, 0.5)
        action_tp1 = np.clip(action_tp1 + np.asarray(noise) / half_range, -1, 1)
    target = block.reward + block.discount * q_by_hand(state.target_critics, next_obs, action_tp1).min(axis=0)

    def decay(params):
        kernels = [leaf for path, leaf in jax.tree.leaves_with_path(params) if path[-1].key == "kernel"]
        return settings.l2_reg / 2 * sum((np.asarray(kernel, float) ** 2).sum() for kernel in kernels)

    def critic_loss(params):
        errors = q_by_hand(params, obs, action) - target
        losses = 0.25 * by_hand.huber(errors / 0.5) if settings.use_huber else errors**2 / 2
        return (block.weight * losses).mean(axis=1).sum() + decay(params)

    def actor_loss(params):
        return decay(params) - q_by_hand(after.critics, obs, np.tanh(by_hand.actor(params, obs)))[0].mean()

    assert len(q_by_hand(state.critics, obs, action)) == (2 if run == "TD3" else 1)
    np.testing.assert_allclose(priorities, np.abs(q_by_hand(state.critics, obs, action)[0] - target), atol=1e-3)
    for name, loss_of, params, opt_state in (
        ("critic_loss", critic_loss, state.critics, after.critic_moments),
        ("actor_loss", actor_loss, state.actor, after.actor_moments),
    ):
        assert metrics[name] == pytest.approx(loss_of(params), rel=1e-3)
        direction, expected = by_hand.slope(loss_of, params)
        assert by_hand.slope_seen_by_adam(opt_state, direction) == pytest.approx(expected, rel=2e-3)
    for new, old, online in zip(*map(jax.tree.leaves, (after[2:4], state[2:4], after[:2])), strict=True):
        np.testing.assert_allclose(new, TAU * online + (1 - TAU) * old, atol=1e-6)


def test_td3_delays_its_actor_but_not_its_targets():
    _, update, state, _, batch = set_up("TD3", policy_delay=3)
    for number in range(1, 7):
        after = update(state, batch, KEY, Clock(number, 0))[0]
        moved = [
            any((a != b).any() for a, b in zip(*map(jax.tree.leaves, pair), strict=True))
            for pair in zip(after[:4], state[:4], strict=True)
        ]
        assert moved == [number % 3 == 0, True, True, True]
        state = after
