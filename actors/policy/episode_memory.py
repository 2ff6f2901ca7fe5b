"""Carries the recurrent states of a trained policy and of its critics through the episode that it is playing."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np

from headrace.actors.memory import split_output
from headrace.actors.policy.arguments import read_action
from headrace.actors.policy.queries import PolicyQueries
from headrace.actors.record_checks import clipped_rewards
from headrace.errors import InputError


class EpisodeMemory:
    """Holds what a recurrent policy remembers. Its methods take and give batches of one."""

    def __init__(self, queries: PolicyQueries) -> None:
        assert queries.specs.memory
        self._queries = queries
        self._memory = queries.specs.memory
        self._action_spec = queries.specs.action
        self.reset()

    def reset(self) -> None:
        self._policy_state = np.zeros((1, self._memory.state_size), np.float32)
        self._value_state = self._policy_state  # That of the network that gives Q-values, which may be the same one.
        self._last_action: np.ndarray | None = None  # In the env's units.
        self._last_value_carry = self.first_carries(1)

    def first_carries(self, count: int) -> np.ndarray:
        """Returns the carries of this many episodes that have just begun."""
        return np.zeros((count, self._memory.carry_size(self._action_spec)), np.float32)

    def previous_inputs(self, prev_action: Any, prev_reward: float | None) -> np.ndarray:
        """Returns the action and reward that led to the next observation, as inputs. An episode begins with zeros."""
        spec = self._action_spec
        if self._last_action is None:
            return self.first_carries(1)[:, self._memory.state_size :]
        action = self._last_action if prev_action is None else spec.to_env(read_action(spec, prev_action))
        reward = np.zeros(1, np.float32)
        if self._memory.takes_reward:
            reward[0] = _checked_reward(prev_reward)
        parts = self._memory.previous_inputs(spec, action, clipped_rewards(reward, self._queries.settings.clip_rewards))
        return np.concatenate([np.zeros((1, 0), np.float32), *parts], axis=1)

    def act(self, stack: Sequence[np.ndarray], previous: np.ndarray, key: np.ndarray | None) -> np.ndarray:
        """Returns the agent's action, which is sampled if there is a key, and moves the states on by a step."""
        queries = self._queries
        inputs = [*stack, np.concatenate([self._policy_state, previous], axis=1)]
        output = queries.inference.act(inputs) if key is None else queries.actions(inputs, key)
        action, self._policy_state = split_output(output, self._action_spec)
        self._last_value_carry = self.value_carry(previous)
        self._value_state = self._policy_state
        if queries.has_critic_state:
            self._value_state = queries.next_critic_state([*stack, self._last_value_carry])
        self._last_action = self._action_spec.to_env(action)
        return action

    def value_carry(self, previous: np.ndarray | None) -> np.ndarray:
        """Returns the carry for the Q-values of the next observation, or without `previous` for those of the last."""
        return self._last_value_carry if previous is None else np.concatenate([self._value_state, previous], axis=1)


def _checked_reward(reward: object) -> float:
    if reward is None:
        raise InputError(
            "this policy was trained with model.lstm_use_prev_reward, so after an episode's first step it needs the "
            "last reward: act(obs, prev_reward=reward). Call reset() when an episode ends."
        )
    value = np.asarray(reward).item() if np.size(reward) == 1 else None  # type: ignore[arg-type]
    if not (isinstance(value, Real) and math.isfinite(value)):
        raise InputError(f"prev_reward must be one finite number, not {reward!r}.")
    return float(value)
