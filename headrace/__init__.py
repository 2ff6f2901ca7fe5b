"""Headrace: fast, exact, distributed off-policy reinforcement learning."""

import importlib
from typing import TYPE_CHECKING, Any

from headrace.errors import HeadraceError, InputError, RunError

if TYPE_CHECKING:
    from headrace.policy import Policy, load_policy
    from headrace.run.driver import Result
    from headrace.run.launch import train
    from headrace.saved_replay import load_replay

__all__ = ["HeadraceError", "InputError", "Policy", "Result", "RunError", "load_policy", "load_replay", "train"]

# Imported on first use: every Ray worker imports this package, and few of them need JAX, Numba or Gymnasium.
_HOMES = {
    "Policy": "policy",
    "Result": "run.driver",
    "load_policy": "policy",
    "load_replay": "saved_replay",
    "train": "run.launch",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"headrace.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
