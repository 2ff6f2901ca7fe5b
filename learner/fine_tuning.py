"""Makes the learner's first state for a run that starts from the networks of another."""

from collections.abc import Collection

import jax
import numpy as np

from headrace.configs.schema.common import Settings
from headrace.core.imports import sparing_the_gpu
from headrace.core.specs import Specs
from headrace.learner.algorithms.base import build_algorithm
from headrace.learner.compile_cache import keep_compiled_code
from headrace.learner.devices import inference_device, place_learner
from headrace.learner.fused import POLICY_METRICS, FusedUpdate
from headrace.learner.trees import from_arrays, to_arrays
from headrace.learner.types import PyTree


@sparing_the_gpu()
def state_with_networks(
    saved: dict[str, np.ndarray], settings: Settings, specs: Specs, seed: int, fresh_fields: Collection[str] = ()
) -> dict[str, np.ndarray]:
    """Returns the arrays of a new learner's state, with those of the `saved` one in place of its networks.

    The random key, the count of updates, the optimisers' states and the fields that `fresh_fields` names stay new.
    Raises `InputError` if the saved state lacks an array, or has it in another shape.
    """
    keep_compiled_code()
    if not settings.num_env_runners:
        place_learner(settings)  # JAX starts only once, and must then have the learner's devices
    key = jax.device_put(np.random.SeedSequence(seed).generate_state(2), inference_device())
    fresh = FusedUpdate(build_algorithm(settings, specs), settings, specs).initial_state(key)

    def is_left_out(path: jax.tree_util.KeyPath, node: PyTree) -> bool:
        field = jax.tree_util.keystr(path[:1], simple=True)
        return _is_optimiser_state(node) or field.endswith("moments") or field in (POLICY_METRICS, *fresh_fields)

    networks = {
        "algorithm": jax.tree.map_with_path(
            lambda path, node: None if is_left_out(path, node) else node, fresh.algorithm, is_leaf=_is_optimiser_state
        ),
        "reward_scale": fresh.reward_scale,
    }
    names = to_arrays(networks).keys()
    taken = from_arrays(networks, {name: array for name, array in saved.items() if name in names})
    return to_arrays(fresh) | to_arrays(taken)


def _is_optimiser_state(node: PyTree) -> bool:
    return type(node).__module__.partition(".")[0] == "optax"
