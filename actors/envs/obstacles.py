"""Knows the usual reasons why another library's env cannot be trained as it is, and the line that mends each."""

import json
import re
import shlex
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

CONVERTERS = "shimmy"  # The package whose wrappers turn other libraries' envs into Gymnasium's.
_ROBOTICS = "gymnasium-robotics mujoco==3.3.7"  # Gymnasium-Robotics 1.4.2 fails on MuJoCo 4.2.


class Family(NamedTuple):
    """Env ids that a package registers when it is imported."""

    pattern: str
    module: str
    requirement: str  # What pip is given.


FAMILIES = (
    Family(r"MiniGrid-|BabyAI-", "minigrid", "minigrid"),
    Family(r"dm_control/", "shimmy", "shimmy[dm-control]"),
    Family(r"popgym-", "popgym", "popgym"),
    Family(r"Fetch[A-Z]|(Point|Ant)Maze_|AdroitHand|FrankaKitchen", "gymnasium_robotics", _ROBOTICS),
    Family(r"(highway|highway-fast|parking|merge|roundabout|intersection|racetrack)-v\d", "highway_env", "highway-env"),
)


def family_of(env_id: str) -> Family | None:
    """Returns the package that registers an id, if it is a well-known one."""
    return next((family for family in FAMILIES if re.match(family.pattern, env_id)), None)


def pip_line(requirement: str) -> str:
    return f"pip install {shlex.join(requirement.split())}"


def wrapper_option(wrappers: Sequence[Any]) -> str:
    """Returns the command-line option that sets `env_wrappers` to this list."""
    is_plain = all(isinstance(wrapper, str) for wrapper in wrappers)
    value = f"[{', '.join(wrappers)}]" if is_plain else json.dumps(list(wrappers), default=repr)
    return f"--set {shlex.quote(f'env_wrappers={value}')}"


def converter_advice(env: Any, takes_seed: bool) -> str | None:
    """Returns how to convert an env of DeepMind's API or of the old Gym, or None for any other env."""
    if hasattr(env, "observation_spec") and not hasattr(env, "observation_space"):
        option = wrapper_option([f"{CONVERTERS}:DmControlCompatibilityV0"])
        return f"has the API of dm_control. Run {pip_line('shimmy[dm-control]')}, and add: {option}"
    if type(getattr(env, "action_space", None)).__module__.startswith("gym."):
        option = wrapper_option([f"{CONVERTERS}:GymV{26 if takes_seed else 21}CompatibilityV0"])
        needs_seed = "" if takes_seed or hasattr(env, "seed") else ", give the env a method seed(seed)"
        return f"is an env of the old Gym. Run {pip_line(CONVERTERS)}{needs_seed}, and add: {option}"
    return None


def old_gym_advice(name: str, env_id: str) -> str | None:
    """Returns how to train `name` if its module has registered the id with the old Gym, and otherwise None."""
    old_gym = sys.modules.get("gym")
    if old_gym is None:
        return None
    registry = old_gym.envs.registry
    if env_id not in (registry if isinstance(registry, dict) else registry.env_specs):
        return None
    version = 26 if old_gym.__version__ >= "0.26" else 21
    env_config: dict[str, Any] = {"env_id": name}
    if version == 26:
        env_config["make_kwargs"] = {"disable_env_checker": True}  # That checker fails on NumPy 2.
    option = shlex.quote(f"env_config={json.dumps(env_config)}")
    options = f"--env {CONVERTERS}:GymV{version}Environment-v0 --set {option}"
    return f"{env_id} is registered with the old Gym. Run {pip_line(CONVERTERS)}, and use: {options}"
