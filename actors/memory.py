"""Keeps a recurrent policy's carry for each env of a runner, and picks the states that the replay is to store.

`headrace/core/memory.py` defines carry and state.
"""

from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from headrace.actors.policy.numpy_policy import NumpyInference
from headrace.actors.record_checks import clipped_rewards
from headrace.core.memory import MemorySpec
from headrace.core.specs import START_AFTER_LOST_STEP, ActionSpec, Specs, StepType

_START = int(StepType.START)
_STEP = int(StepType.STEP)


class Carries:
    """Holds each env's carry. It follows the records, so it is right however an episode ends or an action is chosen.

    New weights take over the carry that the old ones left, as in R2D2.
    """

    def __init__(self, specs: Specs, num_envs: int, clip_rewards: bool | float | None, stores_states: bool) -> None:
        assert specs.memory
        self.values = np.zeros((num_envs, specs.memory.carry_size(specs.action)), np.float32)
        self.stored = StoredStates(specs.memory, num_envs) if stores_states else None
        self._memory = specs.memory
        self._action_spec = specs.action
        self._clip_rewards = clip_rewards
        self._next_states = np.zeros((num_envs, specs.memory.state_size), np.float32)

    def act(self, inference: NumpyInference, inputs: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the actions for inputs that end with `values`. Those stay as they are until `follow` is called."""
        actions, self._next_states = split_output(inference.act(inputs), self._action_spec)
        return actions

    def follow(self, records: np.ndarray, envs: np.ndarray) -> None:
        """Takes the records of one step of the envs, and of the resets after it."""
        if not len(records):
            return
        step_types = records["kind"]
        states = self._next_states[envs]
        rewards = clipped_rewards(records["reward"], self._clip_rewards)
        previous = self._memory.previous_inputs(self._action_spec, records["action"], rewards)
        self.values[envs] = np.concatenate([states, *previous], axis=1)
        self.values[envs[(step_types == _START) | (step_types == START_AFTER_LOST_STEP)]] = 0
        if self.stored:
            self.stored.add(step_types, envs, states)


class StoredStates:
    """Lists the state at the start of each sequence's burn-in, in the order in which the table completes sequences.

    Sequence k of an episode learns from step k x length on, so its burn-in starts at step k x length - burn_in.
    """

    def __init__(self, memory: MemorySpec, num_envs: int) -> None:
        self._memory = memory
        self._steps = [0] * num_envs  # of each env's episode
        # For each env, the states of the sequences whose burn-in has begun and that are not complete.
        self._waiting: list[deque[np.ndarray]] = [deque() for _ in range(num_envs)]
        self._complete: list[np.ndarray] = []
        # The burn-in of the first sequences reaches back to the start of the episode.
        self._first_states = [np.zeros(memory.state_size, np.float32)] * (memory.burn_in // memory.length + 1)

    def add(self, step_types: np.ndarray, envs: np.ndarray, states: np.ndarray) -> None:
        """Takes records in their order, each with the state in which the policy meets its observation."""
        length = self._memory.length
        for index, (step_type, env) in enumerate(zip(step_types.tolist(), envs.tolist(), strict=True)):
            if step_type in (_START, START_AFTER_LOST_STEP):
                if step_type == START_AFTER_LOST_STEP and self._steps[env] % length:
                    self._complete.append(self._waiting[env].popleft())
                self._steps[env] = 0
                self._waiting[env] = deque(self._first_states)
                continue
            self._steps[env] += 1
            if (self._steps[env] + self._memory.burn_in) % length == 0:
                self._waiting[env].append(states[index].copy())
            if self._steps[env] % length == 0 or step_type != _STEP:
                self._complete.append(self._waiting[env].popleft())

    def take(self) -> np.ndarray:
        """Returns the states of the sequences that have been completed since the last call, [sequences, values]."""
        states = np.array(self._complete, np.float32).reshape(-1, self._memory.state_size)
        self._complete = []
        return states


def split_output(output: Any, spec: ActionSpec) -> tuple[Any, Any]:
    """Returns the agent's actions and the next states, from the one array in which a recurrent policy gives both."""
    if spec.discrete:
        return output[:, 0].astype(np.int32), output[:, 1:]
    return output[:, : spec.size], output[:, spec.size :]
