"""The layers that all networks share, and `Network`, through which the algorithms call a Flax module."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.module import InterceptorContext
from jax.typing import DTypeLike

from headrace.configs.schema.sections import EncoderSettings
from headrace.learner.networks.initializers import LayerInit
from headrace.learner.types import NetworkState, PRNGKey, PyTree, Variables


@jax.custom_jvp
def relu(x: jax.Array) -> jax.Array:
    """Returns max(x, 0). Unlike JAX's own, its gradient is read from its output, so that x need not be kept."""
    return jnp.maximum(x, 0)


@relu.defjvp
def _relu_jvp(inputs: tuple[jax.Array], tangents: tuple[jax.Array]) -> tuple[jax.Array, jax.Array]:
    output = relu(*inputs)
    (tangent,) = tangents
    return output, jax.lax.select(output > 0, tangent, jnp.zeros_like(tangent))


ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "relu": relu,
    "tanh": nn.tanh,
    "elu": nn.elu,
    "swish": nn.swish,
    "silu": nn.swish,
    "linear": lambda x: x,
}

# A Flax module's class, or a `partial` of one, that is called with the specs and a section of the settings.
ModuleFactory: TypeAlias = Callable[..., nn.Module]


class NoisyDense(nn.Module):
    """A dense layer with factorised Gaussian noise on its weights. Without a `noise` key it is a plain dense layer.

    Fortunato et al., 2018, "Noisy Networks for Exploration". With f(e) = sign(e) sqrt|e| and standard normal e:

        y = x (W + W_sigma * outer(f(e_in), f(e_out))) + b + b_sigma * f(e_out)
    """

    features: int
    sigma0: float
    layer_init: LayerInit | None = None  # for W and b, in place of the paper's uniform distribution

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        num_inputs = x.shape[-1]
        bound = 1 / math.sqrt(num_inputs)

        def mean_init(key: PRNGKey, shape: tuple[int, ...]) -> jax.Array:
            return jax.random.uniform(key, shape, minval=-bound, maxval=bound)

        sigma_init = nn.initializers.constant(self.sigma0 * bound)
        kernel_init, bias_init = self.layer_init or LayerInit()
        kernel = self.param("kernel", kernel_init or mean_init, (num_inputs, self.features))
        bias = self.param("bias", bias_init or mean_init, (self.features,))
        kernel_sigma = self.param("kernel_sigma", sigma_init, (num_inputs, self.features))
        bias_sigma = self.param("bias_sigma", sigma_init, (self.features,))
        if not self.has_rng("noise"):
            return x @ kernel + bias
        normal = jax.random.normal(self.make_rng("noise"), (num_inputs + self.features,), x.dtype)
        noise_in, noise_out = jnp.split(jnp.sign(normal) * jnp.sqrt(jnp.abs(normal)), [num_inputs])
        return x @ kernel + bias + ((x * noise_in) @ kernel_sigma + bias_sigma) * noise_out


class MLP(nn.Module):
    """Dense layers of the widths in `hiddens`, each followed by the activation, and optionally a linear last layer."""

    hiddens: Sequence[int]
    activation: str
    outputs: int | None = None  # the width of the last layer, which stays float32 whatever `compute_dtype` is
    sigma0: float | None = None  # if it is given, all layers are `NoisyDense`
    layer_init: LayerInit | None = None

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for width in self.hiddens:
            x = ACTIVATIONS[self.activation](self._layer(width)(x))
        if self.outputs is None:
            return x
        return self._layer(self.outputs, jnp.float32)(x)

    def _layer(self, width: int, dtype: DTypeLike | None = None) -> nn.Module:
        if self.sigma0 is not None:
            return NoisyDense(width, self.sigma0, self.layer_init)
        return nn.Dense(width, dtype=dtype, **(self.layer_init or LayerInit()).arguments)


def output_layer(settings: EncoderSettings, outputs: int, name: str) -> MLP:
    """Returns a network's linear last layer, which takes the initialisers of `post_fcnet`."""
    return MLP((), "linear", outputs, layer_init=LayerInit.of(settings, "post_fcnet"), name=name)


class Network:
    """Calls a Flax module whose last argument is `training`, and takes care of its random keys and mutable state."""

    def __init__(self, module: nn.Module) -> None:
        self.module = module

    def init(self, key: PRNGKey, *inputs: PyTree) -> Variables:
        """Returns the module's initial variables: its `params`, and any state beside them."""
        return self.module.init(key, *inputs, False)  # type: ignore[return-value]

    def __call__(self, variables: Variables, *inputs: PyTree, noise: PRNGKey | None = None) -> PyTree:
        """Returns the output in inference mode. Noisy layers are noisy only if there is a `noise` key."""
        rngs = None if noise is None else {"noise": noise}
        return self.module.apply(variables, *inputs, False, rngs=rngs)

    def train(self, variables: Variables, *inputs: PyTree, key: PRNGKey) -> tuple[PyTree, NetworkState]:
        """Returns the output in training mode (with noise, dropout and batch statistics) and the new state."""
        rngs = {"noise": key, "dropout": jax.random.fold_in(key, 1)}
        outputs, state = self.module.apply(variables, *inputs, True, rngs=rngs, mutable=nn.DenyList("params"))
        return outputs, {name: state[name] for name in variables if name != "params"}


def apply_network(
    network: Network, variables: Variables, *inputs: PyTree, training_key: PRNGKey | None
) -> tuple[PyTree, NetworkState]:
    """Returns a network's output and its changed state: in training mode with a key, and else in inference mode."""
    if training_key is None:
        return network(variables, *inputs), {}
    return network.train(variables, *inputs, key=training_key)


def computing_in(dtype: str) -> AbstractContextManager[None]:
    """Returns a context in which dense and convolution layers compute in `dtype`, unless they name their own.

    It intercepts the layers as they are traced, so that it also reaches those in the user's modules. Their outputs
    are cast back to float32.
    """

    def intercept(call: Callable[..., Any], args: Any, kwargs: Any, context: InterceptorContext) -> Any:
        layer = context.module
        if context.method_name != "__call__" or not isinstance(layer, nn.Dense | nn.Conv) or layer.dtype is not None:
            return call(*args, **kwargs)
        object.__setattr__(layer, "dtype", jnp.dtype(dtype))  # a plain assignment fails, since modules are frozen
        try:
            return call(*args, **kwargs).astype(jnp.float32)
        finally:
            object.__setattr__(layer, "dtype", None)

    return nullcontext() if dtype == "float32" else nn.intercept_methods(intercept)
