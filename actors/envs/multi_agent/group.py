"""Steps a runner's parallel envs, and follows which of their agents are present.

Each pair of an env and one of its `possible_agents` has a stream: `env * len(possible_agents) + agent`. That is also
the agent's row in the policy's input. An agent's episode runs from its first observation to its own end, so one
episode of the env may hold several of an agent's, or none.
"""

import logging
from collections.abc import Hashable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.actors.agent_recorder import AgentRecorder
from headrace.actors.envs.failures import exits_as_errors
from headrace.actors.envs.infos import copied
from headrace.actors.envs.lookup import EnvLookupError
from headrace.actors.envs.multi_agent.kinds import ParallelEnv
from headrace.actors.envs.multi_agent.observations import AgentObservations, shared_specs
from headrace.actors.envs.multi_agent.steps import AgentSteps, ByAgent, EnvStep
from headrace.actors.envs.seeding import seed_spaces
from headrace.actors.envs.validation import checked_step_result, first_observation, reward_as_float
from headrace.actors.policy.frames import read_leaf
from headrace.actors.recorder import Recorder
from headrace.configs.schema.common import Settings
from headrace.core.specs import StepType

_STEP = int(StepType.STEP)
_TRUNCATED = int(StepType.TRUNCATED)
_TERMINATED = int(StepType.TERMINATED)

log = logging.getLogger("headrace")


