"""Calls an algorithm on a policy's inputs, in plain JAX. Env runners, saved policies and exports all trace this.

The inputs are the stacked leaves of the observation. For a recurrent policy, its carry follows them.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from headrace.core.specs import Specs
from headrace.learner.algorithms.base import Algorithm
from headrace.learner.batches import Normaliser, normalised
from headrace.learner.networks.recurrent import with_carry, with_next_state
from headrace.learner.types import Observation, PRNGKey, PyTree


def observation_of(inputs: Sequence[Any], normaliser: Normaliser | None, specs: Specs) -> Observation:
    """Returns a policy's inputs as the filtered observation that an algorithm takes."""
    if specs.memory is None:
        return normalised(inputs, normaliser, specs)
    *leaves, carry = inputs
    return with_carry(normalised(leaves, normaliser, specs), carry, specs)


def policy_output(
    algorithm: Algorithm, weights: PyTree, obs: Observation, key: PRNGKey | None, specs: Specs
) -> jax.Array:
    """Returns the actions. A recurrent policy's are followed by its next state, and `split_output` parts the two.

    They are one array because a `NumpyPolicy` has one output, and because each costs a transfer from XLA.
    """
    if specs.memory is None:
        return algorithm.act(weights, obs, key)
    actions, state = with_next_state(algorithm.act, weights, obs, key)
    return jnp.concatenate([actions.reshape(len(state), -1).astype(jnp.float32), state], axis=1)
