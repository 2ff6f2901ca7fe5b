"""Works out, without JAX, which layers a network has. The learner builds its networks from the same functions."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar

from headrace.configs.schema.sections import CriticSettings, EncoderSettings, NetworkSettings, QModelSettings

if TYPE_CHECKING:
    from headrace.core.specs import LeafSpec, Specs

ENCODER_KEYS = tuple(key for key in EncoderSettings.model_fields if key != "initializers")
_UNSET: tuple[object, ...] = (None, {}, "auto")
_LARGEST_LAST_KERNEL = 11
IMPALA_KERNEL = (3, 3)
IMPALA_BLOCKS = 2  # Each stage has this many residual blocks, of two convolutions each.

Network = TypeVar("Network", bound=EncoderSettings)
# One entry of `conv_filters`: the channels, the kernel, the stride and optionally the padding.
ConvFilter = tuple[Any, ...]


class HasModelEncoder(Protocol):
    """Settings whose `model` section describes an encoder."""

    @property
    def model(self) -> EncoderSettings: ...


class FiltersDoNotFit(ValueError):
    """A kernel of `conv_filters` is larger than what is left of the image."""


class Convolution(NamedTuple):
    """One convolution layer, with every choice made."""

    channels: int
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: str
    sides: tuple[int, int]  # The height and width of its output.


class DenseStack(NamedTuple):
    """Consecutive dense layers with one activation."""

    name: str  # The name of the Flax module, and the prefix of its config keys.
    widths: Sequence[int]
    activation: str


def inherits(network: EncoderSettings, key: str) -> bool:
    """Returns whether an actor's or a critic's section leaves this encoder key to `model`."""
    return getattr(network, key) in _UNSET


def with_model(network: Network, settings: HasModelEncoder) -> Network:
    """Returns a network's section with `model`'s value for each encoder key and initialiser that it leaves unset."""
    inherited = {key: getattr(settings.model, key) for key in ENCODER_KEYS if inherits(network, key)}
    inherited["initializers"] = settings.model.initializers | network.initializers
    return network.model_copy(update=inherited)


def dense_stacks(network: NetworkSettings, specs: "Specs", takes_action: bool) -> list[DenseStack]:
    """Returns the stacks of dense layers between a network's encoder and its head."""
    is_fully_encoded = network.custom_model or all(leaf.image_axes for leaf in specs.leaves)
    stacks = []
    if takes_action or not (is_fully_encoded or has_recurrent_fcnet(network)):
        stacks.append(DenseStack("fcnet", network.fcnet_hiddens, network.fcnet_activation))
    if takes_action and isinstance(network, CriticSettings):
        stacks.append(DenseStack("fusionnet", network.fusionnet_hiddens, network.fusionnet_activation))
    return [*stacks, DenseStack("post_fcnet", network.post_fcnet_hiddens, network.post_fcnet_activation)]


def has_recurrent_fcnet(network: EncoderSettings) -> bool:
    """Returns whether a section's `fcnet_hiddens` come before an LSTM, and so belong to the encoder."""
    return isinstance(network, QModelSettings) and network.use_lstm


def layers_before_lstm(network: EncoderSettings, specs: "Specs") -> list[DenseStack]:
    """Returns the stacks of dense layers between the convolutions, if there are any, and the LSTM."""
    if not has_recurrent_fcnet(network):
        return []
    assert isinstance(network, NetworkSettings)
    without_lstm = network.model_copy(update={"use_lstm": False})
    return [stack for stack in dense_stacks(without_lstm, specs, takes_action=False) if stack.name == "fcnet"]


def convolutions(filters: Sequence[ConvFilter] | None, leaf: "LeafSpec") -> list[Convolution]:
    """Returns the layers for an image, from `conv_filters` or else by its size. Raises `FiltersDoNotFit`."""
    assert leaf.image_axes
    height, width = (leaf.shape[axis] for axis in leaf.image_axes)
    filters = filters or default_filters(height, width)
    layers = []
    for number, (channels, kernel, stride, *padding) in enumerate(filters, start=1):
        kernel = _pair(kernel)
        stride = _pair(stride)
        # Where no padding is given, only the last layer is unpadded, as in RLlib.
        unpadded = padding == ["valid"] if padding else number == len(filters)
        if unpadded and (kernel[0] > height or kernel[1] > width):
            raise FiltersDoNotFit(
                f"layer {number} of conv_filters has a kernel of {kernel}, but only {(height, width)} pixels of "
                f"{leaf.name} are left by then"
            )
        height = (height - (kernel[0] if unpadded else 1)) // stride[0] + 1
        width = (width - (kernel[1] if unpadded else 1)) // stride[1] + 1
        layers.append(Convolution(channels, kernel, stride, "VALID" if unpadded else "SAME", (height, width)))
    return layers


def impala_convolutions(stages: Sequence[int], leaf: "LeafSpec") -> list[Convolution]:
    """Returns the convolutions of the IMPALA encoder whose stages have these channels."""
    assert leaf.image_axes
    height, width = (leaf.shape[axis] for axis in leaf.image_axes)
    layers = []
    for channels in stages:
        first = Convolution(channels, IMPALA_KERNEL, (1, 1), "SAME", (height, width))
        height = math.ceil(height / 2)  # A max-pool follows the stage's first convolution.
        width = math.ceil(width / 2)
        residual = first._replace(sides=(height, width))
        layers += [first, *[residual] * (2 * IMPALA_BLOCKS)]
    return layers


def default_filters(height: int, width: int) -> list[ConvFilter]:
    """Returns the `conv_filters` for an image of this size. For sides of 84 and 42 they are RLlib's.

    Strided layers shrink the image until it is small, and the last layer's kernel covers all that is left.
    """
    if max(height, width) <= _LARGEST_LAST_KERNEL:
        kernel = min(3, height, width)
        return [(16, kernel, 1, "valid"), (128, (height - kernel + 1, width - kernel + 1), 1)]
    filters: list[ConvFilter] = []
    while max(height, width) > _LARGEST_LAST_KERNEL:
        stride = 4 if not filters and min(height, width) >= 64 else 2
        channels = min(16 * 2 ** len(filters), 64)
        filters.append((channels, 2 * stride, stride))
        height = math.ceil(height / stride)
        width = math.ceil(width / stride)
    return [*filters, (256, (height, width), 1)]


def _pair(value: int | Sequence[int]) -> tuple[int, int]:
    return (value, value) if isinstance(value, int) else (value[0], value[1])
