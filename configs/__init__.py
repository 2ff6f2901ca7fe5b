"""Reads and validates experiments: files, RLlib's key names, the schema and the shipped configs.

The public names are `AlgorithmConfig`, `DefaultModelConfig`, `Algorithm`, `RLlibCallback` or `DefaultCallbacks`, and a
builder and a class for each built-in algorithm, such as `DQNConfig` and `DQN`. They can start a run, so they are
defined a layer above and imported on first use.
"""

import importlib
from typing import Any


def _public_names() -> dict[str, Any]:
    return importlib.import_module("headrace.run.builders").public_names()


def _algorithm_classes() -> dict[str, Any]:
    return importlib.import_module("headrace.run.algorithm_classes").public_classes()


def __getattr__(name: str) -> Any:
    if name == "__all__":
        return sorted({*_public_names(), *_algorithm_classes()})
    # Python also asks here before it imports a submodule, and that must not import the builders.
    if name[:1].isupper():
        names = _public_names() if name.endswith("Config") else _algorithm_classes()
        if name in names:
            return names[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_public_names(), *_algorithm_classes()})
