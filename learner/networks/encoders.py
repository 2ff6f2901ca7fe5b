"""The first two stages of every network: the encoder, which turns observations into features, and the torso."""

import inspect
import math
from collections.abc import Callable
from typing import cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from headrace.configs.networks.shapes import DenseStack, convolutions, dense_stacks, layers_before_lstm
from headrace.configs.schema.sections import EncoderSettings, NetworkSettings
from headrace.core import imports
from headrace.core.specs import LeafSpec, Specs
from headrace.learner.networks.impala import ImpalaEncoder
from headrace.learner.networks.initializers import LayerInit
from headrace.learner.networks.layers import ACTIVATIONS, MLP
from headrace.learner.networks.recurrent import Embed, History, LSTMCell, Memory, UnsupportedMemory, with_carry
from headrace.learner.types import Observation, PyTree


class Encoder(nn.Module):
    """Maps observations to [batch, features].

    Images are convolved, categories become one-hot codes, other leaves are flattened, and the results are
    concatenated. A `custom_model` replaces all of that. With `model.use_lstm`, the features then go through an LSTM,
    whose output is joined to them. A `custom_model` that is a recurrent cell replaces that too.
    """

    specs: Specs
    settings: EncoderSettings

    @nn.compact
    def __call__(self, obs: Observation, training: bool) -> jax.Array:
        settings = self.settings
        memory = self.specs.memory
        custom = None
        if settings.custom_model:
            custom = imports.find(settings.custom_model)(**settings.custom_model_config, name="custom")
        embed: Embed
        if isinstance(custom, nn.RNNCellBase):
            if memory is None:
                raise UnsupportedMemory(f"{settings.custom_model} is a recurrent cell, and so needs model.use_lstm")
            if (memory.takes_action or memory.takes_reward) and not _takes_previous_inputs(custom):
                raise UnsupportedMemory(
                    f"{settings.custom_model} has no third argument for the previous action and reward. Add one, or "
                    "set model.lstm_use_prev_action and model.lstm_use_prev_reward to false"
                )
            cell, embed = custom, self._inputs_of_users_cell
        else:
            encode = self._feed_forward(custom, training)
            if memory is None:
                return encode(obs)
            cell, embed = LSTMCell(memory.lstm_size, name="lstm"), self._inputs_of_lstm(encode, memory.lstm_size)
        features, _ = Memory(memory.burn_in)(cell, embed, cast(History, obs[-1]))
        return features

    def _feed_forward(self, custom: nn.Module | None, training: bool) -> Callable[[Observation], jax.Array]:
        """Builds the layers that see one observation at a time, and returns the function that applies them."""
        leaves = self.specs.leaves
        if custom:
            parameters = inspect.signature(custom.__call__).parameters
            flags = {name: training for name in ("train", "training") if name in parameters}
            return lambda obs: custom(self._as_in_env(obs), **flags).reshape(len(obs[0]), -1)
        images = {
            index: ImageEncoder(leaf, self.settings, name=f"image{index}")
            for index, leaf in enumerate(leaves)
            if leaf.image_axes
        }

        def encode(obs: Observation) -> jax.Array:
            features = []
            for index, (leaf, frames) in enumerate(zip(leaves, obs, strict=True)):
                features.append(images[index](frames, training) if index in images else _flatten(leaf, frames))
            return jnp.concatenate(features, axis=-1)

        return encode

    def _inputs_of_lstm(self, encode: Callable[[Observation], jax.Array], units: int) -> Embed:
        """Builds the layers between the encoded observation and the LSTM's gates."""
        stacks = [
            MLP(stack.widths, stack.activation, layer_init=LayerInit.of(self.settings, stack.name), name=stack.name)
            for stack in layers_before_lstm(self.settings, self.specs)
        ]
        to_gates = nn.Dense(4 * units, name="lstm_input")

        def embed(obs: Observation, previous: jax.Array) -> tuple[PyTree, list[jax.Array]]:
            features = encode(obs)
            for stack in stacks:
                features = stack(features)
            inputs = jnp.concatenate([features, previous], axis=-1) if previous.size else features
            return (to_gates(inputs),), [features]

        return embed

    def _inputs_of_users_cell(self, obs: Observation, previous: jax.Array) -> tuple[PyTree, list[jax.Array]]:
        return ((self._as_in_env(obs), previous) if previous.size else (self._as_in_env(obs),)), []

    def _as_in_env(self, obs: Observation) -> PyTree:
        """Returns the observation for the user's module, nested as the env gives it. A stack of one loses its axis."""
        leaves = [
            frames if leaf.classes else _to_floats(leaf, frames)
            for leaf, frames in zip(self.specs.leaves, obs, strict=True)
        ]
        return self.specs.nest([frames[:, 0] if frames.shape[1] == 1 else frames for frames in leaves])


