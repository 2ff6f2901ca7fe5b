"""The networks that the algorithms share, and the way from stored observations to features."""

import math
from collections.abc import Callable, Sequence

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from headrace.configs.schema import ModelSettings
from headrace.specs import LeafSpec

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": nn.relu,
    "tanh": nn.tanh,
    "elu": nn.elu,
    "swish": nn.swish,
    "silu": nn.swish,
    "linear": lambda x: x,
}
KERNEL_INIT = nn.initializers.lecun_uniform()


class MLP(nn.Module):
    hiddens: Sequence[int]
    activation: str
    outputs: int | None = None  # the width of a last, linear layer

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.hiddens:
            x = ACTIVATIONS[self.activation](nn.Dense(width, kernel_init=KERNEL_INIT)(x))
        return x if self.outputs is None else nn.Dense(self.outputs, kernel_init=KERNEL_INIT)(x)


class Trunk(nn.Module):
    """Observations, and for a critic the action, to features."""

    leaves: tuple[LeafSpec, ...]
    model: ModelSettings

    @nn.compact
    def __call__(self, obs: Sequence[jax.Array], action: jax.Array | None = None) -> jax.Array:
        parts = [_flat(leaf, frames) for leaf, frames in zip(self.leaves, obs, strict=True)]
        x = jnp.concatenate(parts if action is None else [*parts, action], axis=-1)
        return MLP(self.model.fcnet_hiddens, self.model.fcnet_activation)(x)


def blank_observation(leaves: Sequence[LeafSpec], frame_stack: int) -> tuple[jax.Array, ...]:
    """A batch of one, to initialise a network with."""
    return tuple(jnp.zeros((1, frame_stack, *leaf.shape), leaf.device_dtype) for leaf in leaves)


def _flat(leaf: LeafSpec, frames: jax.Array) -> jax.Array:
    batch, stack = frames.shape[:2]
    values = frames.reshape(batch, stack, math.prod(leaf.shape))
    if leaf.classes:
        # One comparison makes every element's one-hot code, whatever their sizes.
        element = np.repeat(np.arange(len(leaf.classes)), leaf.classes)
        category = np.concatenate([start + np.arange(n) for start, n in zip(leaf.starts, leaf.classes, strict=True)])
        values = values[..., element] == category.astype(np.int32)
    return values.reshape(batch, -1).astype(jnp.float32)
