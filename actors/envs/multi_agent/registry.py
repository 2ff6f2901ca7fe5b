"""Finds the parallel env for a name such as `pettingzoo/mpe/simple_spread-v4`, in PettingZoo's registry."""

from collections.abc import Callable
from functools import partial
from typing import Any

from headrace.actors.envs.multi_agent import TURN_BASED
from headrace.core import imports
from headrace.errors import suggestion

PREFIX = "pettingzoo/"


def registered_parallel_env(name: str) -> Callable[..., Any]:
    """Returns a factory that takes the env's keyword arguments, or raises `imports.NotFound`."""
    env_id = name.removeprefix(PREFIX)
    pettingzoo = imports.import_extra("pettingzoo", name, "pettingzoo")
    if env_id.startswith("mpe/"):
        imports.import_extra("mpe2", name, "pettingzoo")  # It registers its envs when it is imported.
    from pettingzoo.env_registry.exceptions import PettingZooRegistryError

    def spec_of(kind: str) -> Any:
        try:
            return pettingzoo.spec(kind, env_id)
        except PettingZooRegistryError:
            return None

    if spec := spec_of("parallel"):
        return partial(pettingzoo.make, "parallel", spec)
    if spec_of("aec"):
        raise imports.NotFound(f"{name} {TURN_BASED}")
    hint = suggestion(name, [PREFIX + known for known in pettingzoo.parallel_registry])
    raise imports.NotFound(f"PettingZoo's registry has no parallel env {env_id}.{hint}")
