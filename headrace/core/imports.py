"""Imports the user's code by its import path, and Headrace's own heavy modules on first use."""

import functools
import importlib
import importlib.util
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from types import ModuleType
from typing import Any

from headrace.core.naming import Named, is_lost, is_placeholder, name_of
from headrace.errors import InputError, Terminated, UserCodeError, needs_extra, suggestion

# Libraries that are installed wherever Headrace is. None of their functions builds an env or a network.
_UTILITIES = frozenset(
    {"cloudpickle", "flax", "fsspec", "headrace", "jax", "jaxlib", "llvmlite", "numba", "numpy", "optax", "orbax"}
    | {"pip", "psutil", "pydantic", "ray", "requests", "rich", "ruamel", "safetensors", "scipy", "setuptools"}
    | {"tensorboardX", "typer", "upath", "urllib3", "yaml"}
)


class NotFound(ValueError):
    """An import path leads to nothing that can be used. The message gives the remedy."""


def is_import_path(name: str) -> bool:
    """Tells whether a name has the form `module:Name` or `module.Name`, or stands for an object that has none."""
    if isinstance(name, Named) or is_placeholder(name):
        return True
    return bool(re.fullmatch(r"[\w-]+(\.[\w-]+)*[:.]\w+(\.\w+)*", name))


def named(code: Any) -> str:
    """Returns an import path as it is, and an object as a `Named`.

    A path into `__main__` gets its object too, since in any other process that is another module.
    """
    if not isinstance(code, str):
        return Named(name_of(code), code)
    if code.startswith("__main__:"):
        with suppress(NotFound):  # It is reported when the code is needed.
            return Named(str(code), find(code))
    return code


def look_in(*directories: Path | str | None) -> None:
    """Makes the modules in the working directory and in these directories importable."""
    for directory in (Path.cwd(), *directories):
        if directory and os.path.isdir(directory) and str(directory) not in sys.path:
            sys.path.insert(0, str(directory))
    importlib.invalidate_caches()


def split(path: str) -> tuple[str, str]:
    """Splits an import path into the module's name and the attribute's."""
    module, _, attribute = path.partition(":") if ":" in path else path.rpartition(".")
    return module, attribute


def import_module(name: str, wanted_for: str) -> ModuleType:
    """Imports one of the user's modules, and tells a missing module from one whose code raises."""
    parts = name.replace("-", "_").split(".")
    if not all(part.isidentifier() for part in parts) or name.endswith(".py"):
        raise NotFound(f"{name} is not a module name. Write module:Name, without a folder or .py.")
    if _is_standard_library(name):
        raise NotFound(f"{wanted_for} is in Python's standard library, of which Headrace calls nothing by name.")
    try:
        return importlib.import_module(name)
    except Terminated:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{name}.".startswith(f"{error.name}."):
            raise NotFound(
                f"there is no module {error.name} for {wanted_for}. Install it, or put it beside the config file or "
                "in the working directory."
            ) from None
        raise UserCodeError.of(error, f"importing {name}") from error


@contextmanager
def sparing_the_gpu() -> Iterator[None]:
    """Turns off JAX's GPU preallocation during the block, unless the user has set it.

    If the user's code starts JAX in the driver, it would otherwise reserve the memory that the learner needs.
    """
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    was_unset = name not in os.environ
    os.environ.setdefault(name, "false")
    try:
        yield
    finally:
        if was_unset:
            os.environ.pop(name, None)


def import_extra(module: str, what: str, extra: str) -> ModuleType:
    """Imports an optional dependency, or raises an error that says how to install its extra."""
    try:
        found = importlib.import_module(module)
    except ImportError as error:
        cause = "" if error.name == module else f"\n({error})"
        raise InputError(needs_extra(what, extra) + cause) from None
    if not found.__file__:  # just a folder of that name
        raise InputError(needs_extra(what, extra))
    return found


def find(path: str) -> Any:
    """Returns the class or function at `module:Name` or `module.Name`, or the object that a `Named` holds."""
    if isinstance(path, Named):
        return path.target
    if is_lost(path):
        raise lost(path)
    module_name, attribute = split(path)
    found: Any = import_module(module_name, path)
    for part in attribute.split("."):
        if not hasattr(found, part):
            raise NotFound(f"{module_name} has no {attribute}.{suggestion(part, dir(found))}")
        found = getattr(found, part)
    if not callable(found):
        raise NotFound(f"{path} is a {type(found).__name__}. Name a class or a function.")
    if _is_standard_library(_module_name_of(found)):
        raise NotFound(f"{path} is from Python's standard library, of which Headrace calls nothing by name.")
    return found


def lost(name: str) -> NotFound:
    """Returns the error for the name of an object that only another program had."""
    return NotFound(f"{name} cannot be imported, and must be given again, as an object or as module:Name.")


def find_constructor(path: str, suits: Callable[[type], bool], what: str) -> Any:
    """Returns the class at `path` if it `suits`, or the function there unless it is known not to build `what`."""
    found = find(path)
    target = _unwrap_partials(found)
    if isinstance(target, type):
        if not suits(target):
            raise NotFound(f"{path} is a class, but not {what}.")
        return found
    home = _module_name_of(target)
    if home.partition(".")[0] in _UTILITIES and not home.startswith("ray.rllib."):
        raise NotFound(f"{path} is a function of {home}, and does not build {what}.")
    return found


def _unwrap_partials(function: Callable[..., Any]) -> Callable[..., Any]:
    while isinstance(function, functools.partial):
        function = function.func
    return function


def _module_name_of(function: Callable[..., Any]) -> str:
    """Returns the name of the module that defines a class or a function."""
    function = _unwrap_partials(function)
    home = getattr(function, "__module__", None) or type(function).__module__
    # A class that is made at run time can get the name of the module that made it, such as abc.
    is_elsewhere = (
        isinstance(function, type) and home in ("abc", "types") and not hasattr(sys.modules[home], function.__name__)
    )
    return "__main__" if is_elsewhere else home


def _is_standard_library(module: str) -> bool:
    """Tells whether a module is in the standard library. Its file decides, since a user's may have the same name."""
    package = module.partition(".")[0]
    if package == "__main__" or package not in {*sys.stdlib_module_names, "test"}:
        return False
    if package in sys.modules:
        spec = getattr(sys.modules[package], "__spec__", None)
    else:
        spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        return False
    if spec.origin in ("built-in", "frozen"):
        return True
    origin = Path(spec.origin)
    is_installed = not {"site-packages", "dist-packages"}.isdisjoint(origin.parts)
    return origin.is_relative_to(Path(os.__file__).parent) and not is_installed


def lazy_names(package: str, **homes: str) -> Callable[[str], Any]:
    """Returns a `__getattr__` for a package, which imports each name from its submodule in `homes` on first use.

    Every Ray worker imports the packages, and few of them need JAX, Numba or Gymnasium.
    """

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{homes[name]}"), name)

    return get
