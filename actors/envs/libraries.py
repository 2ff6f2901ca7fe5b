"""What the envs of EnvPool and of ale-py's vector env share: a library steps them together, on threads of its own."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from headrace.actors.envs.lookup import EnvLookupError
from headrace.actors.envs.types import Space
from headrace.configs.schema.common import Settings
from headrace.errors import suggestion

# The arguments of either library that Headrace sets, each with what a user sets in its place.
_RESERVED_ARGUMENTS = {
    "num_envs": "Set num_envs_per_env_runner.",
    "batch_size": "A runner steps all its envs together.",
    "autoreset_mode": "Remove it.",
    "gym_reset_return_info": "Remove it.",
    "max_num_players": "It trains only the multi-agent envs of PettingZoo.",
    "seed": "Set seed in the config.",
    "env_seed": "Set seed in the config.",
    "stack_num": "Set frame_stack, which stores each frame once.",
    "reward_clip": "Set clip_rewards, which leaves the reported returns whole.",
    "reward_clipping": "Set clip_rewards, which leaves the reported returns whole.",
    "life_loss_info": "Set episodic_life.",
}


class LibrarySource(ABC):
    """Names an env that exists only as a library's vector env, also in evaluation. It can be pickled."""

    @abstractmethod
    def make(self, settings: Settings, num_envs: int) -> VectorEnv:
        """Builds a vector of `num_envs` envs, with the config's `env_config` and `horizon`."""


class LibraryVectorEnv(VectorEnv):
    """Shows a library's vector env in Headrace's terms. With `is_atari`, it gives single frames, channels last."""

    def __init__(self, num_envs: int, observation_space: Space, action_space: Space, is_atari: bool) -> None:
        if is_atari:
            shape = observation_space.shape or ()
            # A stack of one grey frame is [1, height, width]. EnvPool puts colours first, and ale-py last.
            frame_shape = shape[1:] if len(shape) == 4 else (*shape[1:], shape[0])
            observation_space = spaces.Box(0, 255, frame_shape, np.uint8)
        self.is_atari = is_atari
        self.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        self.num_envs = num_envs
        self.single_observation_space = observation_space
        self.single_action_space = action_space
        self.observation_space = batch_space(observation_space, num_envs)
        self.action_space = batch_space(action_space, num_envs)

    def _observations(self, obs: Any) -> Any:
        if not self.is_atari:
            return obs
        return obs[:, 0] if obs.ndim == 5 else obs.transpose(0, 2, 3, 1)


def check_arguments(arguments: Mapping[Any, Any], known: list[str], library: str) -> None:
    """Raises `EnvLookupError` for a key of `env_config` that Headrace sets itself, or that the library lacks."""
    allowed = [name for name in known if name not in _RESERVED_ARGUMENTS]
    for key in arguments:
        if key in _RESERVED_ARGUMENTS and key in known:
            raise EnvLookupError(f"has {key}, which Headrace sets itself. {_RESERVED_ARGUMENTS[key]}", "env_config")
        if key not in allowed:
            hint = suggestion(key, allowed) or f" It takes {', '.join(allowed)}."
            raise EnvLookupError(f"does not suit the env: {library} has no argument {key!r}.{hint}", "env_config")


def atari_arguments(settings: Settings, library: str) -> dict[str, Any]:
    """Returns the arguments, alike in both libraries, that come nearest to Headrace's own Atari preprocessing."""
    if settings.preprocessor_pref != "deepmind":
        raise EnvLookupError(
            f"cannot turn off the preprocessing inside {library}. Change its steps in env_config.", "preprocessor_pref"
        )
    return {"stack_num": 1, "img_height": settings.model.dim, "img_width": settings.model.dim, "episodic_life": True}


def num_threads(settings: Settings, num_envs: int) -> int:
    """Returns the threads that step the envs: a remote runner's CPUs, and otherwise 0, which lets the library pick."""
    if not settings.num_env_runners:
        return 0
    return min(num_envs, max(1, math.ceil(settings.num_cpus_per_env_runner)))
