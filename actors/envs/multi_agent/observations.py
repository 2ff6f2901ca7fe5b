"""Finds the spaces that a parallel env's agents share, and makes the policy's observation from an agent's own.

Two parts may be added to an agent's observation: its id, and an action mask that the env gives in `info`. They become
entries of a Dict observation. Any other observation is first put into a Dict, under the key `observation`.
"""

from collections.abc import Hashable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.actors.envs.multi_agent.kinds import ParallelEnv
from headrace.actors.envs.spaces import SpaceError, specs_of
from headrace.actors.envs.validation import first_observation
from headrace.configs.schema.common import Settings
from headrace.core.specs import Specs

AGENT_ID = "agent_id"
OBSERVATION = "observation"


class AgentObservations:
    """Has the `specs` of the shared policy, and turns what the env gives an agent into an observation of those."""

    def __init__(self, env: ParallelEnv, settings: Settings) -> None:
        """Reads the env's spaces. If its actions are discrete, it resets the env to look for a mask in `info`."""
        own_specs = shared_specs(env, settings)
        first_agent = env.possible_agents[0]
        space = env.observation_space(first_agent)
        # The key under which an `info` could have the mask, if the observation has none.
        self._mask_key = settings.action_mask_key if own_specs.action.discrete and own_specs.mask is None else None
        self._adds_mask = self._mask_key is not None and _has_mask_in_info(env, self._mask_key)
        self._adds_id = settings.observe_agent_id
        self._is_dict = isinstance(space, spaces.Dict)
        self._all_actions = np.ones(own_specs.action.size, np.int8) if self._adds_mask else None

        added: dict[Any, spaces.Space[Any]] = {}
        if self._adds_mask:
            added[self._mask_key] = spaces.MultiBinary(own_specs.action.size)
        if self._adds_id:
            added[AGENT_ID] = spaces.Discrete(len(env.possible_agents))
        if added:
            parts = dict(space.spaces) if self._is_dict else {OBSERVATION: space}
            if self._adds_id and AGENT_ID in parts:
                raise SpaceError(f"its observation has an entry {AGENT_ID!r} already. Remove observe_agent_id.")
            space = spaces.Dict(parts | added)
        specs = specs_of(space, env.action_space(first_agent), settings.action_mask_key, settings.action_bound)
        self.specs = replace(specs, agents=tuple(map(str, env.possible_agents)))

    def for_policy(self, obs: Any, info: object, agent: Hashable, index: int, is_last: bool) -> Any:
        """Returns the policy's observation. `index` is the agent's place in `possible_agents`.

        No action follows an agent's last observation, so that may come without a mask, and then allows every action.
        """
        mask = info.get(self._mask_key) if self._mask_key is not None and isinstance(info, Mapping) else None
        if mask is not None and not self._adds_mask:
            raise ValueError(
                f"the info of {agent!r} has {self._mask_key!r}, and the infos of the first reset had none. Give the "
                "mask there too, or set action_mask_key: null."
            )
        if not (self._adds_mask or self._adds_id):
            return obs
        parts = dict(obs) if self._is_dict else {OBSERVATION: obs}
        if self._adds_id:
            parts[AGENT_ID] = index
        if self._adds_mask:
            if mask is None and not is_last:
                raise ValueError(f"the info of {agent!r} has no {self._mask_key!r}. Give a mask for every action.")
            parts[self._mask_key] = self._all_actions if mask is None else np.ravel(mask)
        return parts


def shared_specs(env: ParallelEnv, settings: Settings) -> Specs:
    """Returns the specs of the agents' own spaces, or raises `SpaceError` if two agents differ in them."""

    def specs_for(agent: Hashable) -> Specs:
        agent_spaces = env.observation_space(agent), env.action_space(agent)
        return specs_of(*agent_spaces, settings.action_mask_key, settings.action_bound)

    first, *others = env.possible_agents
    specs = specs_for(first)
    for other in others:
        other_specs = specs_for(other)
        if other_specs != specs:
            kind = "observation" if other_specs.action == specs.action else "action"
            space_of = getattr(env, f"{kind}_space")
            wrapper = "pad_observations_v0" if kind == "observation" else "pad_action_space_v0"
            raise SpaceError(
                f"its agents have unequal {kind} spaces: {space_of(first)} for {first!r}, and {space_of(other)} for "
                f"{other!r}. One shared policy needs the same for all. Pad them with a wrapper, such as SuperSuit's "
                f"{wrapper}."
            )
    return specs


def _has_mask_in_info(env: ParallelEnv, key: str) -> bool:
    result = env.reset()
    first_observation(result)
    infos = result[1] or {}
    return any(isinstance(info, Mapping) and info.get(key) is not None for info in infos.values())
