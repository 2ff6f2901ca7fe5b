"""The parts of a Q-network that predicts quantiles of the return.

A quantile's fraction tau is the probability that the return is below it. The loss needs the fractions, and an implicit
quantile network draws them anew in each call. So a network returns both in one array, [batch, actions, 2, quantiles],
which can be indexed by action as any other Q-network's output can.
"""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from headrace.configs.schema.algorithms.q_learning import FRACTION_COSINES
from headrace.learner.networks.initializers import LayerInit
from headrace.learner.networks.layers import MLP


class FractionEmbedding(nn.Module):
    """Conditions features on quantile fractions, as an implicit quantile network (IQN) does.

        features(tau) = features * relu(dense(cos(pi i tau))),    i = 0, ..., 63

    With a `noise` key, each observation gets its own uniformly drawn fractions. Without one they are evenly spaced, so
    that the greedy policy and its Q-values are deterministic.
    """

    num_quantiles: int
    layer_init: LayerInit

    @nn.compact
    def __call__(self, features: jax.Array) -> tuple[jax.Array, jax.Array | np.ndarray]:
        """Returns the features, [batch x quantiles, features], and the fractions, [batch or 1, quantiles]."""
        batch_size, width = features.shape
        frequencies = np.pi * np.arange(FRACTION_COSINES, dtype=np.float32)
        fractions: jax.Array | np.ndarray
        cosines: jax.Array | np.ndarray
        if self.has_rng("noise"):
            fractions = jax.random.uniform(self.make_rng("noise"), (batch_size, self.num_quantiles))
            cosines = jnp.cos(fractions.reshape(-1, 1) * frequencies)
        else:
            fractions = even_fractions(self.num_quantiles)
            cosines = np.cos(fractions.reshape(-1, 1) * frequencies)
        embedding = MLP([width], "relu", layer_init=self.layer_init, name="cosines")(jnp.asarray(cosines))
        conditioned = features[:, None] * embedding.reshape(-1, self.num_quantiles, width)
        return conditioned.reshape(-1, width), fractions


def even_fractions(count: int) -> np.ndarray:
    """Returns the midpoints of `count` equal parts of [0, 1], as [1, count]."""
    return (np.arange(count, dtype=np.float32)[None] + 0.5) / count


def with_fractions(quantiles: jax.Array, fractions: jax.Array | np.ndarray) -> jax.Array:
    """Joins quantiles, [batch, actions, N], and their fractions, [batch or 1, N], into [batch, actions, 2, N]."""
    quantiles = quantiles[:, :, None]
    return jnp.concatenate([quantiles, jnp.broadcast_to(fractions[:, None, None], quantiles.shape)], axis=2)


def quantiles_and_fractions(outputs: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Takes apart what `with_fractions` has joined, before or after an action has been selected."""
    return outputs[..., 0, :], outputs[..., 1, :]
