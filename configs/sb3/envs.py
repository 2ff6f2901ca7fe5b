"""Converts the keys with which RL Zoo builds its envs: their arguments, wrappers and normalisation."""

import re
from typing import Any

from headrace.configs.sb3.arguments import AtariArguments, OffPolicyArguments
from headrace.configs.sb3.conversion import Conversion
from headrace.configs.sb3.reading import validated

_ATARI_WRAPPER = "stable_baselines3.common.atari_wrappers.AtariWrapper"
# Gymnasium is not loaded while a config is read, so a game is known by the form of its id.
_ATARI_ID = re.compile(r"ale_py:.*|ALE/.*|\w+(NoFrameskip|Deterministic)-v[04]")


def is_atari_id(env: str) -> bool:
    """Returns whether an env's id has one of the forms that only Atari games have."""
    return bool(_ATARI_ID.fullmatch(env))


def convert_env(arguments: OffPolicyArguments, env: str, config: Conversion) -> None:
    """Sets the keys that decide what the agent sees of the env."""
    config.put("num_envs_per_env_runner", arguments.n_envs, "n_envs")
    config.put("frame_stack", arguments.frame_stack, "frame_stack")
    if arguments.env_kwargs:
        config.put("env_config", arguments.env_kwargs, "env_kwargs")

    wrappers = list(arguments.env_wrapper)
    if wrappers and _name_of(wrappers[0]) == _ATARI_WRAPPER:
        _convert_atari_wrapper(wrappers.pop(0), config)
        if "NoFrameskip" not in env and arguments.env_kwargs.get("frameskip") != 1:
            config.warn(
                "env_wrapper",
                f"SB3's AtariWrapper repeats each action four times even if {env} skips frames itself, and Headrace "
                "then does not. The two agree on a NoFrameskip-v4 id, for which RL Zoo's settings are meant.",
            )
    else:
        config.put("preprocessor_pref", None)
    if _ATARI_WRAPPER in map(_name_of, wrappers):
        config.refuse("env_wrapper", "AtariWrapper must come first, since Headrace applies it before other wrappers.")
    if wrappers:
        config.put("env_wrappers", wrappers, "env_wrapper")

    if arguments.normalize and arguments.normalize.norm_reward:
        config.put("scale_rewards", True, "normalize")
    if arguments.normalize and arguments.normalize.norm_obs:
        config.put("observation_filter", "MeanStdFilter", "normalize")


def _convert_atari_wrapper(wrapper: str | dict[str, Any], config: Conversion) -> None:
    """Sets up Headrace's own Atari preprocessing, which has the same steps."""
    given = wrapper[_ATARI_WRAPPER] if isinstance(wrapper, dict) else None
    atari = validated(
        AtariArguments, given or {}, lambda path: config.origin(("env_wrapper", *path)), config.diagnostics
    )
    if atari:
        config.put("model.dim", atari.screen_size, "env_wrapper")
        config.put("clip_rewards", atari.clip_reward, "env_wrapper")


def _name_of(wrapper: str | dict[str, Any]) -> str:
    return wrapper if isinstance(wrapper, str) else next(iter(wrapper))
