"""A critic head whose outputs are the logits of a distribution over fixed atoms, as in C51, XQC and FlashSAC.

    Q_i         = sum_j softmax(logits_i)_j z_j                      the atoms z are evenly spaced
    target      = the distribution of the critic with the lowest Q at (s', a'), backed up and projected onto z
    critic loss = the mean over the critics of mean(w cross-entropy(target, logits_i))

The actor maximises the lowest Q. A transition's priority is the mean over the critics of |Q_i - the target's mean|.
"""

from collections.abc import Callable
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import optax

from headrace.learner.algorithms import losses


@dataclass(frozen=True)
class CategoricalHead:
    """Reads each critic's outputs as the logits of `num_outputs` returns from `v_min` to `v_max`."""

    num_outputs: int
    v_min: float
    v_max: float

    @property
    def support(self) -> np.ndarray:
        return np.linspace(self.v_min, self.v_max, self.num_outputs, dtype=np.float32)

    def q_values(self, outputs: jax.Array) -> jax.Array:
        return jax.nn.softmax(outputs) @ self.support

    def policy_value(self, outputs: jax.Array) -> jax.Array:
        return self.q_values(outputs).min(axis=0)

    def target(self, outputs_tp1: jax.Array, backup: Callable[[jax.Array], jax.Array]) -> jax.Array:
        probs_tp1 = jax.nn.softmax(outputs_tp1)
        lowest = (probs_tp1 @ self.support).argmin(axis=0)
        lowest_probs = jnp.take_along_axis(probs_tp1, lowest[None, :, None], axis=0)[0]
        atoms = backup(jnp.broadcast_to(self.support, lowest_probs.shape))
        return scattered_projection(atoms, lowest_probs, self.support)

    def loss(
        self, outputs_t: jax.Array, target: jax.Array, weight: jax.Array
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        cross_entropy = optax.softmax_cross_entropy(outputs_t, target[None]).mean(axis=0)
        q_t = self.q_values(outputs_t)
        priorities = jnp.abs(q_t - target @ self.support).mean(axis=0)
        return losses.weighted_mean(cross_entropy, weight), priorities, q_t.mean()


def scattered_projection(atoms: jax.Array, probs: jax.Array, support: np.ndarray) -> jax.Array:
    """Returns what `losses.categorical_projection` does, in time that is linear and not quadratic in the atoms."""
    batch_size = len(atoms)
    num_points = len(support)
    position = (jnp.clip(atoms, support[0], support[-1]) - support[0]) * ((num_points - 1) / np.ptp(support))
    below = jnp.minimum(position.astype(jnp.int32), num_points - 2)
    upper_share = probs * (position - below)
    index = (below + num_points * jnp.arange(batch_size)[:, None]).ravel()
    projected = jnp.zeros(batch_size * num_points)
    projected = projected.at[index].add((probs - upper_share).ravel(), mode="promise_in_bounds")
    projected = projected.at[index + 1].add(upper_share.ravel(), mode="promise_in_bounds")
    return projected.reshape(batch_size, num_points)
