"""Turns a config's `initializers` into the functions that draw a layer's first weights."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.nn import initializers
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from headrace.configs.schema.sections import EncoderSettings
from headrace.learner.types import PRNGKey

DEFAULT_KERNEL_INIT = initializers.lecun_uniform()
# These are the gains of `torch.nn.init.calculate_gain` that are neither 1 nor depend on a slope.
_GAINS = {"relu": math.sqrt(2), "tanh": 5 / 3, "selu": 3 / 4}


class LayerInit(NamedTuple):
    """The initialisers that a config gives some layers. Where one is None, the layer keeps its own."""

    kernel: Initializer | None = None
    bias: Initializer | None = None

    @classmethod
    def of(cls, settings: EncoderSettings, stack: str) -> "LayerInit":
        """Returns the initialisers of one stack of a network, such as `conv` or `fcnet`."""
        chosen = (settings.initializers.get(f"{stack}_{array}") for array in cls._fields)
        return cls(*(_initializer(each) if each else None for each in chosen))

    @property
    def arguments(self) -> dict[str, Any]:
        """The keyword arguments for Flax's `Dense` or `Conv`."""
        return {"kernel_init": self.kernel or DEFAULT_KERNEL_INIT, "bias_init": self.bias or initializers.zeros}

    def as_for_convolution(self, window: tuple[int, ...]) -> "LayerInit":
        """Returns initialisers that give a dense layer the weights of the convolution that it stands in for."""
        draw = self.kernel
        if draw is None:
            return self

        def kernel(key: PRNGKey, shape: tuple[int, int], dtype: DTypeLike = jnp.float32) -> jax.Array:
            channels = shape[0] // math.prod(window)
            return draw(key, (*window, channels, shape[1]), dtype).reshape(shape)

        return self._replace(kernel=kernel)  # type: ignore[arg-type]


def _initializer(chosen: Mapping[str, Any]) -> Any:
    """Returns a function that draws from the same distribution as PyTorch's or Keras's of this name."""
    name = chosen["name"]
    family, _, distribution = name.partition("_")
    if family == "xavier":
        return initializers.variance_scaling(chosen["gain"] ** 2, "fan_avg", distribution)
    if family == "kaiming":
        gain = _GAINS.get(chosen["nonlinearity"], 1.0)
        if chosen["nonlinearity"] == "leaky_relu":
            gain = math.sqrt(2 / (1 + chosen["a"] ** 2))
        return initializers.variance_scaling(gain**2, chosen["mode"], distribution)
    if family in ("glorot", "he", "lecun"):  # JAX has these under Keras's names.
        return getattr(initializers, name)()
    if name == "orthogonal":
        return initializers.orthogonal(chosen["gain"])
    if name in ("zeros", "ones", "constant"):
        return initializers.constant(chosen.get("val", float(name == "ones")))

    def draw(key: PRNGKey, shape: tuple[int, ...], dtype: DTypeLike = jnp.float32) -> jax.Array:
        if name == "uniform":
            return jax.random.uniform(key, shape, dtype, chosen["a"], chosen["b"])
        mean, std = chosen["mean"], chosen["std"]
        if name == "normal":
            return mean + std * jax.random.normal(key, shape, dtype)
        lower, upper = (chosen["a"] - mean) / std, (chosen["b"] - mean) / std
        return mean + std * jax.random.truncated_normal(key, lower, upper, shape, dtype)

    return draw
