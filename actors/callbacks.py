"""Finds and checks the user's callbacks, and converts the numbers that they report.

`callbacks` is a class, an instance, a function that returns one, a mapping from the names of hooks to functions, or a
list of these. A hook gets those of its `ARGUMENTS` that it names, and all of them if it has `**kwargs`.
"""

import inspect
import math
import numbers
import re
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np

from headrace.configs.rllib.callbacks import HOOKS, RLlibCallback
from headrace.configs.schema.common import Settings
from headrace.core import imports
from headrace.errors import Terminated, UserCodeError

EPISODE_HOOKS = HOOKS[:3]
# These are the keyword arguments of each hook, under the names of RLlib's new API stack and then of its old one.
_OF_EPISODES = ("episode", "env_index", "metrics_logger", "env", "env_runner", "rl_module", "prev_episode_chunks")
ARGUMENTS = dict.fromkeys(EPISODE_HOOKS, (*_OF_EPISODES, "base_env", "worker", "policies")) | {
    "on_train_result": ("result", "metrics_logger", "algorithm", "trainer")
}

Hook = Callable[[dict[str, Any]], object]  # It is called with all the arguments by name.


class Unavailable:
    """Stands for one of RLlib's objects that a hook may name as an argument, and says why it cannot be used."""

    def __init__(self, name: str, reason: str) -> None:
        self._message = f"Headrace's callbacks cannot use {name}: {reason}."
        self.__name__ = name

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(vars(self).get("_message", name))

    def __getitem__(self, key: object) -> Any:
        raise TypeError(self._message)

    def __repr__(self) -> str:
        return f"<{self.__name__}>"


def check_callbacks(settings: Settings) -> set[str]:
    """Returns the names of the user's hooks. Raises `imports.NotFound` for any that could not be called."""
    names = set()
    for source in _found(settings.callbacks):
        if isinstance(source, dict):
            owner = "the mapping"
            hooks = list(_functions_in(source))
        else:
            found = _first_instance(source) if _is_factory(source) else source
            owner = getattr(found, "__name__", type(found).__name__)
            hooks = _methods_of(found)
            if isinstance(found, type):  # Its methods still want `self`.
                hooks = [(name, partial(method, None)) for name, method in hooks]
        unknown = sorted({name for name, _ in hooks} - set(HOOKS))
        if unknown or not hooks:
            listed = ", ".join(unknown) or "no hook"
            raise imports.NotFound(f"{owner} has {listed}. Headrace calls {', '.join(HOOKS)}, and no other.")
        for name, function in hooks:
            _as_hook(name, function, may_take_dict=isinstance(source, dict))
            names.add(name)
    return names


def make_hooks(settings: Settings, names: Collection[str]) -> dict[str, list[Hook]]:
    """Returns the user's hooks of these names, in the config's order. Those of a class share a new instance of it."""
    hooks: dict[str, list[Hook]] = {name: [] for name in names}
    for source in _found(settings.callbacks):
        if isinstance(source, dict):
            functions = list(_functions_in(source))
        elif isinstance(source, type):
            is_needed = any(name in names for name, _ in _methods_of(source))
            functions = _methods_of(source()) if is_needed else []
        else:
            functions = _methods_of(source() if _is_factory(source) else source)
        for name, function in functions:
            if name in names:
                hooks[name].append(_as_hook(name, function, may_take_dict=isinstance(source, dict)))
    return hooks


def is_number(value: Any) -> bool:
    """Returns whether a value is a real number, a bool, or a numeric array of one element."""
    if isinstance(value, numbers.Real | np.bool_):
        return True
    return hasattr(value, "dtype") and getattr(value, "size", 0) == 1 and value.dtype.kind in "biuf"


def as_metric(value: object) -> float | None:
    """Returns a finite number as a float, and None for anything else."""
    if not is_number(value):
        return None
    try:
        number = float(np.asarray(value).item())
    except OverflowError:  # The value is an int that is too large for a float.
        return None
    return number if math.isfinite(number) else None


def result_name(key: object) -> str:
    """Returns a metric's name with `_` for each character that results would read as nesting, or could not hold."""
    return re.sub(r"[^\w-]", "_", str(key))


def _functions_in(mapping: dict[str, Any]) -> Iterator[tuple[str, Callable[..., object]]]:
    for name, functions in mapping.items():
        yield from ((name, function) for function in _found(functions))


def _found(value: object) -> list[Any]:
    """Returns a value, or the items of a list, with each import path replaced by what it names."""
    listed = value if isinstance(value, list) else [value]
    return [imports.find(each) if isinstance(each, str) else each for each in listed if each is not None]


def _methods_of(owner: object) -> list[tuple[str, Callable[..., object]]]:
    """Returns the `on_*` methods that the user wrote for a class or an instance, with their names."""
    members = [(name, getattr(owner, name)) for name in dir(owner) if name.startswith("on_")]
    return [(name, member) for name, member in members if _is_user_defined(member)]


def _is_factory(source: object) -> bool:
    return callable(source) and not isinstance(source, type) and not _methods_of(source)


def _first_instance(factory: Callable[[], object]) -> object:
    """Calls a function that stands in place of a class, since only its result shows which hooks there are."""
    try:
        inspect.signature(factory).bind()
    except TypeError:
        raise imports.NotFound(
            "a function in place of a class takes no arguments, and returns an instance. Give a single hook under "
            "its name, as in {on_episode_end: my_function}."
        ) from None
    try:
        return factory()
    except Terminated:
        raise
    except (Exception, SystemExit) as error:
        raise UserCodeError.of(error, "making the callbacks") from error


def _as_hook(name: str, function: Callable[..., object], may_take_dict: bool) -> Hook:
    """Returns a hook that gives the function the arguments that it takes, or raises if it needs others.

    A function whose one parameter has another name gets them all as a dict, as in early releases of RLlib.
    """
    try:
        signature = inspect.signature(function)
        parameters = signature.parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        taken = [argument for argument in ARGUMENTS[name] if takes_all or argument in parameters]
        if may_take_dict and len(parameters) == 1 and not taken:
            signature.bind(None)
            return function
        signature.bind(**dict.fromkeys(taken))
    except (TypeError, ValueError) as error:
        choices = ", ".join(ARGUMENTS[name])
        raise imports.NotFound(f"{name} cannot be called: {error}. It may take any of {choices}.") from None
    if takes_all:
        return lambda arguments: function(**arguments)
    return lambda arguments: function(**{argument: arguments[argument] for argument in taken})


def _is_user_defined(method: object) -> bool:
    """Returns whether this is a method that the user wrote, and not an empty one from a base class."""
    module = str(getattr(method, "__module__", ""))
    return callable(method) and not module.startswith(("ray.rllib", RLlibCallback.__module__))
