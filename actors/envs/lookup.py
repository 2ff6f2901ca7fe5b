"""Finds the Gymnasium spec, class or factory that an env's name stands for."""

import importlib
import inspect
import re
import sys
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from headrace.actors.envs import obstacles
from headrace.actors.envs.multi_agent import TURN_BASED
from headrace.actors.envs.multi_agent import registry as pettingzoo_registry
from headrace.core import imports
from headrace.core.naming import is_lost
from headrace.errors import needs_extra, suggestion


class EnvLookupError(ValueError):
    """The config names an env that cannot be found or built. `key` is the config key to blame."""

    def __init__(self, message: str, key: str = "env") -> None:
        super().__init__(message)
        self.key = key


def names_code(name: str) -> bool:
    """Returns whether finding this env imports a module that the name gives."""
    return imports.split(name)[0] not in ("", "ale_py") and name not in gym.registry


def find_wrapper(path: str) -> Any:
    """Returns the class or function that an entry of `env_wrappers` names."""
    return imports.find_constructor(path, _can_step, "an env wrapper")


def find_env(name: str) -> Any:
    """Looks for the env in Tune's registry, then in Gymnasium's, and then in the module that the name gives."""
    if creator := _registered_with_tune(name):
        return creator
    if is_lost(name):
        raise imports.lost(name)
    if name.startswith(pettingzoo_registry.PREFIX) and name not in gym.registry:
        return pettingzoo_registry.registered_parallel_env(name)
    module_name, attribute = imports.split(name)
    if name in gym.registry or not module_name:
        return _registered(name)
    if module_name == "ale_py":
        return _registered(attribute)
    module = imports.import_module(module_name, name)
    if attribute in gym.registry and not hasattr(module, attribute):
        return gym.spec(attribute)
    if parallel_env := _parallel_env_of(module, attribute, name):
        return parallel_env
    if not imports.is_import_path(name):
        if module_name.startswith("dm_control"):
            return _registered(f"dm_control/{attribute.removeprefix('dm_control/')}")
        problem = f"{module_name} registers no env {attribute}.{suggestion(attribute, gym.registry)}"
        raise imports.NotFound(obstacles.old_gym_advice(name, attribute) or problem)
    return imports.find_constructor(name, _can_step, "a Gymnasium env")


def _parallel_env_of(package: ModuleType, attribute: str, name: str) -> Any:
    """Returns the `parallel_env` of a module that names an env, as mpe2.simple_spread_v4 does, or else None."""
    found = getattr(package, attribute, None)
    submodule = f"{package.__name__}.{attribute}"
    if found is None and hasattr(package, "__path__") and attribute.isidentifier() and find_spec(submodule):
        found = imports.import_module(submodule, name)
    if not inspect.ismodule(found):
        return None
    if hasattr(found, "raw_env") and not hasattr(found, "parallel_env"):
        raise imports.NotFound(f"{name} {TURN_BASED}")
    return getattr(found, "parallel_env", None)


def _can_step(kind: type) -> bool:
    return hasattr(kind, "step") or hasattr(kind, "__getattr__")


def _registered_with_tune(name: str) -> Any:
    # Only a program that has imported Tune's registry can have put anything into it.
    registry = sys.modules.get("ray.tune.registry")
    if registry and registry._global_registry.contains(registry.ENV_CREATOR, name):
        return registry._global_registry.get(registry.ENV_CREATOR, name)
    return None


def _registered(name: str) -> EnvSpec:
    if name not in gym.registry:
        _register_known_families(name)
    if name in gym.registry:
        return gym.spec(name)
    stem = name.split("-v")[0].lower()
    versions = [known for known in gym.registry if known.split("-v")[0].lower() == stem]
    if versions and name == versions[-1].split("-v")[0]:
        return gym.spec(versions[-1])  # no version means the newest, as for `gymnasium.make`
    hint = f" Did you mean {versions[-1]}?" if versions else suggestion(name, gym.registry)
    raise imports.NotFound(
        f"{name} is not a registered Gymnasium env.{hint} Your own env is named as module:Name, and an id that "
        "a module registers as module:Id-v0."
    )


def _register_known_families(name: str) -> None:
    """Imports the package that registers an id, if the id shows which that is."""
    if family := obstacles.family_of(name):
        if find_spec(family.module) is None or (name.startswith("dm_control/") and find_spec("dm_control") is None):
            raise imports.NotFound(f"{name} needs a package. Run: {obstacles.pip_line(family.requirement)}")
        imports.import_module(family.module, name)
        return
    minatar = name.startswith("MinAtar/")
    try:
        module = importlib.import_module("minatar.gym" if minatar else "ale_py")
    except ImportError:
        if minatar or re.match(r"ALE/|\w+NoFrameskip-v", name):
            raise imports.NotFound(needs_extra(name, "minatar" if minatar else "atari")) from None
        return
    if minatar and not any(known.startswith("MinAtar/") for known in gym.registry):
        module.register_envs()
