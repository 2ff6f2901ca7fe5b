"""The policy as a compiled loop calls it: pure functions of the flat vector of weights that the learner publishes."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import jax
import numpy as np

from headrace.actors.policy.acting import observation_of, policy_output
from headrace.actors.policy.inference import weight_shapes
from headrace.configs.schema.common import Settings
from headrace.core.specs import Specs
from headrace.core.vectors import split_vector
from headrace.learner.algorithms.base import build_algorithm
from headrace.learner.batches import blank_normaliser
from headrace.learner.types import PRNGKey, PyTree


class PolicyInputs(NamedTuple):
    """What a rollout request may replace."""

    weights: PyTree  # The flat vector, or after `TracedPolicy.unpacked` the algorithm's tree.
    normaliser: Any


class TracedPolicy:
    """Computes actions and annotations. With `samples` it samples its actions, and otherwise it is greedy."""

    def __init__(self, settings: Settings, specs: Specs, samples: bool) -> None:
        self._algorithm = build_algorithm(settings, specs)
        self._specs = specs
        self._samples = samples
        self._shapes = weight_shapes(settings, specs)
        num_weights = sum(leaf.size for leaf in jax.tree.leaves(self._shapes))
        self.blank_inputs = PolicyInputs(np.zeros(num_weights, np.float32), blank_normaliser(settings, specs))

    def unpacked(self, inputs: PolicyInputs) -> PolicyInputs:
        """Returns the inputs with the weights as the algorithm's tree, which `act` and `annotate` need."""
        shapes, structure = jax.tree.flatten(self._shapes)
        parts = split_vector(inputs.weights, [like.shape for like in shapes])
        leaves = [part.astype(like.dtype) for part, like in zip(parts, shapes, strict=True)]
        return inputs._replace(weights=jax.tree.unflatten(structure, leaves))

    def act(self, inputs: PolicyInputs, obs: Sequence[jax.Array], key: PRNGKey) -> jax.Array:
        """Returns `policy_output`. A recurrent policy's carry follows the leaves in `obs`."""
        obs = observation_of(obs, inputs.normaliser, self._specs)
        return policy_output(self._algorithm, inputs.weights, obs, key if self._samples else None, self._specs)

    def annotate(
        self, inputs: PolicyInputs, obs: Sequence[jax.Array], actions: jax.Array, key: PRNGKey
    ) -> dict[str, jax.Array]:
        """Returns those of the algorithm's extra fields that it computes itself, for the actions that are taken."""
        if not (self._specs.extras and hasattr(self._algorithm, "annotate")):
            return {}
        obs = observation_of(obs, inputs.normaliser, self._specs)
        return cast(Any, self._algorithm).annotate(inputs.weights, obs, actions, key)
