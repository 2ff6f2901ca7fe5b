"""Counts the weights and activations of the layers that a settings class declares.

A trace of the real networks would be exact, but it would import JAX into the driver and into `headrace check`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from headrace.configs.networks.obs_keys import ObsKeys, seen_specs
from headrace.configs.networks.shapes import convolutions, dense_stacks, impala_convolutions, layers_before_lstm
from headrace.configs.schema.sections import EncoderSettings, NetworkSettings

if TYPE_CHECKING:
    from headrace.core.specs import Specs


@dataclass
class SizeCounter:
    """Adds up the weights of some layers, and the values that they compute for one transition."""

    specs: "Specs"
    frame_stack: int
    weights: int = 0
    values: int = 0  # The inputs and the outputs of all layers.
    widest: int = 0  # The largest single input or output.
    loss_values: int = 0  # The intermediate values of the loss, where they are many enough to matter.

    def add_encoder(self, encoder: EncoderSettings, obs_keys: ObsKeys = None) -> int:
        """Adds an encoder and returns the number of its features. Only a trace can size a `custom_model`."""
        features = 0
        for leaf in seen_specs(self.specs, obs_keys).leaves:
            # Categories are one-hot encoded.
            size = self.frame_stack * (sum(leaf.classes) or math.prod(leaf.shape))
            self._add_values(size)
            if leaf.image_axes and not encoder.custom_model:
                channels = size // math.prod(leaf.shape[axis] for axis in leaf.image_axes)
                stages = encoder.impala_channels
                for layer in impala_convolutions(stages, leaf) if stages else convolutions(encoder.conv_filters, leaf):
                    self.weights += (math.prod(layer.kernel) * channels + 1) * layer.channels
                    channels = layer.channels
                    size = math.prod(layer.sides) * channels
                    self._add_values(size)
                if stages and encoder.impala_pool_size:
                    size = encoder.impala_pool_size**2 * channels
                    self._add_values(size)
            features += size
        if encoder.custom_model:
            features = 1
        if self.specs.memory:
            for stack in layers_before_lstm(encoder, self.specs):
                features = self.add_dense(features, stack.widths)
            units = self.specs.memory.lstm_size
            self.add_dense(features + units, [4 * units])
            features += units
        return features

    def add_dense(self, inputs: int, widths: Sequence[int], copies: int = 1) -> int:
        """Adds `copies` copies of a stack of dense layers, and returns the width of the stack's output."""
        for width in widths:
            self.weights += copies * (inputs + 1) * width
            self.values += (copies - 1) * width
            self._add_values(width)
            inputs = width
        return inputs

    def add_body(
        self,
        network: NetworkSettings,
        features: int,
        outputs: int,
        action_size: int = 0,
        copies: int = 1,
        obs_keys: ObsKeys = None,
    ) -> None:
        """Adds a section's dense layers and an output layer. `action_size` is for a critic that takes the action."""
        stacks = dense_stacks(network, seen_specs(self.specs, obs_keys), takes_action=action_size > 0)
        widths = [width for stack in stacks for width in stack.widths]
        self.add_dense(features + action_size, [*widths, outputs], copies)

    def _add_values(self, count: int) -> None:
        self.values += count
        self.widest = max(self.widest, count)
