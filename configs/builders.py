"""Collects config keys through RLlib's chained methods. The keys are later read exactly as those of a file are.

The public builders, such as `DQNConfig`, are in `headrace/run/builders.py`, since they can also start a run.
"""

import copy
import dataclasses
import sys
from collections.abc import Mapping
from typing import Any, ClassVar, Self

from headrace.configs.loading.files import Document, KeyPath
from headrace.configs.loading.read_only import ChangeableKeys, change_in, read_only, refuse_change, writable
from headrace.configs.rllib import known_keys
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.configs.schema.own_algorithms import name_of_algorithm, settings_class
from headrace.configs.schema.sections import Section
from headrace.core.imports import is_import_path
from headrace.errors import InputError

# Setting one of these again updates the earlier dict instead of replacing it. So does setting a section again.
_MERGED_DICTS = ("env_config", "augmentation_config", "model_config", "optimization", "multiagent")
_OPTIONS = ("init_from", "recipe")  # In a file, these keys stand beside `config`.
_INTERNAL_ATTRIBUTES = ("_values", "_set_at", "_run", "_algorithm")


def DefaultModelConfig(**keys: Any) -> dict[str, Any]:
    """Stands in for RLlib's class of this name, as the `model_config` of `rl_module`."""
    return keys


class ConfigBuilder:
    """Collects config keys. Each of RLlib's methods takes keys as keyword arguments and returns the builder.

    Keys can also be read and set as attributes or as items. A key that was not set reads as its default.
    """

    _run: ClassVar[str]  # The name of the builder's algorithm.
    _values: dict[str, Any]  # The keys that were set, as the user spelled them.
    _set_at: dict[str, tuple[str, int]]  # The file and line that set each key, for messages.
    _is_frozen: bool = False
    _changeable: ChangeableKeys | None = None  # The keys that can be set although the builder is frozen.

    def __init__(self) -> None:
        # Plain assignment would set config keys of these names.
        self.__dict__.update(_values={}, _set_at={})

    def environment(self, env: Any = None, **keys: Any) -> Self:
        return self._set(keys if env is None else {"env": env, **keys})

    def framework(self, framework: str | None = None, **keys: Any) -> Self:
        return self._set({"framework": framework, **keys})

    def callbacks(self, callbacks_class: Any = None, **keys: Any) -> Self:
        single_callbacks = {f"callbacks_{name}": callback for name, callback in keys.items()}
        keeps_class = callbacks_class is None and keys
        return self._set(single_callbacks if keeps_class else {"callbacks": callbacks_class, **single_callbacks})

    def multi_agent(self, **keys: Any) -> Self:
        return self._set({"multiagent": keys})

    def training(self, **keys: Any) -> Self:
        return self._set(keys)

    # RLlib divides its keys among these methods. Here each of them takes any key.
    env_runners = rollouts = exploration = rl_module = evaluation = reporting = fault_tolerance = training
    resources = learners = debugging = api_stack = checkpointing = offline_data = experimental = training
    python_environment = training

    @classmethod
    def overrides(cls, **keys: Any) -> dict[str, Any]:
        """Returns the keys as a dict, to be given as `evaluation_config`."""
        return keys

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self, name, default)

    def keys(self) -> list[str]:
        """Returns the names of the keys that were set."""
        return list(self._values)

    def __contains__(self, name: str) -> bool:
        return hasattr(self, name)

    def update_from_dict(self, config_dict: Mapping[str, Any]) -> Self:
        return self._set(config_dict)

    @classmethod
    def from_dict(cls, config_dict: Mapping[str, Any]) -> Self:
        return cls()._set(config_dict)

    def to_dict(self) -> dict[str, Any]:
        """Returns a bare config with `run` and the keys that were set. Reading another key gives its default."""
        return _DictWithDefaults(self._defaults(), {"run": self._run, **plain_copy(self._values)})

    def copy(self, copy_frozen: bool | None = None) -> Self:
        """Returns an independent builder, which refuses every change if `copy_frozen` is true."""
        copied = type(self)()
        copied.__dict__.update(
            _values=plain_copy(self._values),
            _set_at=dict(self._set_at),
            _is_frozen=bool(copy_frozen),
        )
        return copied

    def frozen_except(self, changeable: ChangeableKeys) -> Self:
        """Returns the copy that a built algorithm shows as its config."""
        copied = self.copy(copy_frozen=True)
        copied.__dict__.update(_changeable=changeable)
        return copied

    def __copy__(self) -> Self:
        return self.copy()

    def __getstate__(self) -> dict[str, Any]:
        """Returns the state unfrozen, so that a deep copy or a pickle of a built algorithm's config can be changed."""
        return self.__dict__ | {"_is_frozen": False, "_changeable": None}

    def as_document(self, label: str) -> Document:
        """Returns the keys as an experiment. If one file set them all, messages can point at its lines."""
        config = {key: value for key, value in plain_copy(self._values).items() if key != "run"}
        options = {key: config.pop(key) for key in _OPTIONS if key in config}
        experiment = {"run": self._algorithm, **options, "config": config}
        files = {file for file, _ in self._set_at.values()}
        if len(files) != 1:
            return Document(experiment, label, lines={})
        lines: dict[KeyPath, int] = {
            (key,) if key in _OPTIONS else ("config", key): line for key, (_, line) in self._set_at.items()
        }
        return Document(experiment, files.pop(), lines)

    def __getattr__(self, name: str) -> Any:
        """Returns a key's value under any of its names, or else its default."""
        if name.startswith("__") or name in _INTERNAL_ATTRIBUTES:
            raise AttributeError(name)
        newest = _newest_name(name)
        if self._changeable and newest in self._changeable.values:
            return read_only(self._changeable.values[newest], name)
        if self._is_frozen:
            value = plain_copy(getattr(self.copy(), name))
            return read_only(value, name, self._defaults().get(newest))
        for key, value in self._values.items():
            if _newest_name(key) == newest:
                return value
        try:
            return _read_default(self._values, newest, self._defaults())
        except KeyError:
            raise AttributeError(f"{type(self).__name__} has no method or config key {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        self._set({name: value})

    __getitem__ = __getattr__
    __setitem__ = __setattr__

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._values!r})"

    @property
    def _algorithm(self) -> str:
        """The algorithm to run. `.training(run=MyAlgorithm)` replaces the builder's with the user's own."""
        return self._values.get("run", self._run)

    def _defaults(self) -> dict[str, Any]:
        """Returns the algorithm's defaults, with those of RLlib's dicts that scripts change in place."""
        defaults = settings_class(self._algorithm).model_validate({}).model_dump()
        rllib_defaults: dict[str, Any] = {"env": None, "model_config": {}, "num_learners": 0, **dict.fromkeys(_OPTIONS)}
        rllib_defaults |= dict.fromkeys(("enable_rl_module_and_learner", "enable_env_runner_and_connector_v2"), True)
        if _newest_name("optimization.entropy_learning_rate") in defaults:
            rllib_defaults["optimization"] = {}
        return rllib_defaults | defaults

    def _set(self, keys: Mapping[str, Any]) -> Self:
        """Stores the keys, and the line of the user's code that called the public method which called this one."""
        if not hasattr(type(self), "_run"):
            raise InputError("AlgorithmConfig is only a base. Start from an algorithm's builder, such as DQNConfig.")
        if self._changeable:
            change_in(self._values, keys, self._changeable)
            return self
        if self._is_frozen and keys:
            refuse_change(", ".join(keys))
        caller = sys._getframe(2)
        for key, value in keys.items():
            value = writable(value)
            if key == "run" and isinstance(value, type):
                value = name_of_algorithm(value)
            if key == "run" and not isinstance(value, str):
                raise InputError(f"run: must be an algorithm's class or its import path, not {value!r}.")
            if key == "run" and not is_import_path(value) and value != self._run:
                raise InputError(
                    f"{type(self).__name__} builds {self._run}, not {value}. Use that algorithm's builder."
                )
            if dataclasses.is_dataclass(value) and key.endswith("model_config") and not isinstance(value, type):
                value = dataclasses.asdict(value)  # This is RLlib's own DefaultModelConfig.
            newest = _newest_name(key)
            earlier_names = [name for name in self._values if _newest_name(name) == newest]
            earlier = [self._values.pop(name) for name in earlier_names]
            if earlier and isinstance(earlier[0], dict) and isinstance(value, dict) and _is_merged(newest):
                value = {**earlier[0], **value}
            self._values[key] = value
            self._set_at[key] = (caller.f_code.co_filename, caller.f_lineno)
        return self


