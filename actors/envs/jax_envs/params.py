"""Puts `env_config` and `horizon` into an env's params, which are a dataclass or a named tuple."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from headrace.actors.envs.lookup import EnvLookupError
from headrace.errors import suggestion


def field_names(params: Any) -> list[str]:
    if dataclasses.is_dataclass(params):
        return [field.name for field in dataclasses.fields(params)]
    return list(getattr(params, "_fields", ()))


def replaced(params: Any, changes: Mapping[str, Any]) -> Any:
    """Returns a copy of the params with other values, or raises `EnvLookupError` if it has no such fields."""
    if not changes:
        return params
    names = field_names(params)
    values = {}
    for name, value in changes.items():
        if name not in names:
            problem = f"does not suit the env, whose params are ({', '.join(names)}). It has no {name!r}."
            raise EnvLookupError(problem + suggestion(name, names), "env_config")
        values[name] = _like_default(name, value, getattr(params, name))
    return params._replace(**values) if isinstance(params, tuple) else dataclasses.replace(params, **values)  # type: ignore[attr-defined]


def _like_default(name: str, value: Any, default: Any) -> Any:
    """Returns a value from a config file as the kind of value that it replaces."""
    is_array = isinstance(default, jax.Array | np.ndarray)
    if not (is_array or isinstance(default, int | float)):
        return value
    numbers = np.asarray(value)
    if numbers.dtype.kind not in "biuf":
        raise EnvLookupError(f"{name} must be numeric, as its default {default} is, and not {value!r}.", "env_config")
    if is_array:
        converted = jax.numpy.asarray(value, default.dtype)
        # A default of whole numbers must not round the value.
        is_rounded = default.dtype.kind in "biu" and not np.array_equal(converted, numbers)
        return jax.numpy.asarray(value) if is_rounded else converted
    if isinstance(default, float) and isinstance(value, int):
        return float(value)
    is_whole = isinstance(value, float) and value.is_integer()  # as 1e3 is
    return int(value) if type(default) is int and is_whole else value
