"""Steps a runner's envs together, as a group, and resets them when their episodes end.

A group records only real env steps, each with its true next observation, however its envs reset themselves.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode
from gymnasium.wrappers import OrderEnforcing, TimeLimit

from headrace.actors.envs.batched import is_batched
from headrace.actors.envs.factory import EnvFactory, EnvLookupError
from headrace.actors.envs.failures import exits_as_errors
from headrace.actors.envs.infos import ListedInfos
from headrace.actors.envs.libraries import LibrarySource
from headrace.actors.envs.multi_agent.group import AgentGroup
from headrace.actors.envs.multi_agent.kinds import is_multi_agent
from headrace.actors.envs.seeding import seed_spaces, seeded_constructors, spaces_of
from headrace.actors.envs.simulators import (
    Simulator,
    building_another,
    find_simulator,
    register_simulator,
    take_idle_simulator,
)
from headrace.actors.envs.spaces import specs_of
from headrace.actors.envs.types import Env
from headrace.actors.envs.validation import (
    checked_step_result,
    first_observation,
    is_life_lost,
    make_subprocess_env,
    reward_as_float,
)
from headrace.actors.envs.vector_group import VectorGroup
from headrace.actors.policy.frames import read_leaf
from headrace.actors.recorder import NO_ENVS, Recorder
from headrace.configs.schema.common import Settings
from headrace.core.specs import StepType

# Plain ints are faster than enum members in the loop over envs.
_STEP = int(StepType.STEP)
_TRUNCATED = int(StepType.TRUNCATED)
_TERMINATED = int(StepType.TERMINATED)
_ALREADY_A_VECTOR = "is ASYNC, but the env is a vector already. Remove the key."
_NO_AGENTS_IN_SUBPROCESSES = "is ASYNC, which cannot step a multi-agent env. Remove the key, and raise num_env_runners."


class SerialGroup:
    """Steps ordinary envs one after another, without the bookkeeping of Gymnasium's `SyncVectorEnv`."""

    def __init__(self, envs: Sequence[Env], settings: Settings) -> None:
        spaces = envs[0].observation_space, envs[0].action_space
        self.specs = specs_of(*spaces, settings.action_mask_key, settings.action_bound)
        self.count = len(envs)
        self.first = envs[0]
        self.members = envs
        for env in envs:
            # A group always resets first, so Gymnasium's check of that would only add two calls to each step.
            if type(env) is TimeLimit and type(env.env) is OrderEnforcing:
                env.env = env.env.env
        self._obs_buffers = [np.zeros((len(envs), *leaf.shape), leaf.dtype) for leaf in self.specs.leaves]
        self._leaves_and_buffers = list(zip(self.specs.leaves, self._obs_buffers, strict=True))
        # Most observations are one array of exactly this shape and dtype, and need no further check.
        first_leaf = self.specs.leaves[0]
        self._plain_shape = None if first_leaf.path else first_leaf.shape
        self._plain_dtype = first_leaf.numpy_dtype
        self._rewards = np.zeros(len(envs))

    def reset(self, recorder: Recorder, seed: int | None) -> None:
        """Starts a new episode in every env. Env i is seeded with `seed + i`."""
        for index, env in enumerate(self.members):
            if seed is None:
                self._reset_env(recorder, index)
            else:
                seed_spaces(env, seed + index)
                self._reset_env(recorder, index, seed=seed + index)

    def step(self, recorder: Recorder, actions: np.ndarray) -> None:
        """Steps every env, records the steps, and resets the envs whose episodes have ended."""
        # These are locals because the loop is the runner's hottest code.
        plain_shape, plain_dtype, plain_buffer = self._plain_shape, self._plain_dtype, self._obs_buffers[0]
        rewards = self._rewards
        infos = ListedInfos()
        ends = {}  # For each env whose episode ends: its step type, and whether its return is complete.
        env_actions = self.specs.action.one_by_one(actions)
        for index, env in enumerate(self.members):
            result: Sequence[Any] = env.step(env_actions[index])
            # Each value is first tested for its usual type, which is cheaper than the call that checks it in full.
            if type(result) is not tuple or len(result) != 5:
                result = checked_step_result(result)
            obs, reward, terminated, truncated, info = result
            if type(obs) is np.ndarray and obs.dtype is plain_dtype and obs.shape == plain_shape:
                plain_buffer[index] = obs
            else:
                for leaf, buffer in self._leaves_and_buffers:
                    buffer[index] = read_leaf(leaf, obs)
            rewards[index] = reward if isinstance(reward, float) else reward_as_float(reward)
            infos.append(info)
            if terminated or truncated:
                ends[index] = _TERMINATED if terminated else _TRUNCATED, bool(truncated) or not is_life_lost(info)
        if not ends:
            recorder.step(self._obs_buffers, actions, rewards, _STEP, infos, NO_ENVS)
            return

        step_types = np.full(self.count, _STEP, np.uint8)
        for index, (step_type, _) in ends.items():
            step_types[index] = step_type
        finished = np.array([index for index, (_, is_finished) in ends.items() if is_finished], np.intp)
        recorder.step(self._obs_buffers, actions, rewards, step_types, infos, finished)
        for index in ends:
            self._reset_env(recorder, index)

    @exits_as_errors()
    def close(self) -> None:
        for env in self.members:
            env.close()

    def _reset_env(self, recorder: Recorder, index: int, **reset_arguments: Any) -> None:
        result = self.members[index].reset(**reset_arguments)
        obs = first_observation(result)
        recorder.start(slice(index, index + 1), [read_leaf(leaf, obs)[None] for leaf in self.specs.leaves], result[1])