class ImageEncoder(nn.Module):
    """Convolves one image leaf, with the stacked frames as further channels, and flattens the result."""

    leaf: LeafSpec
    settings: EncoderSettings

    @nn.compact
    def __call__(self, frames: jax.Array, training: bool = False) -> jax.Array:
        assert self.leaf.image_axes
        height_axis, width_axis = (axis + 2 for axis in self.leaf.image_axes)  # after the batch and the stack
        x = jnp.moveaxis(frames, (height_axis, width_axis), (1, 2))
        x = _to_floats(self.leaf, x.reshape(*x.shape[:3], -1))
        # A user's algorithm may pass a section that inherits no activation from `model`.
        activation = ACTIVATIONS.get(self.settings.conv_activation, nn.relu)
        if self.settings.impala_channels:
            return ImpalaEncoder(self.settings, activation, name="impala")(x, training)
        layer_init = LayerInit.of(self.settings, "conv")
        num_convolutions = 0
        for channels, kernel, stride, padding, _ in convolutions(self.settings.conv_filters, self.leaf):
            if padding == "VALID" and kernel == x.shape[1:3]:
                # The kernel covers the whole image, so a dense layer computes the same sums, and much faster.
                dense = nn.Dense(channels, **layer_init.as_for_convolution(kernel).arguments)
                x = dense(x.reshape(len(x), -1))[:, None, None]
            else:
                name = f"Convolution_{num_convolutions}"
                x = nn.Conv(channels, kernel, stride, padding, **layer_init.arguments, name=name)(x)
                num_convolutions += 1
            x = activation(x)
        return x.reshape(len(x), -1)


class Body(nn.Module):
    """The default torso: the dense layers after the encoder. In a critic they also take the action."""

    specs: Specs
    settings: NetworkSettings

    @nn.compact
    def __call__(self, features: jax.Array, action: jax.Array | None = None, training: bool = False) -> jax.Array:
        if action is not None:
            features = jnp.concatenate([features, action], axis=-1)
        for stack in self.stacks(action):
            layer_init = LayerInit.of(self.settings, stack.name)
            features = MLP(stack.widths, stack.activation, layer_init=layer_init, name=stack.name)(features)
        return features

    def stacks(self, action: jax.Array | None) -> list[DenseStack]:
        """Returns the stacks of dense layers that the config asks for."""
        return dense_stacks(self.settings, self.specs, takes_action=action is not None)


def blank_observation(specs: Specs, frame_stack: int) -> Observation:
    """Returns a batch of one observation of zeros, to initialise a network with."""
    obs = tuple(jnp.zeros((1, frame_stack, *leaf.shape), leaf.device_dtype) for leaf in specs.leaves)
    return with_carry(obs, jnp.zeros((1, specs.memory.carry_size(specs.action))), specs) if specs.memory else obs


def _takes_previous_inputs(cell: nn.RNNCellBase) -> bool:
    """Returns whether the user's cell can be called with a third argument."""
    try:
        inspect.signature(cell.__call__).bind_partial("carry", "obs", "previous")
    except TypeError:
        return False
    return True


def _to_floats(leaf: LeafSpec, values: jax.Array) -> jax.Array:
    """Returns float32 values, with bytes scaled into [0, 1].

    Bytes that the observation filter has normalised are floats already, and so are not scaled again.
    """
    floats = values.astype(jnp.float32)
    return floats * leaf.scale if values.dtype == jnp.uint8 else floats


def _flatten(leaf: LeafSpec, frames: jax.Array) -> jax.Array:
    """Returns a leaf as floats of shape [batch, features], with categories as one-hot codes."""
    batch_size, frame_stack = frames.shape[:2]
    values = frames.reshape(batch_size, frame_stack, math.prod(leaf.shape))
    if leaf.classes:
        # Each feature tests one element for one category, so one comparison makes all codes, whatever their sizes.
        element = np.repeat(np.arange(len(leaf.classes)), leaf.classes)
        category = np.concatenate([start + np.arange(n) for start, n in zip(leaf.starts, leaf.classes, strict=True)])
        values = values[..., element].astype(jnp.int32) == category.astype(np.int32)
    return _to_floats(leaf, values.reshape(batch_size, -1))
