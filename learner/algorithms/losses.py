"""The algorithms' targets and losses, as pure functions of arrays. The offline terms are in `offline_losses.py`.

A name that ends in `_t` belongs to a transition's first observation s, and one that ends in `_tp1` to the
observation s' that it bootstraps from, which is n steps later with n-step returns. In the formulas:

    r      `reward`: the discounted sum of the transition's rewards
    d      `discount`: gamma^n, or 0 if the episode terminated
    w      `weight`: the importance weight from prioritized replay
    alpha  the temperature

Shapes are written with B for the batch, A for actions, C for critics, and N or M for atoms or quantiles.
No function here stops a gradient: the caller computes its targets from variables that it does not differentiate.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from headrace.learner.types import Params

# Targets


def td_target(reward: jax.Array, discount: jax.Array, value_tp1: jax.Array) -> jax.Array:
    """Returns the bootstrapped target y = r + d V(s'). All shapes are [B]."""
    _assert_broadcasts_to(value_tp1, reward, discount)
    return reward + discount * value_tp1


def q_learning_target(reward: jax.Array, discount: jax.Array, q_tp1: jax.Array) -> jax.Array:
    """Returns y = r + d max_a Q(s', a) as [B], from `q_tp1` of shape [B, A]."""
    return td_target(reward, discount, q_tp1.max(axis=-1))


def clipped_double_q_target(reward: jax.Array, discount: jax.Array, q_tp1: jax.Array) -> jax.Array:
    """Returns y = r + d min_i Q_i(s', a') as [B], from `q_tp1` of shape [C, B]."""
    return td_target(reward, discount, q_tp1.min(axis=0))


def soft_td_target(
    reward: jax.Array, discount: jax.Array, value_tp1: jax.Array, entropy_tp1: jax.Array, alpha: jax.Array
) -> jax.Array:
    """Returns y = r + d (V(s') + alpha H(s')), where H is the policy's entropy. All shapes but alpha's are [B]."""
    _assert_broadcasts_to(value_tp1, entropy_tp1, alpha)
    return td_target(reward, discount, value_tp1 + alpha * entropy_tp1)


def soft_q(q: jax.Array, alpha: jax.Array, log_prob: jax.Array) -> jax.Array:
    """Returns Q(s, a) - alpha log pi(a|s), the value of a sampled action with its entropy bonus, in `q`'s shape."""
    _assert_broadcasts_to(q, alpha, log_prob)
    return q - alpha * log_prob


def munchausen_reward(
    reward: jax.Array,
    discount: jax.Array,
    log_prob_t: jax.Array,
    log_probs_tp1: jax.Array,
    *,
    alpha: float,
    temperature: float,
    floor: float,
) -> jax.Array:
    """Returns r + alpha clip(T log pi(a|s), floor, 0) + d T H(pi(.|s')) as [B], where H is the entropy.

    That is all of Munchausen's target but d sum_b pi(b|s') Q(s', b). Here alpha is a weight, and T the temperature.
    `log_prob_t` is of the action taken, [B], and `log_probs_tp1` of every next action, [B, A].
    """
    _assert_broadcasts_to(reward, log_prob_t)
    bonus = alpha * jnp.clip(temperature * log_prob_t, floor, 0)
    entropy_tp1 = -(jnp.exp(log_probs_tp1) * log_probs_tp1).sum(axis=-1)
    return td_target(reward + bonus, discount, temperature * entropy_tp1)


def distributional_td_target(reward: jax.Array, discount: jax.Array, atoms_tp1: jax.Array | np.ndarray) -> jax.Array:
    """Returns y_j = r + d z_j as [B, N], for the atoms z of a return distribution, of shape [B, N] or [N]."""
    assert reward.ndim == discount.ndim == 1, (reward.shape, discount.shape)
    return reward[:, None] + discount[:, None] * atoms_tp1


def categorical_projection(atoms: jax.Array, probs: jax.Array, support: np.ndarray) -> jax.Array:
    """Projects distributions, with `atoms` and `probs` of shape [B, M], onto an evenly spaced `support` of shape [N].

        p'_i = sum_j p_j max(0, 1 - |clip(y_j) - z_i| / spacing)

    So each atom y_j gives its probability to the two points z of the support around it, or all of it to a point that
    it falls on. Returns [B, N].
    """
    assert atoms.ndim == 2, atoms.shape
    assert atoms.shape == probs.shape, (atoms.shape, probs.shape)
    points_per_unit = (len(support) - 1) / np.ptp(support)
    position = (jnp.clip(atoms, support[0], support[-1]) - support[0]) * points_per_unit
    distance = jnp.abs(position[:, :, None] - jnp.arange(len(support)))
    fraction = jnp.maximum(0, 1 - distance)
    return (probs[:, :, None] * fraction).sum(axis=1)


def categorical_td_target(
    reward: jax.Array, discount: jax.Array, logits_tp1: jax.Array, support: np.ndarray
) -> jax.Array:
    """Returns C51's target: the distribution of r + d Z(s', a'), projected onto the support.

    `logits_tp1`, which describes Z(s', a'), and the result are [B, N].
    """
    atoms = distributional_td_target(reward, discount, support)
    return categorical_projection(atoms, jax.nn.softmax(logits_tp1), support)


def truncation_probs(atoms: jax.Array, kept: int) -> jax.Array:
    """Returns TQC's truncated distribution: 1 / kept for the `kept` lowest atoms of each row, and 0 for the others.

    `atoms` and the result are [B, M]. Of equal atoms, the earlier ones count as lower.
    """
    assert atoms.ndim == 2, atoms.shape
    own = atoms[:, :, None]
    other = atoms[:, None, :]
    index = jnp.arange(atoms.shape[1])
    other_is_lower = (other < own) | ((other == own) & (index < index[:, None]))
    rank = other_is_lower.sum(axis=-1)
    return (rank < kept) / kept


# Losses of Q-networks and critics


def q_learning_loss(q_t: jax.Array, target_t: jax.Array, huber: bool) -> tuple[jax.Array, jax.Array]:
    """Returns each transition's loss and its absolute TD error |e|, where e = Q(s, a) - y. All shapes are [B].

    The loss is e^2. With `huber` it is e^2 / 2 up to |e| = 1, and |e| - 1/2 beyond.
    """
    _assert_broadcasts_to(q_t, target_t)
    td_errors = q_t - target_t
    loss = optax.huber_loss(td_errors) if huber else jnp.square(td_errors)
    return loss, jnp.abs(td_errors)


def categorical_loss(logits_t: jax.Array, target_probs: jax.Array) -> jax.Array:
    """Returns each transition's cross-entropy, -sum_i p_i log softmax(logits)_i, as [B]. The inputs are [B, N]."""
    assert logits_t.shape == target_probs.shape, (logits_t.shape, target_probs.shape)
    return optax.softmax_cross_entropy(logits_t, target_probs)


def weighted_mean(losses: jax.Array, weight: jax.Array) -> jax.Array:
    """Returns the batch's loss, mean(w loss), from each transition's. Both inputs are [B]."""
    _assert_broadcasts_to(losses, weight)
    return jnp.mean(weight * losses)


def critic_loss(td_errors: jax.Array, weight: jax.Array, huber_threshold: float | None) -> jax.Array:
    """Returns sum_i mean(w e_i^2 / 2), from the TD errors e_i = Q_i(s, a) - y of all critics, of shape [C, B].

    With a `huber_threshold`, the Huber loss replaces e^2 / 2. The squared error is least at the mean of the targets,
    and the Huber loss nearer to their median.
    """
    assert td_errors.ndim == 2, td_errors.shape
    _assert_broadcasts_to(td_errors, weight)
    if huber_threshold is None:
        losses = jnp.square(td_errors) / 2
    else:
        losses = optax.huber_loss(td_errors, delta=huber_threshold)
    return (weight * losses).mean(axis=1).sum()


def quantile_regression_loss(
    quantiles_t: jax.Array, fractions_t: jax.Array, target_t: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns each transition's loss and its absolute error, both [B], as QR-DQN and IQN reduce them.

        loss = sum_k mean_j |tau_k - 1[e_jk < 0]| huber(e_jk),  error = sum_k mean_j |e_jk|,  e_jk = y_j - theta_k

    The quantiles theta and their fractions tau are [B, N], and the equally likely targets y are [B, M].
    """
    assert quantiles_t.shape == fractions_t.shape, (quantiles_t.shape, fractions_t.shape)
    assert target_t.shape[:-1] == quantiles_t.shape[:-1], (target_t.shape, quantiles_t.shape)
    errors = target_t[:, None, :] - quantiles_t[:, :, None]  # [B, N, M]
    pair_losses = _asymmetric_huber(errors, fractions_t[:, :, None])
    return pair_losses.mean(axis=2).sum(axis=1), jnp.abs(errors).mean(axis=2).sum(axis=1)


def quantile_huber_loss(
    quantiles_t: jax.Array, target_atoms: jax.Array, target_probs: jax.Array, weight: jax.Array
) -> jax.Array:
    """Returns the quantile regression loss of `quantiles_t` [C, B, N] against a distribution of atoms [B, M].

        loss = mean(w sum_j p_j |tau_k - 1[e_jk < 0]| huber(e_jk)),  e_jk = y_j - theta_k,  tau_k = (k + 1/2) / N

    The mean is over critics, transitions and the quantiles theta_k. The Huber threshold is 1.
    """
    _, batch_size, num_quantiles = quantiles_t.shape
    assert target_atoms.shape == target_probs.shape, (target_atoms.shape, target_probs.shape)
    assert target_atoms.shape[:-1] == (batch_size,), (target_atoms.shape, quantiles_t.shape)
    errors = target_atoms[None, :, None, :] - quantiles_t[..., None]  # [C, B, N, M]
    taus = (jnp.arange(num_quantiles)[:, None] + 0.5) / num_quantiles
    pair_losses = _asymmetric_huber(errors, taus)
    quantile_losses = (pair_losses * target_probs[:, None]).sum(axis=-1)
    return weighted_mean(quantile_losses.mean(axis=(0, 2)), weight)


def _asymmetric_huber(errors: jax.Array, fractions: jax.Array) -> jax.Array:
    """Returns |tau - 1[e < 0]| huber(e), whose expectation is least near the quantile at the fraction tau."""
    return jnp.abs(fractions - (errors < 0)) * optax.huber_loss(errors)


# Losses of actors and of the temperature


def deterministic_actor_loss(mean_q_t: jax.Array, penalty: jax.Array | float) -> jax.Array:
    """Returns penalty - mean(Q(s, mu(s))) for scalars. Descending it follows the deterministic policy gradient."""
    _assert_broadcasts_to(mean_q_t, penalty)
    return penalty - mean_q_t


def soft_actor_loss(value_t: jax.Array, entropy_t: jax.Array, alpha: jax.Array) -> jax.Array:
    """Returns -mean(V(s) + alpha H(s)), from the policy's expected Q-value V and its entropy H, both [B]."""
    _assert_broadcasts_to(value_t, entropy_t, alpha)
    return -jnp.mean(value_t + alpha * entropy_t)


def temperature_loss(log_alpha: jax.Array, excess_entropy: jax.Array) -> jax.Array:
    """Returns log(alpha) (H - target H) for scalars, which lowers alpha while the entropy H is above its target."""
    _assert_broadcasts_to(log_alpha, excess_entropy)
    return log_alpha * excess_entropy


def l2_penalty(params: Params, coefficient: float) -> jax.Array | float:
    """Returns coefficient / 2 times the sum of the squared weights. Biases, and other vectors, are left out."""
    kernels = [leaf for leaf in jax.tree.leaves(params) if leaf.ndim > 1]
    return coefficient / 2 * sum(jnp.square(kernel).sum() for kernel in kernels)


def _assert_broadcasts_to(reference: ArrayLike, *others: ArrayLike) -> None:
    """Asserts that arithmetic with `others` keeps the reference's shape. [B] with [B, 1] would silently give [B, B]."""
    shapes = [jnp.shape(array) for array in (reference, *others)]
    assert jnp.broadcast_shapes(*shapes) == shapes[0], shapes
