"""The episode that callbacks get from a multi-agent env. Its getters give dicts by agent, as RLlib's do."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np

from headrace.actors.episode import Episode, Indices, VectorStep


class MultiAgentEpisode(Episode):
    """An episode of a whole env. Its return is the sum over the agents, and `info` has the means of their numbers."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.agent_returns: dict[Hashable, float] = {}  # Of each agent that has appeared so far.
        self._agent_steps = 0

    def add(self, step: VectorStep, row: int) -> None:
        super().add(step, row)
        own = step.by_agent[row]
        for agent in (*own.observations, *own.rewards):
            self.agent_returns.setdefault(agent, 0.0)
        for agent, reward in own.rewards.items():
            self.agent_returns[agent] += reward
        self._agent_steps += len(own.actions)

    @property
    def info(self) -> Mapping[str, Any]:
        """The mean over the agents of each number in the latest step's infos."""
        step, row = self.steps[-1]
        return step.infos.of(row)  # type: ignore[return-value]

    # The members of RLlib's `MultiAgentEpisode`. Indices count env steps. One index gives each agent's value, and
    # several give each agent a list, without the steps in which it was absent.

    def get_observations(self, indices: Indices = None, agent_ids: Any = None) -> dict[Hashable, Any]:
        """Returns the observations as the env gave them, of which number 0 is the reset's."""
        return self._read_by_agent("observations", indices, 0, agent_ids)

    def get_actions(self, indices: Indices = None, agent_ids: Any = None) -> dict[Hashable, Any]:
        return self._read_by_agent("actions", indices, 1, agent_ids)

    def get_rewards(self, indices: Indices = None, agent_ids: Any = None) -> dict[Hashable, Any]:
        return self._read_by_agent("rewards", indices, 1, agent_ids)

    def get_infos(self, indices: Indices = None, agent_ids: Any = None) -> dict[Hashable, Any]:
        return self._read_by_agent("infos", indices, 0, agent_ids)

    observations = property(get_observations)
    actions = property(get_actions)
    rewards = property(get_rewards)
    infos = property(get_infos)

    @property
    def agent_ids(self) -> set[Hashable]:
        return set(self.agent_returns)

    def agent_steps(self) -> int:
        return self._agent_steps

    # The members of the episodes of RLlib's old API stack. Each gives the latest value that the agent has had.

    def get_agents(self) -> list[Any]:
        return list(self.agent_returns)

    def last_observation_for(self, agent_id: object = None) -> Any:
        return self._latest("observations", agent_id, default=None)

    last_raw_obs_for = last_observation_for

    def last_action_for(self, agent_id: object = None) -> Any:
        action = self._specs.action
        return self._latest("actions", agent_id, default=np.zeros(action.shape, action.dtype))

    def last_reward_for(self, agent_id: object = None) -> float:
        return self._latest("rewards", agent_id, default=0.0)

    def prev_reward_for(self, agent_id: object = None) -> float:
        return self._latest("rewards", agent_id, default=0.0, skip=1)

    def last_info_for(self, agent_id: object = None) -> Mapping[str, Any]:
        return self._latest("infos", agent_id, default={})

    def last_done_for(self, agent_id: object = None) -> bool:
        step, row = self.steps[-1]
        return agent_id not in step.by_agent[row].living

    def _read_by_agent(self, name: str, indices: Indices, first: int, agent_ids: Any) -> dict[Hashable, Any]:
        values = self._read(indices, first, lambda step, row: getattr(step.by_agent[row], name))
        if isinstance(values, list):
            agents = dict.fromkeys(agent for step in values for agent in step)
            values = {agent: [step[agent] for step in values if agent in step] for agent in agents}
        if agent_ids is None:
            return values
        wanted = agent_ids if isinstance(agent_ids, list | set) else [agent_ids]
        return {agent: value for agent, value in values.items() if agent in wanted}

    def _latest(self, name: str, agent_id: object, default: Any, skip: int = 0) -> Any:
        if agent_id is None:
            raise TypeError(f"this episode has several agents, so name one of {self.get_agents()}")
        for step, row in reversed(self.steps):
            values = getattr(step.by_agent[row], name)
            if agent_id in values:
                if not skip:
                    return values[agent_id]
                skip -= 1
        return default
