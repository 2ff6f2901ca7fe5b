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

        self.joined: list[int] = []  # The streams of the agents whose first observation this step gave.
        self.lost: list[int] = []  # The streams of the agents that were truncated without a last observation.


class EnvInfos(ListedInfos):
    """Holds each env's infos by agent, and reads them as one `info` for the env: each number's mean over its agents."""

    def of(self, env: int) -> dict[Any, float]:
        infos = [info for info in self[env].values() if isinstance(info, Mapping)]
        keys = dict.fromkeys(key for info in infos for key in info)
        means = {key: _mean_over_agents(self[env], key) for key in keys}
        return {key: mean for key, mean in means.items() if mean is not None}

    def numbers(self, key: Any) -> np.ndarray:
        return np.array([_mean_over_agents(infos, key) for infos in self], float)  # None becomes NaN.


def _mean_over_agents(infos: ByAgent, key: Any) -> float | None:
    values = [as_metric(info.get(key)) for info in infos.values() if isinstance(info, Mapping)]
    numbers = [value for value in values if value is not None]
    return fmean(numbers) if numbers else None
