"""Reads what a step's `info` says about each of a group's envs: its metrics, and an algorithm's extra fields."""

import math
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np

from headrace.actors.callbacks import as_metric
from headrace.actors.envs.arrays import to_numpy, with_numpy_arrays

PORTABLE_INFO = "portable_info"  # The key under which an env in a subprocess sends its `PortableInfo`.
FINAL_OBS_KEYS = ("final_obs", "final_observation")  # Gymnasium's name, and that of its versions before 1.0
_FINAL_INFO = "final_info"


class ListedInfos(list[Any]):
    """Holds one step's `info` of each env. An env may give anything as its `info`."""

    def of(self, env: int) -> object:
        return self[env]

    def copy(self) -> "ListedInfos":
        """Returns the infos as dicts that later steps do not change."""
        return ListedInfos([copied(info) if isinstance(info, Mapping) else {} for info in self])

    def numbers(self, key: Any) -> np.ndarray:
        """Returns each env's finite number under the key, or NaN if it has none."""
        return _as_numbers([info.get(key) if isinstance(info, Mapping) else None for info in self])

    def extra_field(self, name: str, shape: tuple[int, ...], envs: np.ndarray) -> np.ndarray:
        """Returns an algorithm's extra field for the envs with these indices, or raises if one of them lacks it."""
        return _extra_field_one_by_one(self, name, shape, envs)


class BatchInfo:
    """Holds one step's `info` of a vector env, and has the methods of `ListedInfos`.

    That `info` has an array for each key, and under `_key` a mask of the envs that gave a value. If an env resets in
    the step that ends its episode, `final_info` is the step's and the rest is the reset's.
    """

    def __init__(self, info: Mapping[Any, Any], num_envs: int) -> None:
        self._info = info
        self._num_envs = num_envs

    def of(self, env: int) -> Mapping[str, Any]:
        """Returns one env's part."""
        return own_part(self._in_numpy, self._num_envs, env)

    def copy(self) -> "BatchInfo":
        return BatchInfo(copied(self._in_numpy), self._num_envs)

    def keys(self) -> list[Any]:
        """Returns each key that may have a value for some env."""
        keys = list(self._info)
        final_info = self._info.get(_FINAL_INFO)
        if isinstance(final_info, Mapping):
            keys += final_info
        elif final_info is not None:
            keys += [key for info in final_info if isinstance(info, Mapping) for key in info]
        ignored = (_FINAL_INFO, *FINAL_OBS_KEYS)
        return [key for key in dict.fromkeys(keys) if key not in ignored and not str(key).startswith("_")]

    def numbers(self, key: Any) -> np.ndarray:
        numbers = np.full(self._num_envs, np.nan)
        values = self._info.get(key)
        if _is_per_env(values, self._num_envs) and math.prod(getattr(values, "shape", ())[1:]) == 1:
            values = values if isinstance(values, list) else to_numpy(values).reshape(-1)
            is_numeric = isinstance(values, np.ndarray) and values.dtype.kind in "biuf"
            values = values if is_numeric else _as_numbers(values)
            np.copyto(numbers, values, where=self._mask(key) & np.isfinite(values))
        if self._final is not None:
            np.copyto(numbers, self._final.numbers(key), where=self._has_final_info)
        return numbers

    def extra_field(self, name: str, shape: tuple[int, ...], envs: np.ndarray) -> np.ndarray:
        field = np.empty((len(envs), *shape))
        is_final = self._has_final_info[envs]
        if self._final is not None and is_final.any():
            field[is_final] = self._final.extra_field(name, shape, envs[is_final])
        others = envs[~is_final]
        values = self._info.get(name)
        if _is_per_env(values, self._num_envs) and not isinstance(values, list) and self._mask(name)[others].all():
            values = to_numpy(values)
            if values.dtype.kind in "biuf" and _squeezed(values.shape[1:]) == _squeezed(shape):
                field[~is_final] = values[others].reshape(-1, *shape)
                return field
        field[~is_final] = _extra_field_one_by_one(self, name, shape, others)  # Python objects, or else an error
        return field

    @cached_property
    def _in_numpy(self) -> Mapping[str, Any]:
        return with_numpy_arrays({key: value for key, value in self._info.items() if key not in FINAL_OBS_KEYS})

    @cached_property
    def _final(self) -> "BatchInfo | ListedInfos | None":
        final_info: Any = self._info.get(_FINAL_INFO)
        if isinstance(final_info, Mapping):
            return BatchInfo(final_info, self._num_envs)
        return ListedInfos(final_info) if _is_per_env(final_info, self._num_envs) else None

    @cached_property
    def _has_final_info(self) -> np.ndarray:
        if isinstance(self._final, ListedInfos):
            return np.array([info is not None for info in self._final]) & self._mask(_FINAL_INFO)
        return self._mask(_FINAL_INFO) & (self._final is not None)

    def _mask(self, key: Any) -> np.ndarray:
        return mask_of(self._info, key, self._num_envs)


