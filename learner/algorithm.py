"""What an algorithm is: pure functions over explicit state, knowing nothing of Ray or replay."""

from typing import Any, NamedTuple, Protocol

import jax

from headrace import imports
from headrace.configs.schema import Settings
from headrace.learner.encoders import Observation
from headrace.messages import Batch
from headrace.specs import Specs

Metrics = dict[str, jax.Array]

_BUILT_IN = {
    "SimpleQ": "simple_q:SimpleQ",
    "DQN": "dqn:DQN",
    "APEX": "dqn:DQN",
    "SAC": "sac:SAC",
    "DDPG": "ddpg:DDPG",
    "TD3": "ddpg:DDPG",
    "APEX_DDPG": "ddpg:DDPG",
}


class Clock(NamedTuple):
    """What schedules depend on. It is an argument, so that they never cause a compilation."""

    updates: jax.Array  # including the one being made
    env_steps: jax.Array


class Algorithm(Protocol):
    """Actions here are the agent's: an index if discrete, else a vector in [-1, 1]."""

    def init(self, key: jax.Array) -> Any:
        """The state: a tree of arrays with all that learning changes."""

    def weights(self, state: Any) -> Any:
        """The part of the state that `act` and `priorities` need."""

    def act(self, weights: Any, obs: Observation, key: jax.Array | None) -> jax.Array:
        """Actions drawn from the policy, or its greedy ones when there is no key."""

    def priorities(self, weights: Any, batch: Batch) -> jax.Array:
        """A first estimate of each row's priority, made on the runner."""

    def update(self, state: Any, batch: Batch, key: jax.Array, clock: Clock) -> tuple[Any, jax.Array, Metrics]:
        """One gradient step: the new state, each row's priority, and scalars to report."""


def build_algorithm(settings: Settings, specs: Specs) -> Algorithm:
    discrete_sac = settings.run == "SAC" and specs.action.discrete
    name = "discrete_sac:DiscreteSAC" if discrete_sac else _BUILT_IN[settings.run]
    return imports.find(f"headrace.learner.{name}")(settings, specs)
