"""Looks inside a built env: at its wrappers, at what they wrap, and at the envs of a vector."""

from collections.abc import Iterator
from typing import Any

from gymnasium.vector import VectorEnv
from gymnasium.wrappers import TimeLimit

# An env under another name may be a template that several envs share on purpose.
_INNER_NAMES = {"env", "inner", "inner_env", "base_env", "gym_env", "wrapped", "wrapped_env", "aec_env"}


def layers_of(env: Any) -> Iterator[Any]:
    """Yields the env and each env inside it that is in this process, outermost first."""
    seen = set()
    while env is not None and id(env) not in seen:
        seen.add(id(env))
        yield env
        if isinstance(env, VectorEnv):
            for member in _members_of(env):
                yield from layers_of(member)
        env = inner_env(env)


def inner_env(env: Any) -> Any:
    """Returns what a wrapper wraps, or None. Any class that holds an env under a usual name counts as a wrapper."""
    held = (value for name, value in attributes_of(env).items() if name.lstrip("_") in _INNER_NAMES)
    return next((inner for inner in held if hasattr(inner, "step")), None)


def attributes_of(thing: Any) -> dict[str, Any]:
    """Returns an object's own attributes, without those that a wrapper only passes on."""
    return getattr(thing, "__dict__", {})


def time_limits_of(env: Any) -> list[int]:
    """Returns the steps that each `TimeLimit` in the env allows."""
    return [layer._max_episode_steps for layer in layers_of(env) if isinstance(layer, TimeLimit)]


def _members_of(vector: VectorEnv) -> list[Any]:
    members = attributes_of(vector).get("envs")
    return [member for member in members if hasattr(member, "step")] if isinstance(members, list | tuple) else []
