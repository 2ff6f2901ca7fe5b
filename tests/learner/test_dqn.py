import by_hand
import jax
import numpy as np
import pytest
from making import plan_for, random_draw

from headrace.learner.algorithm import Clock, build_algorithm
from headrace.learner.batches import to_batch


def q_by_hand(params, obs):
    params = params["params"]
    features = by_hand.mlp(params["trunk"]["MLP_0"], obs, "tanh", last_is_linear=False)
    advantage = by_hand.mlp(params["advantage"], features, "relu", last_is_linear=True)
    if "value" not in params:
        return advantage
    value = by_hand.mlp(params["value"], features, "relu", last_is_linear=True)
    return value + advantage - advantage.mean(axis=1, keepdims=True)


def set_up(**config):
    plan = plan_for(**{"hiddens": [5], "train_batch_size": 16, "grad_clip": None, **config})
    algorithm = build_algorithm(plan.settings, plan.specs)
    state = jax.jit(algorithm.init)(jax.random.PRNGKey(0))
    state = state._replace(online=by_hand.shaken(state.online, 1), target=by_hand.shaken(state.online, 2))
    block = random_draw(plan, 1).block
    return algorithm, state, block, to_batch(block, plan.specs, 1)


@pytest.mark.parametrize(
    ("double_q", "dueling", "loss"),
    [(True, True, "huber"), (False, True, "mse"), (True, False, "mse"), (False, False, "huber")],
)
def test_loss_priorities_and_gradient_match_a_hand_computation(double_q, dueling, loss):
    algorithm, state, block, batch = set_up(double_q=double_q, dueling=dueling, td_error_loss_fn=loss)
    assert ("value" in state.online["params"]) == dueling
    obs, next_obs, rows = block.frames[0][:, 0], block.frames[0][:, 1], np.arange(16)
    chosen = q_by_hand(state.online if double_q else state.target, next_obs).argmax(axis=1)
    target = block.reward + block.discount * q_by_hand(state.target, next_obs)[rows, chosen]

    def errors(params):
        return q_by_hand(params, obs)[rows, block.action] - target

    def loss_of(params):
        return np.mean(block.weight * (by_hand.huber(errors(params)) if loss == "huber" else errors(params) ** 2))

    after, priorities, metrics = jax.jit(algorithm.update)(state, batch, jax.random.PRNGKey(0), Clock(1, 0))
    np.testing.assert_allclose(priorities, np.abs(errors(state.online)), atol=1e-4)
    assert metrics["loss"] == pytest.approx(loss_of(state.online), rel=1e-4)
    direction, expected = by_hand.slope(loss_of, state.online)
    assert by_hand.slope_seen_by_adam(after.moments, direction) == pytest.approx(expected, rel=1e-3)


def test_a_runners_priorities_are_td_errors_of_the_online_network():
    algorithm, state, block, batch = set_up()
    q_t, q_tp1 = (q_by_hand(state.online, block.frames[0][:, at]) for at in (0, 1))
    expected = np.abs(block.reward + block.discount * q_tp1.max(axis=1) - q_t[np.arange(16), block.action])
    np.testing.assert_allclose(jax.jit(algorithm.priorities)(state.online, batch), expected, atol=1e-4)


def test_the_step_follows_the_learning_rate_schedule_and_gradients_are_clipped():
    algorithm, state, _, batch = set_up(lr=[[0, 0.1], [1000, 0.02]], grad_clip=0.01)
    update = jax.jit(algorithm.update)
    for env_steps, rate in ((0, 0.1), (500, 0.06), (5000, 0.02)):
        after = update(state, batch, jax.random.PRNGKey(0), Clock(1, env_steps))[0]
        moves = jax.tree.map(lambda new, old: np.abs(new - old).max(), after.online, state.online)
        assert max(jax.tree.leaves(moves)) == pytest.approx(rate, rel=1e-3)  # Adam's first step is the rate
    gradient = np.concatenate([10 * np.ravel(mu) for mu in jax.tree.leaves(after.moments[-1].mu)])
    assert np.linalg.norm(gradient) == pytest.approx(0.01, rel=1e-3)