# Each has `specs`, `count` (of streams: envs, or their agents), `members` (the objects that it steps) and `first`.
EnvGroup = SerialGroup | VectorGroup | AgentGroup


def open_group(env_factory: EnvFactory, worker_index: int, just_one: bool = False, seed: int | None = None) -> EnvGroup:
    """Builds a runner's envs, or with `just_one` as few as possible. `seed` fixes what their constructors draw."""
    if seed is not None:
        # An env's class or module may define spaces, which its constructor may sample.
        seed_spaces(env_factory.source, seed)
        env_factory.seen_spaces.seed(seed)
    with seeded_constructors(seed):
        group = _build_group(env_factory, worker_index, just_one, seed)
    if not env_factory.seen_spaces:
        env_factory.seen_spaces += spaces_of(group.first)
    return group


def probe_group(env_factory: EnvFactory, seed: int | None = None) -> EnvGroup:
    """Returns a group that serves only to read the env's spaces and wrappers. Its envs may be closed."""
    if simulator := find_simulator(env_factory):
        return VectorGroup(simulator.env, env_factory.settings)
    group = open_group(env_factory, worker_index=0, just_one=True, seed=seed)
    group.close()
    return group


def check_batch_size(group: EnvGroup, settings: Settings) -> None:
    """Raises `EnvLookupError` unless a batched env that a factory has built has the size that a runner needs."""
    num_envs = settings.num_envs_per_env_runner
    if group.count != num_envs:
        raise EnvLookupError(
            f"is {num_envs}, but the env is a vector of {group.count}. Make them equal.", "num_envs_per_env_runner"
        )


def _build_group(env_factory: EnvFactory, worker_index: int, just_one: bool, seed: int | None) -> EnvGroup:
    settings = env_factory.settings
    num_envs = settings.num_envs_per_env_runner
    mode = settings.gym_env_vectorize_mode
    warns = worker_index <= 1 and not just_one
    if isinstance(env_factory.source, LibrarySource):
        if mode == "ASYNC":
            raise EnvLookupError(_ALREADY_A_VECTOR, "gym_env_vectorize_mode")
        return VectorGroup(env_factory.make_native_vector(1 if just_one else num_envs), settings)
    if env_factory.uses_vector_entry_point:
        return _entry_point_group(env_factory, just_one, warns)
    makers = [partial(env_factory.make, worker_index, index) for index in range(1 if just_one else num_envs)]
    if mode == "ASYNC" and not just_one:
        return VectorGroup(_start_subprocesses(makers, seed, settings.action_bound), settings)

    simulator = take_idle_simulator(env_factory)
    if simulator is None:
        with building_another(env_factory):
            first = makers[0]()
        if is_multi_agent(first):
            if mode == "ASYNC":
                raise EnvLookupError(_NO_AGENTS_IN_SUBPROCESSES, "gym_env_vectorize_mode")
            return AgentGroup([first, *(make() for make in makers[1:])], settings, warns)
        if not is_batched(first):
            others = [make() for make in makers[1:]]
            return SerialGroup([first, *others], settings)
        simulator = register_simulator(first, env_factory)
    return _group_of(simulator, settings, just_one, warns)


def _entry_point_group(env_factory: EnvFactory, just_one: bool, warns: bool) -> VectorGroup:
    """Returns the group of an id's own vector env. Unless that is one of Gymnasium's, it may be a simulator."""
    settings = env_factory.settings
    if settings.gym_env_vectorize_mode == "ASYNC":
        raise EnvLookupError(_ALREADY_A_VECTOR, "gym_env_vectorize_mode")
    simulator = take_idle_simulator(env_factory)
    if simulator is None:
        with building_another(env_factory):
            env = env_factory.make_native_vector(settings.num_envs_per_env_runner)
        if type(getattr(env, "unwrapped", env)).__module__.startswith("gymnasium."):
            return VectorGroup(env, settings, warns)
        simulator = register_simulator(env, env_factory)
    return _group_of(simulator, settings, just_one, warns)


def _group_of(simulator: Simulator, settings: Settings, just_one: bool, warns: bool) -> VectorGroup:
    """Returns the group of a batched env that the user's factory has built. With `just_one`, any size will do."""
    try:
        if settings.gym_env_vectorize_mode == "ASYNC":
            raise EnvLookupError(_ALREADY_A_VECTOR, "gym_env_vectorize_mode")
        group = VectorGroup(simulator.env, settings, warns, close=simulator.release)
        if not just_one:
            check_batch_size(group, settings)
    except Exception:
        simulator.release()
        raise
    return group


def _start_subprocesses(
    makers: Sequence[Callable[[], Env]], seed: int | None, action_bound: float | None
) -> AsyncVectorEnv:
    """Returns a vector env that runs each env in a process of its own."""
    num_envs = len(makers)
    seeds = [None] * num_envs if seed is None else np.random.SeedSequence(seed).generate_state(num_envs).tolist()
    return AsyncVectorEnv(
        [
            partial(make_subprocess_env, make, seed, os.getpid(), action_bound)
            for make, seed in zip(makers, seeds, strict=True)
        ],
        # A fork would inherit JAX's locks without the threads that hold them.
        context="spawn",
        shared_memory=False,
        # An autoreset would overwrite the last observation of an env that reuses its array.
        autoreset_mode=AutoresetMode.DISABLED,
    )
