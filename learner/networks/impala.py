"""IMPALA's residual encoder for images, with the two additions of Beyond the Rainbow.

Espeholt et al., 2018, "IMPALA: Scalable Distributed Deep-RL with Importance Weighted Actor-Learner Architectures".
Clark et al., 2025, "Beyond The Rainbow: High Performance Deep Reinforcement Learning on a Desktop PC".

Each stage is a 3x3 convolution, a 3x3 max-pool that halves the height and the width, and two residual blocks:

    x = x + conv(activation(conv(activation(x))))

The additions are spectral normalisation of the residual convolutions, and an adaptive max-pool at the end.
"""

import math
from collections.abc import Callable
from functools import reduce

import flax.linen as nn
import jax
import jax.numpy as jnp

from headrace.configs.networks.shapes import IMPALA_BLOCKS, IMPALA_KERNEL
from headrace.configs.schema.sections import EncoderSettings
from headrace.learner.networks.initializers import LayerInit


class ImpalaEncoder(nn.Module):
    """Maps images, [batch, height, width, channels], to [batch, features]."""

    settings: EncoderSettings
    activation: Callable[[jax.Array], jax.Array]

    @nn.compact
    def __call__(self, x: jax.Array, training: bool) -> jax.Array:
        for stage, channels in enumerate(self.settings.impala_channels or ()):
            x = self._convolution(channels, f"stage{stage}")(x)
            x = _halving_max_pool(x)
            for block in range(IMPALA_BLOCKS):
                x = x + self._residual(x, f"stage{stage}_block{block}", training)
        x = self.activation(x)
        if self.settings.impala_pool_size:
            x = adaptive_max_pool(x, self.settings.impala_pool_size)
        return x.reshape(len(x), -1)

    def _residual(self, x: jax.Array, name: str, training: bool) -> jax.Array:
        """Returns what a residual block adds to its input."""
        for index in range(2):
            convolution = self._convolution(x.shape[-1], f"{name}_conv{index}")
            if self.settings.impala_spectral_norm:
                # Each call makes one step of the power iteration, and a call in training keeps its result.
                normalised = nn.SpectralNorm(convolution, name=f"{name}_norm{index}")
                x = normalised(self.activation(x), update_stats=training)
            else:
                x = convolution(self.activation(x))
        return x

    def _convolution(self, channels: int, name: str) -> nn.Conv:
        return nn.Conv(channels, IMPALA_KERNEL, **LayerInit.of(self.settings, "conv").arguments, name=name)


def _halving_max_pool(x: jax.Array) -> jax.Array:
    """Returns the maximum of the 3x3 window around every second pixel of every second row.

    It is made of slices, because the ONNX export can batch neither `nn.max_pool` nor a padding.
    """
    for axis in (1, 2):
        length = x.shape[axis]
        first = jax.lax.index_in_dim(x, 0, axis)
        last = jax.lax.index_in_dim(x, length - 1, axis)
        padded = jnp.concatenate([first, x, last], axis)  # Repeating an edge changes no window's maximum.
        neighbours = [jax.lax.slice_in_dim(padded, start, start + length, stride=2, axis=axis) for start in range(3)]
        x = reduce(jnp.maximum, neighbours)
    return x


def adaptive_max_pool(x: jax.Array, size: int) -> jax.Array:
    """Pools [batch, height, width, channels] to [batch, size, size, channels], as PyTorch's `AdaptiveMaxPool2d` does.

    Along a side of length L, output i is the maximum from floor(i L / size) up to ceil((i + 1) L / size).
    """
    for axis in (1, 2):
        length = x.shape[axis]
        windows = [
            jax.lax.slice_in_dim(x, index * length // size, math.ceil((index + 1) * length / size), axis=axis)
            for index in range(size)
        ]
        x = jnp.concatenate([window.max(axis=axis, keepdims=True) for window in windows], axis=axis)
    return x
