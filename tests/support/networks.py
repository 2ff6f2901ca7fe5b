"""Defines networks as a user would write them."""

import flax.linen as nn
import jax
import jax.numpy as jnp


class Small(nn.Module):
    width: int = 8

    @nn.compact
    def __call__(self, obs, train):
        x = jnp.concatenate([leaf.reshape(len(leaf), -1) for leaf in jax.tree.leaves(obs)], axis=-1)
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(x.astype(jnp.float32))
        return nn.Dropout(0.05, deterministic=not train)(nn.relu(nn.Dense(self.width)(x)))


class OnePixel(nn.Module):
    @nn.compact
    def __call__(self, obs):
        return nn.Dense(2)(obs[..., 0, :1])


class Counting(nn.RNNCellBase):
    """Carries the number of observations that it has seen, and the sum of all its inputs."""

    @nn.compact
    def __call__(self, carry, obs, previous):
        count, total = carry
        carry = count + 1, total + jnp.concatenate([obs, previous], axis=1).sum(axis=1, keepdims=True)
        return carry, nn.Dense(3)(jnp.column_stack(carry))

    def initialize_carry(self, rng, input_shape):
        return jnp.zeros(input_shape[0]), jnp.zeros((input_shape[0], 1))