class AgentGroup:
    """Steps parallel envs one after another. Its `count` is the number of streams, and not of envs."""

    def __init__(self, envs: Sequence[ParallelEnv], settings: Settings, warns: bool = False) -> None:
        """With `warns`, it says once if an env truncates an episode before the config's `horizon`."""
        num_agents = len(envs[0].possible_agents)
        own_specs = shared_specs(envs[0], settings)
        for env in envs[1:]:
            if len(env.possible_agents) != num_agents or shared_specs(env, settings) != own_specs:
                raise EnvLookupError("gives envs that differ in their spaces or in the number of possible_agents.")
        self._observations = AgentObservations(envs[0], settings)
        self.specs = self._observations.specs
        self.count = len(envs) * num_agents
        self.first = envs[0]
        self.members = envs
        self._num_agents = num_agents
        self._horizon = settings.horizon
        self._warns = warns
        # For each env: the stream of each possible agent, the agents that are in an episode, and its episode's steps.
        self._streams = [
            {agent: index * num_agents + place for place, agent in enumerate(env.possible_agents)}
            for index, env in enumerate(envs)
        ]
        self._living: list[list[Hashable]] = [[] for _ in envs]
        self._lengths = [0] * len(envs)
        # For each env, the info with which each agent's own episode has ended.
        self._last_infos: list[dict[Hashable, Any]] = [{} for _ in envs]
        # For each leaf, the latest observation of every stream.
        self._obs_buffers = [np.zeros((self.count, *leaf.shape), leaf.dtype) for leaf in self.specs.leaves]

    def reset(self, recorder: Recorder, seed: int | None) -> None:
        """Starts a new episode in every env. Env i is seeded with `seed + i`."""
        assert isinstance(recorder, AgentRecorder)
        for index, env in enumerate(self.members):
            if seed is None:
                self._reset_env(recorder, index)
            else:
                _seed_agent_spaces(env, seed + index)
                self._reset_env(recorder, index, seed=seed + index)

    def step(self, recorder: Recorder, actions: np.ndarray) -> None:
        """Steps every env with its streams' actions, records that, and resets the envs that have no agent left."""
        assert isinstance(recorder, AgentRecorder)
        env_actions = self.specs.action.one_by_one(actions)
        steps = AgentSteps()
        for index in range(len(self.members)):
            self._step_env(index, env_actions, steps)
        recorder.step_agents(self._obs_buffers, actions, steps)
        for index, living in enumerate(self._living):
            if not living:
                self._reset_env(recorder, index)

    @exits_as_errors()
    def close(self) -> None:
        for env in self.members:
            if hasattr(env, "close"):
                env.close()

    def _reset_env(self, recorder: AgentRecorder, index: int, **reset_arguments: Any) -> None:
        env = self.members[index]
        result = env.reset(**reset_arguments)
        observations = _by_agent(first_observation(result), "reset", "observations")
        infos = result[1] or {}
        agents = list(env.agents)
        if not agents:
            raise ValueError("reset() left env.agents empty. An episode must begin with at least one agent.")
        streams = [self._observe(index, agent, observations, infos) for agent in agents]
        self._living[index] = agents
        self._lengths[index] = 0
        self._last_infos[index] = {}
        recorder.start_env(index, streams, self._obs_buffers, EnvStep(observations, infos, agents, {}, {}))

    def _step_env(self, index: int, env_actions: Any, steps: AgentSteps) -> None:
        """Steps one env, and adds to `steps` what its agents did."""
        env = self.members[index]
        actions = {agent: env_actions[self._stream_of(index, agent)] for agent in env.agents}
        result = checked_step_result(env.step(dict(actions)))
        observations = _by_agent(result[0], "step", "observations")
        rewards = {agent: reward_as_float(reward) for agent, reward in _by_agent(result[1], "step", "rewards").items()}
        terminations = _by_agent(result[2], "step", "terminations")
        truncations = _by_agent(result[3], "step", "truncations")
        infos = _by_agent(result[4] or {}, "step", "infos")
        self._lengths[index] += 1
        is_at_horizon = self._lengths[index] == self._horizon
        present = set(env.agents)

        def step_type_of(agent: Hashable) -> int:
            if terminations.get(agent):
                return _TERMINATED
            return _TRUNCATED if truncations.get(agent) or is_at_horizon or agent not in present else _STEP

        step_types = {agent: step_type_of(agent) for agent in self._living[index]}
        for agent, step_type in step_types.items():
            stream = self._streams[index][agent]
            if step_type != _STEP and isinstance(infos.get(agent), Mapping):
                self._last_infos[index][agent] = copied(infos[agent])
            if step_type == _STEP or observations.get(agent) is not None:
                self._observe(index, agent, observations, infos, is_last=step_type != _STEP)
            elif step_type == _TRUNCATED:
                steps.lost.append(stream)
                continue
            # A terminated agent may lack an observation. Nothing bootstraps from it, so the one before stands in.
            steps.streams.append(stream)
            steps.rewards.append(rewards.get(agent, 0.0))
            steps.step_types.append(step_type)
            steps.infos.append(infos.get(agent))

        living = [agent for agent, step_type in step_types.items() if step_type == _STEP]
        for agent in env.agents:
            # Some envs go on listing an agent that has ended. It is back only once it has an observation again.
            has_appeared = agent not in actions or observations.get(agent) is not None
            if agent not in step_types and has_appeared and step_type_of(agent) == _STEP:
                steps.joined.append(self._observe(index, agent, observations, infos))
                living.append(agent)
        self._living[index] = living

        ending = _TRUNCATED if _TRUNCATED in step_types.values() else _TERMINATED
        if not living and ending == _TRUNCATED and not is_at_horizon:
            self._warn_of_early_truncation(self._lengths[index])
        steps.envs.append(EnvStep(observations, infos, living, actions, rewards))
        steps.last_infos.append(self._last_infos[index])
        steps.env_rewards.append(sum(rewards.values()))
        steps.env_step_types.append(_STEP if living else ending)

    def _observe(
        self, index: int, agent: Hashable, observations: ByAgent, infos: ByAgent, is_last: bool = False
    ) -> int:
        """Copies an agent's observation into the buffers, and returns its stream."""
        stream = self._stream_of(index, agent)
        if observations.get(agent) is None:
            raise ValueError(f"{agent!r} is in env.agents, and has no observation. Every living agent needs one.")
        place = stream % self._num_agents
        obs = self._observations.for_policy(observations[agent], infos.get(agent), agent, place, is_last)
        for leaf, buffer in zip(self.specs.leaves, self._obs_buffers, strict=True):
            buffer[stream] = read_leaf(leaf, obs)
        return stream

    def _stream_of(self, index: int, agent: Hashable) -> int:
        if agent not in self._streams[index]:
            raise ValueError(f"{agent!r} is in env.agents, but was not in possible_agents when the env was built.")
        return self._streams[index][agent]

    def _warn_of_early_truncation(self, length: int) -> None:
        if self._warns and self._horizon:
            self._warns = False
            log.warning(
                f"Notice: horizon is {self._horizon}, but the env itself truncated an episode after {length} steps. "
                "Raise its own limit, such as max_cycles, in env_config."
            )


def _by_agent(values: object, method: str, name: str) -> ByAgent:
    if not isinstance(values, Mapping):
        raise TypeError(f"a parallel env's {method}() must give its {name} as a dict by agent, not {values!r:.80}")
    return values


def _seed_agent_spaces(env: ParallelEnv, seed: int) -> None:
    """Seeds every agent's spaces, which the env may sample."""
    all_spaces = SimpleNamespace(
        observation_space=spaces.Tuple(map(env.observation_space, env.possible_agents)),
        action_space=spaces.Tuple(map(env.action_space, env.possible_agents)),
    )
    seed_spaces(all_spaces, seed)