StepInfos = ListedInfos | BatchInfo


class PortableInfo:
    """Holds the entries of an `info` that are plain data, and so can be sent to another process.

    It is a class because Gymnasium would merge a bare dict with those of the other envs.
    """

    def __init__(self, info: object) -> None:
        entries = info.items() if isinstance(info, Mapping) else ()
        self.info = {key: value for key, value in entries if type(key) is str and _is_plain_data(value)}


def step_infos(info: Mapping[Any, Any], num_envs: int) -> StepInfos:
    """Returns a reader for the `info` of a vector env's step."""
    if PORTABLE_INFO in info:
        return ListedInfos(portable.info for portable in info[PORTABLE_INFO])
    return BatchInfo(info, num_envs)


def mask_of(info: Mapping[Any, Any], key: Any, num_envs: int) -> np.ndarray:
    """Returns which envs gave a value for a key of a vector env's `info`. Without a mask, all did."""
    mask = info.get(f"_{key}")
    if not _is_per_env(mask, num_envs):
        return np.ones(num_envs, bool)
    return np.asarray(to_numpy(mask).reshape(num_envs, -1).all(axis=1))


def own_part(infos: Mapping[str, Any], envs: int, index: int) -> Mapping[str, Any]:
    """Returns the `info` of env `index`, from that of a vector of `envs` envs."""
    info = {}
    for key, values in infos.items():
        if str(key).startswith("_"):
            continue
        mask: Any = infos.get(f"_{key}")
        if _is_per_env(mask, envs) and not np.all(mask[index]):
            continue
        if isinstance(values, Mapping):
            info[key] = own_part(values, envs, index)
        elif _is_per_env(values, envs):
            info[key] = values[index]
    final_info = info.pop(_FINAL_INFO, None)
    return info if final_info is None else final_info


def read_extra_field(name: str, shape: tuple[int, ...], info: object) -> np.ndarray:
    """Returns `info[name]` in the shape that the algorithm declared. Axes of length 1 may be missing or extra."""
    if not isinstance(info, Mapping) or name not in info:
        raise KeyError(f"the algorithm stores the extra field {name!r}, and a step's info has no such entry")
    value = np.asarray(info[name])
    if value.dtype.kind not in "biuf" or _squeezed(value.shape) != _squeezed(shape):
        raise ValueError(f"info[{name!r}] is {value!r}, and the algorithm's extra field is numbers of shape {shape}")
    return value.reshape(shape)


def _extra_field_one_by_one(infos: StepInfos, name: str, shape: tuple[int, ...], envs: np.ndarray) -> np.ndarray:
    return np.reshape([read_extra_field(name, shape, infos.of(env)) for env in envs.tolist()], (len(envs), *shape))


def copied(info: Mapping[Any, Any]) -> dict[Any, Any]:
    """Copies the dicts, lists and arrays of an `info`, which an env may reuse. Other objects are shared."""
    copy = dict(info)
    for key, value in copy.items():
        if isinstance(value, dict):
            copy[key] = copied(value)
        elif isinstance(value, list | np.ndarray):
            copy[key] = value.copy()
    return copy


def _as_numbers(values: Any) -> np.ndarray:
    return np.array([as_metric(value) for value in values], float)  # None becomes NaN.


def _squeezed(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def _is_per_env(values: Any, num_envs: int) -> bool:
    is_sequence = isinstance(values, list) or getattr(values, "ndim", 0) > 0
    return is_sequence and len(values) == num_envs


def _is_plain_data(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_plain_data, value.items()))
    if type(value) in (list, tuple):
        return all(map(_is_plain_data, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.dtype != object
    return type(value) in (bool, int, float, str)
