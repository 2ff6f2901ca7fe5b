"""Checks what an env returns from `reset` and `step`, and converts it to plain data."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np

from headrace.actors.envs.atari import LIFE_LOST
from headrace.actors.envs.failures import exits_as_errors
from headrace.actors.envs.infos import PORTABLE_INFO, PortableInfo
from headrace.actors.envs.seeding import seed_global_generators, seed_spaces, seeded_constructors
from headrace.actors.envs.spaces import specs_of
from headrace.actors.envs.types import Env, Info, StepResult
from headrace.actors.hindsight.goal_functions import LocalGoalFunctions
from headrace.actors.policy.frames import read_leaf
from headrace.core.specs import LeafPath


class _SubprocessEnv(gym.Wrapper[Any, Any, Any, Any]):
    """Wraps an env of an ASYNC vector so that only plain data goes to the runner. Its own `info` may not pickle."""

    def __init__(self, env: Env, action_bound: float | None) -> None:
        super().__init__(env)
        self._specs = specs_of(env.observation_space, env.action_space, None, action_bound)
        self.goal_functions = LocalGoalFunctions(env)  # With hindsight, the runner calls this through the vector.

    @exits_as_errors()
    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        if seed is not None:
            seed_global_generators(seed)
            seed_spaces(self.env, seed)
        obs = first_observation(self.env.reset(seed=seed))
        return self._plain_observation(obs), {}

    @exits_as_errors()
    def step(self, action: Any) -> StepResult:
        (env_action,) = self._specs.action.one_by_one(np.asarray(action)[None])
        obs, reward, terminated, truncated, info = checked_step_result(self.env.step(env_action))
        return (
            self._plain_observation(obs),
            reward_as_float(reward),
            bool(terminated),
            bool(truncated),
            {LIFE_LOST: is_life_lost(info), PORTABLE_INFO: PortableInfo(info)},
        )

    def _plain_observation(self, obs: object) -> object:
        """Returns the observation as dicts, tuples and arrays, with exactly the shapes and dtypes of its space."""
        leaves = {leaf.path: read_leaf(leaf, obs) for leaf in self._specs.leaves}

        def rebuild(space: Any, path: LeafPath) -> object:
            if isinstance(space, gym.spaces.Dict):
                return {key: rebuild(part, (*path, key)) for key, part in space.items()}
            if isinstance(space, gym.spaces.Tuple):
                return tuple(rebuild(part, (*path, index)) for index, part in enumerate(space))
            if path in leaves:
                return leaves[path].astype(space.dtype)
            return np.zeros(space.shape, space.dtype)  # A space of no elements has no leaf.

        return rebuild(self.observation_space, ())


def make_subprocess_env(make: Callable[[], Env], seed: int | None, runner_pid: int, action_bound: float | None) -> Env:
    """Builds an env of an ASYNC vector. Gymnasium also calls this once in the runner's process, to read the spaces."""
    if os.getpid() != runner_pid:
        # A process group of its own keeps Ctrl-C from the env, so that the driver can first write its checkpoint.
        os.setpgid(0, 0)
        if seed is not None:
            seed_global_generators(seed)
    with seeded_constructors(seed):
        return _SubprocessEnv(make(), action_bound)


def checked_step_result(result: object) -> Sequence[Any]:
    """Returns what `env.step` returned, or raises a `TypeError` if it does not have Gymnasium's five parts."""
    if not isinstance(result, tuple | list) or len(result) != 5:
        raise TypeError(
            "step() must return (observation, reward, terminated, truncated, info). Where the old Gym had four values, "
            "write: return observation, reward, done, False, info"
        )
    return result


def first_observation(result: object) -> object:
    """Returns the observation from what `env.reset` returned, or raises a `TypeError` if that has another form."""
    if not isinstance(result, tuple | list) or len(result) != 2 or not isinstance(result[1], Mapping | None):
        raise TypeError(
            "reset() must return (observation, info). Where the old Gym had one value, write: return observation, {}"
        )
    return result[0]


def reward_as_float(reward: object) -> float:
    """Returns a float for any kind of number, or for an array of one element."""
    return float(np.asarray(reward).item())


def is_life_lost(info: object) -> bool:
    """Returns whether a step lost a life in an Atari game that is not over yet."""
    return isinstance(info, Mapping) and bool(info.get(LIFE_LOST))
