"""The `Episode` that callbacks get, with the members of both of RLlib's episode classes that concern one agent."""

import uuid
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from headrace.actors.envs.infos import StepInfos
from headrace.actors.envs.multi_agent.steps import EnvStep
from headrace.actors.metrics_logger import LoggedValue
from headrace.core.specs import Specs, StepType

Indices = int | slice | Sequence[int] | None


class VectorStep(NamedTuple):
    """A copy of what a step, or a reset, gave for several envs. Their episodes share it, and each reads its own row."""

    infos: StepInfos
    leaves: Sequence[np.ndarray] | None = None  # A JAX env's steps never leave the compiled loop.
    actions: np.ndarray | None = None
    rewards: np.ndarray | None = None
    step_types: np.ndarray | None = None
    by_agent: Sequence[EnvStep] = ()  # Multi-agent envs have this in place of `leaves` and `actions`.


class Episode:
    """An episode that is under way or has just ended. Numbers that are put into `custom_metrics` are reported."""

    def __init__(self, specs: Specs, worker_index: int, vector_index: int, in_evaluation: bool, max_steps: int) -> None:
        """Starts an episode that remembers its latest `max_steps` steps."""
        self.total_reward = 0.0
        self.length = 0
        self.is_done = False
        self.worker_index = worker_index
        self.vector_index = vector_index
        self.env_id = vector_index
        self.in_evaluation = in_evaluation
        self.custom_metrics: dict[str, Any] = {}
        self.custom_data: dict[Any, Any] = {}
        self.user_data = self.custom_data
        self.hist_data: dict[str, Any] = {}  # Nothing reports this or `media`.
        self.media: dict[str, Any] = {}
        self.logged: dict[str, LoggedValue] = {}  # What `metrics_logger` got during this episode.
        # The reset and then each step, as the vector step and this env's row in it.
        self.steps: deque[tuple[VectorStep, int]] = deque(maxlen=max_steps + 1)
        self._specs = specs

    def add(self, step: VectorStep, row: int) -> None:
        """Remembers the reset, or the next step."""
        self.steps.append((step, row))

    @property
    def info(self) -> Mapping[str, Any]:
        """The `info` of the latest step."""
        return self.get_infos(-1)

    # The members of RLlib's `SingleAgentEpisode`. Without indices, a getter returns a list for the whole episode.

    def get_observations(self, indices: Indices = None) -> Any:
        """Returns observations, of which number 0 is the reset's. They are the env's own: not stacked or filtered."""
        return self._read(indices, 0, lambda step, row: self._specs.nest([leaf[row] for leaf in _kept(step.leaves)]))

    def get_actions(self, indices: Indices = None) -> Any:
        """Returns actions in the env's units, of which number 0 is the first step's."""
        return self._read(indices, 1, lambda step, row: _kept(step.actions)[row])

    def get_rewards(self, indices: Indices = None) -> Any:
        """Returns unclipped rewards, of which number 0 is the first step's."""
        return self._read(indices, 1, lambda step, row: float(_kept(step.rewards)[row]))

    def get_infos(self, indices: Indices = None) -> Any:
        """Returns infos, of which number 0 is the reset's."""
        return self._read(indices, 0, lambda step, row: step.infos.of(row))

    observations = property(get_observations)
    actions = property(get_actions)
    rewards = property(get_rewards)
    infos = property(get_infos)

    def get_return(self) -> float:
        return self.total_reward

    def __len__(self) -> int:
        return self.length

    env_steps = agent_steps = __len__
    t = property(__len__)

    @property
    def is_terminated(self) -> bool:
        step, row = self.steps[-1]
        return self.is_done and bool(_kept(step.step_types)[row] == StepType.TERMINATED)

    @property
    def is_truncated(self) -> bool:
        return self.is_done and not self.is_terminated

    @cached_property
    def id_(self) -> str:
        return uuid.uuid4().hex

    def add_temporary_timestep_data(self, key: str, data: Any) -> None:
        self.custom_data.setdefault(key, []).append(data)

    def get_temporary_timestep_data(self, key: str) -> list[Any]:
        return self.custom_data.get(key, [])

    # The members of the episodes of RLlib's old API stack. There is one agent, so `agent_id` is not read.

    @property
    def episode_id(self) -> int:
        return int(self.id_[:15], 16)

    def get_agents(self) -> list[str]:
        return ["agent0"]

    def last_observation_for(self, agent_id: object = None) -> Any:
        return self.get_observations(-1)

    last_raw_obs_for = last_observation_for

    def last_action_for(self, agent_id: object = None) -> Any:
        """Returns the latest action, or zeros before the first."""
        action = self._specs.action
        return self.get_actions(-1) if self.length else np.zeros(action.shape, action.dtype)

    def last_reward_for(self, agent_id: object = None) -> float:
        return self.get_rewards(-1) if self.length else 0.0

    def prev_reward_for(self, agent_id: object = None) -> float:
        """Returns the reward before the latest, or 0 if there is none."""
        return self.get_rewards(-2) if self.length > 1 else 0.0

    def last_info_for(self, agent_id: object = None) -> Mapping[str, Any]:
        return self.info

    def last_done_for(self, agent_id: object = None) -> bool:
        return self.is_done

    def _read(self, indices: Indices, first: int, value_of: Callable[[VectorStep, int], Any]) -> Any:
        """Indexes the values from step `first` to the latest as a list would. Step 0 is the reset."""
        numbers = range(first, self.length + 1)
        forgotten = self.length + 1 - len(self.steps)
        is_single = isinstance(indices, int | np.integer)
        steps = self.steps if is_single else list(self.steps)  # A deque is slow to index in its middle.

        def value_at(number: int) -> Any:
            if number < forgotten:
                _kept(steps[-1][0].by_agent or steps[-1][0].leaves)
                raise IndexError(
                    f"this episode has {self.length:,} steps and remembers only its last {len(steps) - 1:,}. "
                    "Keep what you need in episode.custom_data, in on_episode_step."
                )
            return value_of(*steps[number - forgotten])

        if isinstance(indices, int | np.integer):
            return value_at(numbers[indices])
        if indices is None or isinstance(indices, slice):
            return [value_at(number) for number in numbers[indices or slice(None)]]
        return [value_at(numbers[index]) for index in indices]


def _kept(values: Any) -> Any:
    if values is None:
        raise LookupError(
            "a JAX env's episode has only its return, its length and its last info. Put what you need into the "
            "env's info, and reduce it with info_metrics."
        )
    return values
