"""Names the classes, functions and instances that a config holds in place of import paths.

A config keeps such an object as a `Named`: text that says where it came from, with the object attached. Logs and
checkpoints get only the text. Other processes get the object too, through cloudpickle.
"""

import functools
import re
import sys
from typing import Any, Self

# The modules that no other program can import: a script or a notebook, and a config file that is written in Python.
_SCRIPT_MODULES = ("__main__", "headrace_config")


class Named(str):
    """An object's name, with the object as `target`. It stands wherever an import path does."""

    target: Any

    def __new__(cls, name: str, target: Any) -> Self:
        self = super().__new__(cls, name)
        self.target = target
        return self

    def __reduce__(self) -> tuple[type, tuple[str, Any]]:
        return Named, (str(self), self.target)

    def __repr__(self) -> str:
        """Includes the address, since two lambdas or two instances may have the same name."""
        return f"<{self} at {id(self.target):#x}>"


def name_of(target: Any) -> str:
    """Returns an object's import path. If it has none, the name has a part in angle brackets, as `<lambda>` does."""
    if isinstance(target, functools.partial):
        return f"{name_of(target.func)}.<partial>"
    if is_env_instance(target):
        env = target[0] if isinstance(target, tuple) else target
        return f"{_definition_of(type(getattr(env, 'unwrapped', env)))}.<instance>"
    if not hasattr(target, "__qualname__"):
        return f"{_definition_of(type(target))}.<instance>"
    name = _definition_of(target)
    if name.startswith("pettingzoo.") and is_placeholder(name):
        return _name_of_parallel_env(target) or name
    is_loaded = name.partition(":")[0] in sys.modules
    if is_loaded and not is_placeholder(name) and _loaded_object(name) != target:
        return f"{name}.<object>"  # such as a bound method, or a class that a function has made
    return name


def is_placeholder(name: str) -> bool:
    """Tells whether `name_of` gave this name to something that has no import path."""
    return ":" in name and "<" in name


def is_private(name: str) -> bool:
    """Tells whether a name means something only in the program that has written it."""
    return is_placeholder(name) or name.partition(":")[0] in _SCRIPT_MODULES


def is_lost(name: str) -> bool:
    """Tells whether a name is private to a program, and this one does not have the object that it stands for."""
    if isinstance(name, Named) or not is_private(name):
        return False
    is_env_id = "-" in name  # as in __main__:Maze-v0, which Gymnasium's registry resolves
    return is_placeholder(name) or (not is_env_id and _loaded_object(name) is None)


def is_env_instance(value: Any) -> bool:
    """Tells whether a value is an env that has been built, or gymnax's pair of one and its params."""
    env = value[0] if isinstance(value, tuple) and len(value) == 2 else value
    return not isinstance(env, type) and all(callable(getattr(env, name, None)) for name in ("reset", "step"))


def without_addresses(text: str) -> str:
    """Returns the printed form of objects without their addresses, which differ from one process to the next."""
    return re.sub(r" at 0x[0-9a-f]+", "", text)


def _definition_of(target: Any) -> str:
    return f"{getattr(target, '__module__', None) or '<unknown>'}:{target.__qualname__}"


def _name_of_parallel_env(target: Any) -> str | None:
    """Returns the shortest import path of a `parallel_env`, which PettingZoo makes as a local function of its own."""
    modules = list(sys.modules.items())
    homes = [name for name, module in modules if getattr(module, "__dict__", {}).get("parallel_env") is target]
    importable = [name for name in homes if name not in _SCRIPT_MODULES]
    # A script's own module may have imported it too. The env's package has it in a module with a version in its name.
    versioned = [name for name in importable if re.search(r"_v\d+$", name)]
    return f"{min(versioned or importable, key=len)}:parallel_env" if importable else None


def _loaded_object(name: str) -> Any:
    """Returns what `module:Name` is in this process, or None. It imports nothing."""
    module, _, attribute = name.partition(":")
    found: Any = sys.modules.get(module)
    for part in attribute.split("."):
        found = getattr(found, part, None)
    return found
