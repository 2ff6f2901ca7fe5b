"""A runner's envs, stepped together. Only real steps are recorded, each with its true next observation."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, VectorEnv

from headrace.actors.envs import EnvLookupError, EnvMaker
from headrace.actors.frames import ObservationError, read_leaf
from headrace.actors.recorder import ALL, Recorder
from headrace.actors.spaces import specs_of
from headrace.configs.schema import Settings
from headrace.specs import Kind

_STEP, _TRUNCATED, _TERMINATED = int(Kind.STEP), int(Kind.TRUNCATED), int(Kind.TERMINATED)


class SerialGroup:
    """Ordinary envs in a loop, without the bookkeeping of Gymnasium's SyncVectorEnv."""

    def __init__(self, envs: Sequence[Any]) -> None:
        first = envs[0]
        if missing := [
            name for name in ("observation_space", "action_space", "reset", "step") if not hasattr(first, name)
        ]:
            raise EnvLookupError(
                f"gave a {type(first).__name__} without {' or '.join(missing)}. It must be a Gymnasium env."
            )
        self.specs = specs_of(first.observation_space, first.action_space)
        self._envs = envs
        self._leaves = [np.zeros((len(envs), *leaf.shape), leaf.dtype) for leaf in self.specs.leaves]
        self._columns = list(zip(self.specs.leaves, self._leaves, strict=True))

    def reset(self, recorder: Recorder, seed: int) -> None:
        for index in range(len(self._envs)):
            self._reset(recorder, index, seed=seed + index)

    def step(self, recorder: Recorder, actions: np.ndarray) -> None:
        rewards, kinds = [], []
        given = self.specs.action.one_by_one(actions)
        for index, env in enumerate(self._envs):
            outcome = env.step(given[index])
            if type(outcome) is not tuple or len(outcome) != 5:
                raise TypeError("step() must return (observation, reward, terminated, truncated, info)")
            obs, reward, terminated, truncated, _ = outcome
            for leaf, column in self._columns:
                column[index] = read_leaf(leaf, obs)
            rewards.append(reward if type(reward) is float else float(np.asarray(reward).item()))
            kinds.append(_TERMINATED if terminated else _TRUNCATED if truncated else _STEP)
        recorder.step(ALL, self._leaves, actions, rewards, kinds)
        for index, kind in enumerate(kinds):
            if kind != _STEP:
                self._reset(recorder, index)

    def close(self) -> None:
        for env in self._envs:
            if hasattr(env, "close"):
                env.close()

    def _reset(self, recorder: Recorder, index: int, **seed: int) -> None:
        outcome = self._envs[index].reset(**seed)
        if type(outcome) is not tuple or len(outcome) != 2:
            raise TypeError("reset() must return (observation, info)")
        recorder.start(slice(index, index + 1), [read_leaf(leaf, outcome[0])[None] for leaf in self.specs.leaves])


class VectorGroup:
    """A Gymnasium vector env, under any of its autoreset modes."""

    def __init__(self, env: VectorEnv) -> None:
        mode = env.metadata.get("autoreset_mode")
        try:
            self._mode = AutoresetMode(mode)
        except ValueError:
            raise EnvLookupError(
                f"its metadata['autoreset_mode'] is {mode!r}, so episode ends cannot be told apart. Set it to a "
                "gymnasium.vector.AutoresetMode."
            ) from None
        self.specs = specs_of(env.single_observation_space, env.single_action_space)
        self._env = env
        self._resetting = np.zeros(env.num_envs, bool)

    def reset(self, recorder: Recorder, seed: int) -> None:
        recorder.start(ALL, self._leaves(self._env.reset(seed=seed)[0]))

    def step(self, recorder: Recorder, actions: np.ndarray) -> None:
        obs, rewards, terminated, truncated, info = self._env.step(actions.copy())
        leaves = self._leaves(obs)
        kinds = np.where(terminated, _TERMINATED, np.where(truncated, _TRUNCATED, _STEP))
        stepped = ~self._resetting
        ended = (kinds != _STEP) & stepped
        reached = leaves
        if self._mode is AutoresetMode.SAME_STEP and ended.any():
            reached = [values.copy() for values in leaves]
            for index in np.flatnonzero(ended):
                for leaf, values in zip(self.specs.leaves, reached, strict=True):
                    values[index] = read_leaf(leaf, info["final_obs"][index])
        if stepped.any():
            at = ALL if stepped.all() else stepped
            recorder.step(at, [values[at] for values in reached], actions[at], np.asarray(rewards)[at], kinds[at])

        started = ended
        if self._mode is AutoresetMode.NEXT_STEP:
            started, self._resetting = self._resetting, ended
        elif self._mode is AutoresetMode.DISABLED and ended.any():
            leaves = self._leaves(self._env.reset(options={"reset_mask": ended})[0])
        if started.any():
            recorder.start(started, [values[started] for values in leaves])

    def close(self) -> None:
        self._env.close()

    def _leaves(self, obs: Any) -> list[np.ndarray]:
        leaves = [np.asarray(leaf.pick(obs)) for leaf in self.specs.leaves]
        for leaf, values in zip(self.specs.leaves, leaves, strict=True):
            if values.shape != (expected := (self._env.num_envs, *leaf.shape)):
                raise ObservationError(f"{leaf.name} has shape {values.shape}, but its space has shape {expected}")
        return leaves


def open_group(
    maker: EnvMaker, settings: Settings, worker_index: int, probe: bool = False
) -> SerialGroup | VectorGroup:
    """A runner's envs. A probe, made only to learn the spaces, is as few of them as will do."""
    count, mode = settings.num_envs_per_env_runner, settings.gym_env_vectorize_mode
    if mode == "VECTOR_ENTRY_POINT":
        return VectorGroup(maker.make_native_vector(count))
    makers = [partial(maker.make, worker_index, index, settings.num_env_runners) for index in range(count)]
    if mode == "ASYNC" and not probe:
        # Spawned, because a fork would inherit JAX's locks without the threads that hold them.
        # We reset them ourselves: an autoreset overwrites the last observation of an env that reuses its array.
        return VectorGroup(
            AsyncVectorEnv(makers, context="spawn", shared_memory=False, autoreset_mode=AutoresetMode.DISABLED)
        )
    first = makers[0]()
    if not isinstance(first, VectorEnv):
        return SerialGroup([first, *(make() for make in makers[1:] if not probe)])
    if first.num_envs != count:
        first.close()
        raise EnvLookupError(
            f"is {count}, but the env is a vector of {first.num_envs}. Make them equal.", "num_envs_per_env_runner"
        )
    return VectorGroup(first)
