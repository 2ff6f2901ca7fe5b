"""The losses with which the offline algorithms stay close to the logged actions, as pure functions of arrays.

`losses.py` defines the symbols and the shapes. Here D is the number of an action's dimensions.
"""

import math

import jax
import jax.numpy as jnp

LARGEST_EXPONENT = 3.0
SMALLEST_Q_SCALE = 1e-6  # keeps a critic that outputs only zeros from causing a division by zero


def squared_distance(action: jax.Array, logged_action: jax.Array) -> jax.Array:
    """Returns |a - b|^2 as [B], summed over the dimensions of two actions of shape [B, D]."""
    assert action.shape == logged_action.shape, (action.shape, logged_action.shape)
    return jnp.square(action - logged_action).sum(axis=-1)


def normalised_q(q: jax.Array) -> jax.Array:
    """Returns mean(Q) / mean(|Q|), with no gradient through the divisor, so that the rewards' scale drops out."""
    scale = jax.lax.stop_gradient(jnp.abs(q).mean())
    return q.mean() / jnp.maximum(scale, SMALLEST_Q_SCALE)


def expectile_loss(errors: jax.Array, expectile: float) -> jax.Array:
    """Returns |expectile - 1[u < 0]| u^2 for each error u, the target minus the prediction."""
    return jnp.where(errors < 0, 1 - expectile, expectile) * jnp.square(errors)


def scale_free_beta(advantage: jax.Array) -> jax.Array:
    """Returns 3 / max|u| over a batch's advantages u, with which their weights do not depend on the rewards' scale.

    For Gaussian advantages that is about 1 / std(u). They mostly have heavy tails, and a beta from their standard
    deviation would then give a few transitions all the weight.
    """
    return LARGEST_EXPONENT / jnp.maximum(jnp.abs(advantage).max(), SMALLEST_Q_SCALE)


def advantage_weights(advantage: jax.Array, beta: jax.Array | float, limit: float) -> jax.Array:
    """Returns min(exp(beta u), limit) for each advantage u."""
    return jnp.exp(jnp.minimum(beta * advantage, math.log(limit)))


def gaussian_log_prob(value: jax.Array, mean: jax.Array, log_std: jax.Array) -> jax.Array:
    """Returns the log density of a diagonal Gaussian as [B], for values of shape [B, D]."""
    standardised = (value - mean) * jnp.exp(-log_std)
    return (-0.5 * jnp.square(standardised) - log_std - 0.5 * math.log(2 * math.pi)).sum(axis=-1)


def conservative_gap(scores: jax.Array, q_t: jax.Array, temperature: float, weight: jax.Array) -> jax.Array:
    """Returns CQL's penalty for each critic, [C]: mean(w (T logsumexp(scores / T) - Q(s, a))).

    `scores` is [C, B, N], with the values of N actions at s. `q_t` is [C, B], with that of the logged action.
    """
    assert scores.shape[:2] == q_t.shape, (scores.shape, q_t.shape)
    soft_maximum = temperature * jax.nn.logsumexp(scores / temperature, axis=-1)
    return (weight * (soft_maximum - q_t)).mean(axis=1)
