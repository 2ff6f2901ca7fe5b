"""Torsos that an actor-critic can take as `make_body` in place of the plain `Body`.

They read their widths, activations and initialisers from the same config keys as it does.
"""

from collections.abc import Iterator

import flax.linen as nn
import jax
import jax.numpy as jnp

from headrace.learner.networks.encoders import Body
from headrace.learner.networks.initializers import LayerInit
from headrace.learner.networks.layers import ACTIVATIONS

RMS_NORM_EPS = 1e-6


class RegularisedBody(Body):
    """The torso of DroQ's and RLPD's critics. Each layer is: dense, dropout, layer normalisation, activation."""

    layer_norm: bool = False
    dropout: float = 0.0

    @nn.compact
    def __call__(self, features: jax.Array, action: jax.Array | None = None, training: bool = False) -> jax.Array:
        x = _joined(features, action)
        for width, activation, layer_init in _layers(self, action):
            x = nn.Dense(width, **layer_init.arguments)(x)
            x = nn.Dropout(self.dropout, deterministic=not training)(x)
            if self.layer_norm:
                x = nn.LayerNorm()(x)
            x = ACTIVATIONS[activation](x)
        return x


class BatchNormBody(Body):
    """XQC's torso. After batch normalisation of the input, each layer is: dense, batch normalisation, activation."""

    momentum: float = 0.99
    eps: float = 1e-3

    @nn.compact
    def __call__(self, features: jax.Array, action: jax.Array | None = None, training: bool = False) -> jax.Array:
        x = self._normalised(_joined(features, action), training)
        for width, activation, layer_init in _layers(self, action):
            x = self._layer(x, width, activation, layer_init, training)
        return x

    @nn.nowrap
    def _layer(self, x: jax.Array, width: int, activation: str, layer_init: LayerInit, training: bool) -> jax.Array:
        return ACTIVATIONS[activation](self._normalised(_without_bias(width, layer_init)(x), training))

    @nn.nowrap
    def _normalised(self, x: jax.Array, training: bool) -> jax.Array:
        # The fast variance, E[x^2] - E[x]^2, loses all its digits on an input that is far from 0.
        norm = nn.BatchNorm(not training, momentum=self.momentum, epsilon=self.eps, use_fast_variance=False)
        return norm(x)


class ResidualBody(BatchNormBody):
    """FlashSAC's torso: batch normalisation of the input, a residual block for each width, and RMS normalisation.

    A block adds to its input the output of two of `BatchNormBody`'s layers, of which the first is `expansion` times
    as wide. A linear layer comes before the first block, and before any other that changes the width.
    """

    eps: float = 1e-5
    expansion: int = 4

    @nn.compact
    def __call__(self, features: jax.Array, action: jax.Array | None = None, training: bool = False) -> jax.Array:
        x = self._normalised(_joined(features, action), training)
        previous_width = None
        for width, activation, layer_init in _layers(self, action):
            if width != previous_width:
                x = _without_bias(width, layer_init)(x)
            wide = self._layer(x, self.expansion * width, activation, layer_init, training)
            x = x + self._layer(wide, width, activation, layer_init, training)
            previous_width = width
        return nn.RMSNorm(RMS_NORM_EPS)(x)


def _joined(features: jax.Array, action: jax.Array | None) -> jax.Array:
    return features if action is None else jnp.concatenate([features, action], axis=-1)


def _layers(body: Body, action: jax.Array | None) -> Iterator[tuple[int, str, LayerInit]]:
    """Yields the width, the activation and the initialisers of each layer that the config asks for."""
    for stack in body.stacks(action):
        for width in stack.widths:
            yield width, stack.activation, LayerInit.of(body.settings, stack.name)


def _without_bias(width: int, layer_init: LayerInit) -> nn.Dense:
    return nn.Dense(width, use_bias=False, **layer_init.arguments)
