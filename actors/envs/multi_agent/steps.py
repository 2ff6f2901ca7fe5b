"""Describes a step of several multi-agent envs, as their group hands it to the recorder."""

from collections.abc import Hashable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from headrace.actors.callbacks import as_metric
from headrace.actors.envs.infos import ListedInfos

ByAgent = Mapping[Hashable, Any]


class EnvStep(NamedTuple):
    """What one env got and gave in a step, by agent and in its own terms. A reset has no actions or rewards."""

    observations: ByAgent
    infos: ByAgent
    living: Sequence[Hashable]  # The agents that are in an episode afterwards.
    actions: ByAgent
    rewards: ByAgent


class AgentSteps:
    """Gathers one step of all of a group's envs. Each (env, agent) pair has a stream, and only some have acted."""

    def __init__(self) -> None:
        # These have an entry for each agent whose step makes a transition.
        self.streams: list[int] = []
        self.rewards: list[float] = []
        self.step_types: list[int] = []
        self.infos = ListedInfos()
        # These have an entry for each env.
        self.envs: list[EnvStep] = []
        self.env_rewards: list[float] = []  # The sum over its agents.
        self.env_step_types: list[int] = []
        self.last_infos: list[ByAgent] = []  # Of the agents whose own episodes have ended within the env's.

        self.joined: list[int] = []  # The streams of the agents whose first observation this step gave.
        self.lost: list[int] = []  # The streams of the agents that were truncated without a last observation.


class EnvInfos(ListedInfos):
    """Holds each env's infos by agent, and reads them as one `info` for the env: each number's mean over its agents."""

    def of(self, env: int) -> dict[Any, float]:
        return _means_over_agents(self[env])

    def numbers(self, key: Any) -> np.ndarray:
        return np.array([_mean_over_agents(infos, key) for infos in self], float)  # None becomes NaN.


class ClosingInfos(EnvInfos):
    """Reads the `info` that ends an env's episode from each agent's own last one, so agents that left early count."""

    def __init__(self, steps: AgentSteps) -> None:
        super().__init__(step.infos for step in steps.envs)
        self._last_infos = steps.last_infos

    def of(self, env: int) -> dict[Any, float]:
        return _means_over_agents({**self[env], **self._last_infos[env]})


def _means_over_agents(infos: ByAgent) -> dict[Any, float]:
    keys = dict.fromkeys(key for info in infos.values() if isinstance(info, Mapping) for key in info)
    means = {key: _mean_over_agents(infos, key) for key in keys}
    return {key: mean for key, mean in means.items() if mean is not None}


def _mean_over_agents(infos: ByAgent, key: Any) -> float | None:
    values = [as_metric(info.get(key)) for info in infos.values() if isinstance(info, Mapping)]
    numbers = [value for value in values if value is not None]
    return fmean(numbers) if numbers else None