class _DictWithDefaults(dict[str, Any]):
    """Holds the keys that were set, and returns the default for any other key."""

    def __init__(self, defaults: dict[str, Any], values: Mapping[str, Any] | None = None) -> None:
        super().__init__(values or {})
        self._defaults = defaults

    def __missing__(self, key: str) -> Any:
        return _read_default(self, key, self._defaults)

    def copy(self) -> "_DictWithDefaults":
        return _DictWithDefaults(self._defaults, plain_copy(self))


def _newest_name(key: str) -> str:
    """Returns today's name for a key that may be given under one of RLlib's older names."""
    return known_keys.ALIASES.get(key, key)


def _is_merged(key: str) -> bool:
    """Returns whether a dict that is given for this key is merged into the one given before."""
    fields = (algorithm.model_fields.get(key) for algorithm in ALGORITHMS.values())
    return key in _MERGED_DICTS or any(field and isinstance(field.default, Section) for field in fields)


def _read_default(values: dict[str, Any], key: str, defaults: dict[str, Any]) -> Any:
    """Returns a key's default, and stores it in `values` if it is a dict or a list.

    Scripts change those in place, as in `config.model["fcnet_hiddens"] = [64]`, and the change must not be lost.
    """
    default = defaults[key]
    if isinstance(default, dict):
        return values.setdefault(key, _DictWithDefaults(default))
    if isinstance(default, list):
        return values.setdefault(key, list(default))
    return default


def plain_copy(value: Any) -> Any:
    """Copies the dicts and lists, but not the user's objects in them."""
    value = writable(value)
    if type(value) in (dict, _DictWithDefaults):
        return {key: plain_copy(item) for key, item in value.items()}
    return copy.copy(value) if type(value) is list else value
