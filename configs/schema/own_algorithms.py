"""Finds the settings class for a config's `run`, which is a built-in name or the import path of a user's algorithm."""

from functools import cache
from typing import Any

from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.configs.schema.common import Settings
from headrace.configs.schema.sections import KeyList
from headrace.core import imports

METHODS = ("init", "weights", "act", "update")

# A user's class need not declare its shape and size keys, so those that are named by these conventions count too.
_SHAPE_PATTERNS = "*hiddens *activation *.conv_filters *.custom_model *.custom_model_config"
_SIZE_PATTERNS = "*hiddens *.conv_filters"


def settings_class(run: str) -> type[Settings]:
    """Returns the settings class of an algorithm. This imports the user's code unless `run` is a built-in name."""
    return ALGORITHMS.get(run) or _settings_class_of(imports.find(run), imports.named(run))


def name_of_algorithm(algorithm: type) -> str:
    """Returns the `run` for a class: the built-in name for one from `headrace.configs`, and otherwise a `Named`."""
    if algorithm.__module__ == "headrace.configs" and (built_in := getattr(algorithm, "_settings_class", None)):
        return built_in.run
    return imports.named(algorithm)


def unimported_settings_class(run: str) -> type[Settings]:
    """Returns a settings class with only the shared keys, for a check that must not run the user's code."""
    return type("Settings", (Settings,), {"__module__": __name__, "run": run, "imported": False})


@cache
def _settings_class_of(algorithm: Any, run: str) -> type[Settings]:
    """Checks a user's algorithm, and returns a subclass of its `Settings` that knows the algorithm's import path."""
    users_class = getattr(algorithm, "Settings", None)
    if not (isinstance(users_class, type) and issubclass(users_class, Settings)):
        raise imports.NotFound(
            f"{run} needs a class Settings for its config keys, such as `class Settings(TD3.Settings)`, with TD3 "
            "from headrace.algorithms."
        )
    if missing := [name for name in METHODS if not callable(getattr(algorithm, name, None))]:
        raise imports.NotFound(f"{run} has no method {' or '.join(missing)}. An algorithm has {', '.join(METHODS)}.")

    def reduce_by_import_path(settings: Settings) -> tuple[Any, ...]:
        # Pickle cannot find a class that is made at run time, so the receiving process makes it again.
        return _unpickled, (run, settings.__getstate__())

    namespace = {
        "__module__": __name__,
        "__reduce__": reduce_by_import_path,
        "run": run,
        "implementation": run,
        "shape_keys": " ".join([_SHAPE_PATTERNS, *_built_in_keys("shape_keys")]),
        "size_keys": " ".join([_SIZE_PATTERNS, *_built_in_keys("size_keys")]),
    }
    return type("Settings", (users_class,), namespace)


def _built_in_keys(key_list: KeyList) -> set[str]:
    """Returns the keys that any built-in algorithm has in this list. A user's key of the same name means the same."""
    return {key for built_in in ALGORITHMS.values() for key in built_in.declared_keys(key_list)}


def _unpickled(run: str, state: dict[str, Any]) -> Settings:
    settings_type = settings_class(run)
    settings = settings_type.__new__(settings_type)
    settings.__setstate__(state)
    return settings
