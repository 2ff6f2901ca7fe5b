"""A 2-D convolution that on a CPU is a matrix product. XLA's own is there many times slower to differentiate."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from headrace.learner.networks import KERNEL_INIT

Pair = tuple[int, int]


class Convolution(nn.Module):
    channels: int
    kernel: Pair
    stride: Pair
    padding: str  # SAME or VALID

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        kernel = self.param("kernel", KERNEL_INIT, (*self.kernel, x.shape[-1], self.channels))
        bias = self.param("bias", nn.initializers.zeros, (self.channels,))
        convolve = by_patches if jax.default_backend() == "cpu" else by_xla
        return convolve(x, kernel, self.stride, self.padding) + bias


def by_xla(x: jax.Array, kernel: jax.Array, stride: Pair, padding: str) -> jax.Array:
    return jax.lax.conv_general_dilated(x, kernel, stride, padding, dimension_numbers=("NHWC", "HWIO", "NHWC"))


def by_patches(x: jax.Array, kernel: jax.Array, stride: Pair, padding: str) -> jax.Array:
    """Each stride's square of pixels becomes one cell, so that a patch is a few long runs of memory."""
    batch, size, window = len(x), x.shape[1:3], kernel.shape[:2]
    pads = jax.lax.padtype_to_pads(size, window, stride, padding)
    out = [(size[i] + sum(pads[i]) - window[i]) // stride[i] + 1 for i in range(2)]
    taps = [-(-window[i] // stride[i]) for i in range(2)]
    cells = [out[i] + taps[i] - 1 for i in range(2)]
    edges = [(pads[i][0], cells[i] * stride[i] - size[i] - pads[i][0], 0) for i in range(2)]
    x = jax.lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    x = x.reshape(batch, cells[0], stride[0], cells[1], -1).swapaxes(2, 3).reshape(batch, *cells, -1)
    patches = [x[:, i : i + out[0], j : j + out[1]] for i in range(taps[0]) for j in range(taps[1])]

    kernel = jnp.pad(kernel, [*((0, taps[i] * stride[i] - window[i]) for i in range(2)), (0, 0), (0, 0)])
    kernel = kernel.reshape(taps[0], stride[0], taps[1], -1, kernel.shape[-1]).swapaxes(1, 2)
    rows = jnp.concatenate(patches, axis=-1).reshape(batch * out[0] * out[1], -1)
    return (rows @ kernel.reshape(rows.shape[1], -1)).reshape(batch, *out, -1)
