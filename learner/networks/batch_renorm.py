"""Batch renormalisation, and the torso that CrossQ builds from it."""

from functools import partial

import flax.linen as nn
import jax
import jax.numpy as jnp

from headrace.learner.networks.encoders import Body
from headrace.learner.networks.initializers import LayerInit
from headrace.learner.networks.layers import MLP

NORM_EPS = 1e-3
MAX_SCALE_CORRECTION = 3.0  # the paper's r_max
MAX_SHIFT_CORRECTION = 5.0  # the paper's d_max


class BatchRenorm(nn.Module):
    """Batch normalisation that, after `warmup` updates, is corrected towards the running statistics.

    Ioffe, 2017, "Batch Renormalization: Towards Reducing Minibatch Dependence in Batch-Normalized Models". In training:

        normalised = (x - batch mean) / batch std * r + d
        r = clip(batch std / running std),  d = clip((batch mean - running mean) / running std)

    No gradient flows through r and d. Outside training, the running statistics alone are used.
    """

    momentum: float
    warmup: int

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        shape = x.shape[-1:]
        mean = self.variable("batch_stats", "mean", jnp.zeros, shape)
        variance = self.variable("batch_stats", "variance", jnp.ones, shape)
        updates = self.variable("batch_stats", "updates", jnp.zeros, (), jnp.int32)
        std = jnp.sqrt(variance.value + NORM_EPS)
        normalised = (x - mean.value) / std
        if training:
            batch_mean = x.mean(axis=0)
            batch_variance = x.var(axis=0)
            batch_std = jnp.sqrt(batch_variance + NORM_EPS)
            is_warm = updates.value >= self.warmup
            r = jnp.clip(batch_std / std, 1 / MAX_SCALE_CORRECTION, MAX_SCALE_CORRECTION)
            d = jnp.clip((batch_mean - mean.value) / std, -MAX_SHIFT_CORRECTION, MAX_SHIFT_CORRECTION)
            r = jnp.where(is_warm, r, 1.0)
            d = jnp.where(is_warm, d, 0.0)
            r, d = jax.lax.stop_gradient((r, d))
            normalised = (x - batch_mean) * (r / batch_std) + d
            mean.value += (1 - self.momentum) * (batch_mean - mean.value)
            variance.value += (1 - self.momentum) * (batch_variance - variance.value)
            updates.value += 1
        scaled = normalised * self.param("scale", nn.initializers.ones, shape)
        return scaled + self.param("bias", nn.initializers.zeros, shape)


class RenormalisedBody(Body):
    """A `Body` with batch renormalisation on its input and after each layer's activation."""

    momentum: float
    warmup: int

    @nn.compact
    def __call__(self, features: jax.Array, action: jax.Array | None = None, training: bool = False) -> jax.Array:
        make_norm = partial(BatchRenorm, self.momentum, self.warmup)
        if action is not None:
            features = jnp.concatenate([features, action], axis=-1)
        features = make_norm()(features, training)
        for stack in self.stacks(action):
            layer_init = LayerInit.of(self.settings, stack.name)
            for width in stack.widths:
                features = make_norm()(MLP([width], stack.activation, layer_init=layer_init)(features), training)
        return features
