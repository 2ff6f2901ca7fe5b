"""The interface of an algorithm: pure functions over explicit state, which know nothing of Ray or the replay."""

from typing import NamedTuple, Protocol

import jax

from headrace.configs.schema.common import Settings
from headrace.core import imports
from headrace.core.messages import TrainBatch
from headrace.core.specs import Specs
from headrace.learner.types import Metrics, Observation, PRNGKey, PyTree


class Clock(NamedTuple):
    """The run's progress, for schedules. It is a traced argument, so that a schedule never causes a compilation."""

    updates: jax.Array  # counts the update that is being made, so the first is 1
    env_steps: jax.Array


class Algorithm(Protocol):
    """What the learner and the env runners need of an algorithm. Its class is called as `Name(settings, specs)`.

    Actions are in the agent's terms, not the env's: an index if they are discrete, else a vector in [-1, 1].

    These members are optional:

    - `extra_fields` gives, by name, the shapes of further fields to store with each step.
    - `annotate(weights, obs, action, key)` computes those of them that are not in the env's `info`.
    - `action_values(weights, obs, action)` gives a trained policy's Q-values: [batch] for continuous actions, and
      [batch, actions] for discrete ones, where `action` is None.
    - `critics_field` names the field of the state that `action_values` gets in place of the policy's weights.
    """

    def init(self, key: PRNGKey) -> PyTree:
        """Returns the initial state: a tree of arrays that holds everything that learning changes."""

    def weights(self, state: PyTree) -> PyTree:
        """Returns the part of the state that `act` and `priorities` need, which is sent to the env runners."""

    def act(self, weights: PyTree, obs: Observation, key: PRNGKey | None) -> jax.Array:
        """Returns actions sampled from the policy, or its greedy actions if `key` is None."""

    def priorities(self, weights: PyTree, batch: TrainBatch) -> jax.Array:
        """Returns a first estimate of each transition's priority. It runs on the env runner."""

    def update(self, state: PyTree, batch: TrainBatch, key: PRNGKey, clock: Clock) -> tuple[PyTree, jax.Array, Metrics]:
        """Takes one gradient step, and returns the new state, each transition's priority and scalars to report."""


def build_algorithm(settings: Settings, specs: Specs) -> Algorithm:
    """Imports the class that the settings name, and builds it for an env with these specs.

    A class can hand discrete action spaces to another, by giving its import path as `discrete_implementation`.
    Subclasses do not inherit that, since the other class would lack their changes.
    """
    algorithm_class = imports.find(settings.implementation)
    discrete_implementation = vars(algorithm_class).get("discrete_implementation")
    if specs.action.discrete and discrete_implementation:
        algorithm_class = imports.find(discrete_implementation)
    return algorithm_class(settings, specs)
