"""Describes the memory of a recurrent policy, and the sequences that it learns from. It needs only NumPy.

A recurrent policy carries a vector from each step to the next. That **carry** is the cell's **state**, followed by
the previous action and reward if the policy takes them as inputs. It is all zeros at the start of an episode.
"""

from dataclasses import dataclass
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from headrace.core.specs import ActionSpec


@dataclass(frozen=True)
class MemorySpec:
    """Holds the sizes of a recurrent policy's inputs and of its sequences."""

    lstm_size: int
    state_size: int  # With the user's own code it is 0, until a trace of the network has shown it.
    takes_action: bool  # Whether the previous action is an input.
    takes_reward: bool
    length: int  # The most steps that are learned from in one sequence.
    burn_in: int  # The steps before those, which only bring the state up to date.
    stores_state: bool  # Whether a sequence starts from the state that the policy had there, and not from zeros.

    @property
    def observations(self) -> int:
        """The number of observations that a network is unrolled over in one sequence."""
        return self.burn_in + self.length + 1

    @property
    def stored_size(self) -> int:
        """The number of values that the replay keeps beside each sequence."""
        return self.state_size if self.stores_state else 0

    def carry_size(self, action: "ActionSpec") -> int:
        return self.state_size + self.takes_action * action.size + self.takes_reward

    def previous_inputs(self, action: "ActionSpec", env_actions: Any, rewards: Any, xp: ModuleType = np) -> list[Any]:
        """Returns those of a batch's actions and rewards that the policy takes, each as float32 [batch, values].

        A discrete action becomes a one-hot code. `xp` is `numpy` or `jax.numpy`.
        """
        parts = []
        if self.takes_action:
            parts.append(action_code(action, action.from_env(env_actions), xp))
        if self.takes_reward:
            parts.append(xp.asarray(rewards, np.float32)[:, None])
        return parts


def action_code(spec: "ActionSpec", actions: Any, xp: ModuleType = np) -> Any:
    """Returns a batch of the agent's actions as the input of a network."""
    codes = actions[:, None] == np.arange(spec.size, dtype=np.int32) if spec.discrete else actions
    return xp.asarray(codes, np.float32)
