"""What an algorithm is: pure functions over explicit state, knowing nothing of Ray or replay."""

import importlib
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import optax

from headrace.configs.schema import Schedule, Settings
from headrace.messages import Batch
from headrace.specs import Specs

Observation = tuple[jax.Array, ...]  # per leaf: [batch, frame stack, ...]
Metrics = dict[str, jax.Array]

_BUILT_IN = {"DQN": "dqn:DQN", "APEX": "dqn:DQN", "SAC": "sac:SAC"}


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
    module, name = _BUILT_IN[settings.run].split(":")
    return getattr(importlib.import_module(f"headrace.learner.{module}"), name)(settings, specs)


class Adam:
    """Adam after clipping by global norm, with a learning rate that may follow the env steps."""

    def __init__(self, rate: float | Schedule, eps: float, clip: float | None) -> None:
        self._schedule = rate if isinstance(rate, list) else [(0, rate)]
        clipping = [optax.clip_by_global_norm(clip)] if clip else []
        self._direction = optax.chain(*clipping, optax.scale_by_adam(eps=eps))

    def init(self, params: Any) -> Any:
        return self._direction.init(params)

    def step(self, params: Any, grads: Any, moments: Any, clock: Clock) -> tuple[Any, Any]:
        steps, rates = zip(*self._schedule, strict=True)
        rate = rates[0] if len(rates) == 1 else jnp.interp(clock.env_steps, *jnp.array([steps, rates], float))
        direction, moments = self._direction.update(grads, moments)
        return jax.tree.map(lambda value, change: value - rate * change, params, direction), moments


def sync_target(target: Any, online: Any, clock: Clock, period: int, tau: float) -> Any:
    """Move the target towards the online network on every `period`-th update."""

    def moved() -> Any:
        return optax.incremental_update(online, target, tau)

    return moved() if period == 1 else jax.lax.cond(clock.updates % period == 0, moved, lambda: target)
