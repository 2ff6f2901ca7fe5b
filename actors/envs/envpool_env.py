"""Builds EnvPool's envs, which are named as `envpool/Pong-v5`."""

import warnings
from dataclasses import dataclass
from typing import Any

from gymnasium.vector import VectorEnv

from headrace.actors.envs.atari import LIFE_LOST
from headrace.actors.envs.libraries import (
    LibrarySource,
    LibraryVectorEnv,
    atari_arguments,
    check_arguments,
    num_threads,
)
from headrace.actors.envs.lookup import EnvLookupError
from headrace.actors.envs.types import Info
from headrace.configs.schema.common import Settings
from headrace.errors import needs_extra, suggestion

PREFIX = "envpool/"
_MAKE_OPTIONS = ["from_pixels", "render_width", "render_height", "render_camera_id"]  # beside a task's own config
# EnvPool's bookkeeping, which would otherwise be reported as each episode's metrics.
_BOOKKEEPING = {"env_id", "players", "elapsed_step"}
_ATARI_BOOKKEEPING = _BOOKKEEPING | {"reward", "terminated"}


@dataclass(frozen=True)
class EnvPoolSource(LibrarySource):
    """Names one of EnvPool's tasks."""

    task: str

    @classmethod
    def named(cls, name: str) -> "EnvPoolSource":
        """Returns the source for `envpool/Task-v0`, or raises `EnvLookupError` if EnvPool has no such task."""
        try:
            import envpool
        except ImportError:
            raise EnvLookupError(needs_extra(name, "envpool")) from None
        names = [PREFIX + task for task in envpool.list_all_envs()]
        if name not in names:
            raise EnvLookupError(f"{name} is not among EnvPool's envs.{suggestion(name, names)}")
        return cls(name.removeprefix(PREFIX))

    def make(self, settings: Settings, num_envs: int) -> VectorEnv:
        import envpool

        defaults = envpool.make_spec(self.task).config._asdict()
        if defaults["max_num_players"] > 1:
            raise EnvLookupError("is a multi-agent env of EnvPool, and Headrace trains only those of PettingZoo.")
        check_arguments(settings.env_config, [*defaults, *_MAKE_OPTIONS], "EnvPool")
        is_atari = "noop_max" in defaults and "episodic_life" in defaults
        arguments = {"num_envs": num_envs, "num_threads": num_threads(settings, num_envs)}
        if is_atari:
            arguments |= atari_arguments(settings, "EnvPool")
        arguments |= settings.env_config
        if settings.horizon:
            arguments["max_episode_steps"] = settings.horizon
        return EnvPoolEnv(self.task, arguments, is_atari)


class EnvPoolEnv(LibraryVectorEnv):
    """Steps a pool, which it builds anew at each `reset`.

    A pool takes its seed only when it is built, and its own `reset` lets an Atari game go on while it has lives.
    """

    def __init__(self, task: str, arguments: dict[str, Any], is_atari: bool) -> None:
        import envpool

        self._task = task
        self._arguments = arguments
        self._pool: Any = None
        self._bookkeeping = _ATARI_BOOKKEEPING if is_atari else _BOOKKEEPING
        spec = envpool.make_spec(task, **arguments)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")  # of the bounds of EnvPool's float32 spaces
            super().__init__(
                arguments["num_envs"], spec.gymnasium_observation_space, spec.gymnasium_action_space, is_atari
            )

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, Info]:
        import envpool

        super().reset(seed=seed)
        if seed is None:
            seed = int(self.np_random.integers(2**31 - self.num_envs))
        self.close_extras()
        self._pool = envpool.make(self._task, "gymnasium", seed=seed, **self._arguments)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*precision lowered")
            obs = self._pool.reset()[0]
        return self._observations(obs), {}

    def step(self, actions: Any) -> tuple[Any, Any, Any, Any, Info]:
        obs, rewards, terminated, truncated, pool_info = self._pool.step(actions)
        info = {key: values for key, values in pool_info.items() if key not in self._bookkeeping}
        if self.is_atari:
            is_game_over = pool_info["terminated"].astype(bool)
            info[LIFE_LOST] = terminated & ~is_game_over
        return self._observations(obs), rewards, terminated, truncated, info

    def close_extras(self, **kwargs: Any) -> None:
        if self._pool is not None:
            self._pool.close()
            self._pool = None  # Its threads end when it is freed.
