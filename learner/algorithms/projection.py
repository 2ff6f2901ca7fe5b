"""Weight projection, which keeps a normalised network's weights at a fixed length.

Behind a normalisation layer, longer weights compute the same function but take smaller relative steps. Weights grow
as they train, so without the projection the effective learning rate falls.
"""

import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict, unflatten_dict

from headrace.configs.schema.common import Settings
from headrace.core.schedules import Schedule
from headrace.learner.algorithms.optimizer import Adam
from headrace.learner.types import Params

# It is added to a squared length, so that weights which are all 0 stay 0.
SQUARED_LENGTH_EPS = 1e-16
# The modules of `Actor` and `Critics` whose names begin like this are projected. An encoder is not.
PROJECTED_MODULES = ("body", "head")


class ProjectedAdam(Adam):
    """Adam that projects the weights at the start and after every step, as `projected_weights` says."""

    def __init__(self, rate: float | Schedule, eps: float, settings: Settings, norm_layers: bool = False) -> None:
        super().__init__(rate, eps, settings)
        self._norm_layers = norm_layers

    def project(self, params: Params) -> Params:
        return projected_weights(params, self._norm_layers) if isinstance(params, dict) else params


def projected_weights(params: Params, norm_layers: bool) -> Params:
    """Scales each unit's incoming weights in the torsos and the heads to length 1. Dense biases stay as they are.

    With `norm_layers`, each normalisation layer's scale and offset are also scaled together to length sqrt(width).
    """
    arrays = flatten_dict(params, keep_empty_nodes=True)
    projected = dict(arrays)
    for path, array in arrays.items():
        if not path[0].startswith(PROJECTED_MODULES):
            continue
        if path[-1] == "kernel":
            projected[path] = array * _inverse_root(jnp.square(array).sum(axis=0))
        elif path[-1] == "scale" and norm_layers:
            together = [each for each in (path, (*path[:-1], "bias")) if each in arrays]
            factor = _inverse_root(sum(jnp.square(arrays[each]).mean() for each in together))
            projected |= {each: arrays[each] * factor for each in together}
    return unflatten_dict(projected)


def _inverse_root(squared_length: jax.Array | float) -> jax.Array:
    return jax.lax.rsqrt(squared_length + SQUARED_LENGTH_EPS)
