"""Provides dicts and lists that refuse changes, for the config of an algorithm that has been built."""

from collections.abc import Collection, Mapping
from typing import Any, NoReturn, Protocol

from headrace.configs.rllib.known_keys import ALIASES
from headrace.errors import InputError


class ChangeableKeys(Protocol):
    """The few keys that a built algorithm can change: its learning rates."""

    values: dict[str, Any]

    def change(self, keys: Mapping[str, Any]) -> None:
        """Changes all of these keys, or raises `InputError` and changes none."""


def change_in(config: dict[Any, Any], keys: Mapping[str, Any], changeable: ChangeableKeys) -> None:
    """Passes a change on to the algorithm, and stores it in its config, in place of RLlib's other names for it."""
    changeable.change(keys)
    for key in keys:
        dict.__setitem__(config, key, read_only(changeable.values[key], key))
    if "lr" in keys:
        dict.pop(config, "lr_schedule", None)
    optimization = config.get("optimization")
    if isinstance(optimization, dict):
        for name in [name for name in optimization if ALIASES.get(f"optimization.{name}") in keys]:
            dict.pop(optimization, name)


def refuse_change(key: object, changeable: Collection[str] = ()) -> NoReturn:
    """Raises the error for an attempt to change this key."""
    exceptions = f" Only {', '.join(changeable)} can be set in place." if changeable else ""
    raise InputError(
        f"{key}: cannot be changed, since the algorithm has been built and would not see it. Change a copy() of the "
        f"config and build that; restore() then continues from a checkpoint.{exceptions}"
    )


class ReadOnlyDict(dict[Any, Any]):
    """A dict that refuses changes, and reads missing keys from `defaults`. Its copies and pickles are plain dicts."""

    def __init__(self, values: Mapping[Any, Any], name: str, defaults: Mapping[Any, Any]) -> None:
        super().__init__({key: read_only(item, f"{name}.{key}", defaults.get(key)) for key, item in values.items()})
        self._name = name
        self._defaults = defaults
        self._changeable: ChangeableKeys | None = None

    def allow(self, changeable: ChangeableKeys) -> None:
        """Lets these keys be read and set, as items."""
        self._changeable = changeable
        self._defaults = changeable.values

    def __missing__(self, key: Any) -> Any:
        return read_only(self._defaults[key], f"{self._name}.{key}")

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._changeable:
            refuse_change(f"{self._name}.{key}")
        change_in(self, {key: value}, self._changeable)

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        refuse_change(self._name)

    __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def copy(self) -> dict[Any, Any]:
        return writable(self)

    def __reduce__(self) -> tuple[type, tuple[dict[Any, Any]]]:
        return dict, (writable(self),)


class ReadOnlyList(list[Any]):
    """A list that refuses changes. Its copies and pickles are plain lists."""

    def __init__(self, items: list[Any], name: str) -> None:
        super().__init__(read_only(item, name) for item in items)
        self._name = name

    def _refuse(self, *arguments: Any, **keywords: Any) -> NoReturn:
        refuse_change(self._name)

    __setitem__ = __delitem__ = __iadd__ = __imul__ = _refuse
    append = clear = extend = insert = pop = remove = reverse = sort = _refuse

    def copy(self) -> list[Any]:
        return writable(self)

    def __reduce__(self) -> tuple[type, tuple[list[Any]]]:
        return list, (writable(self),)


def read_only(value: Any, name: str, defaults: Any = None) -> Any:
    """Returns a read-only copy of plain dicts and lists, and any other value itself. `name` is for the error."""
    if type(value) is dict:
        return ReadOnlyDict(value, name, defaults if isinstance(defaults, Mapping) else {})
    if type(value) is list:
        return ReadOnlyList(value, name)
    return value


def writable(value: Any) -> Any:
    """Returns a plain copy of a read-only dict or list, and any other value itself."""
    if isinstance(value, ReadOnlyDict):
        return {key: writable(item) for key, item in value.items()}
    if isinstance(value, ReadOnlyList):
        return [writable(item) for item in value]
    return value
