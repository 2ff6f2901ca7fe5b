"""Encodes the arguments that a config passes to the user's code, so that a manifest keeps their types without pickle.

Plain JSON would turn tuples into lists, integer keys into strings and arrays into their printed form. Here, a value
that JSON cannot express is encoded as a list of two items: the name of its type, and its content.
"""

import ast
import base64
import datetime
import io
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from headrace.configs.schema.common import Settings
from headrace.configs.schema.sections import Section
from headrace.core import nested
from headrace.core.naming import Named, is_lost
from headrace.errors import InputError

MAX_ARRAY_BYTES = 16 << 20  # every checkpoint's manifest holds a copy
_ARGUMENT_KEYS = ("env_config", "env_wrappers", "custom_model_config")
_CODE_KEYS = ("env", "run", "callbacks", "augmentation", "custom_model")
_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, OrderedDict)}
_FROM_TEXT: dict[str, Callable[[str], Any]] = {
    "float": float,
    "complex": complex,
    "date": datetime.date.fromisoformat,
    "datetime": datetime.datetime.fromisoformat,
    "Path": Path,
}
_THIRD_PARTY_DTYPE = 2  # the value of `dtype.isbuiltin` for a dtype such as bfloat16


@dataclass(frozen=True)
class Unstored:
    """Stands in for an object that a checkpoint could not keep."""

    description: str


def encode_arguments(settings: Settings) -> dict[str, Any]:
    """Returns, by dotted key, the encoded arguments of the env, of its wrappers and of the user's networks."""
    return {key: encode(value) for key, value in _arguments(settings)}


def restore_arguments(settings: Settings, exact_values: dict[str, Any]) -> Settings:
    """Returns the settings with a manifest's `exact_values` in place of the values that went through plain JSON."""
    for key, encoded in exact_values.items():
        name, _, nested_key = key.partition(".")
        if (nested_key or name) not in _ARGUMENT_KEYS:  # any other key would bypass the config's validation
            raise InputError(f"the checkpoint's exact_values cannot hold {key}.")
        value = _decode(encoded)
        if nested_key:
            value = getattr(settings, name).model_copy(update={nested_key: value})
        settings = settings.model_copy(update={name: value})
    return settings


def recover_types(settings: Settings, exact_values: dict[str, Any], saved_config: dict[str, Any]) -> dict[str, Any]:
    """Returns the changes to `settings` that give arguments their types back, for a run resumed from `params.json`.

    An argument is replaced only if it equals the plain JSON in `saved_config`. Any other value is the user's change.
    """
    given = encode_arguments(settings)
    recoverable = {}
    for key, encoded in exact_values.items():
        name, _, nested_key = key.partition(".")
        as_json = saved_config[name][nested_key] if nested_key else saved_config[name]
        if given.get(key) == encode(as_json) and not unstored_in(_decode(encoded)):
            recoverable[key] = encoded
    changed_names = {key.partition(".")[0] for key in recoverable}
    changes = {name: value for name, value in restore_arguments(settings, recoverable) if name in changed_names}
    if "env_wrappers" in changes:  # The given names are kept, since they may hold the wrappers themselves.
        changes["env_wrappers"] = [
            dict(zip(given, typed.values(), strict=True)) if isinstance(given, dict) else given
            for given, typed in zip(settings.env_wrappers, changes["env_wrappers"], strict=True)
        ]
    return changes


def unstored_in(value: Any, path: str = "") -> list[str]:
    """Describes each `Unstored` in a restored value, for example as `['feed'] (of type socket)`."""
    if isinstance(value, Unstored):
        return [f"{path} ({value.description})"]
    if isinstance(value, dict):
        children = [(f"{path}[{key!r}]", item) for key, item in value.items()]
        children += [(path, key) for key in value]
    elif isinstance(value, list | tuple | set | frozenset):
        children = [(f"{path}[{index}]", item) for index, item in enumerate(value)]
    else:
        return []
    return [description for child_path, child in children for description in unstored_in(child, child_path)]


def lost_in(key: str, value: Any) -> list[str]:
    """Describes all that is missing from a saved key's value: objects, and code that this program cannot import."""
    names = []
    if key == "env_wrappers" and isinstance(value, list):
        names = [name for entry in value for name in (entry if isinstance(entry, dict) else [entry])]
    elif key.rpartition(".")[2] in _CODE_KEYS:
        names = [name for _, name in nested.leaves({key: value}, lambda _, each: isinstance(each, dict | list))]
    lost = [f"{name}, which has no importable name" for name in names if isinstance(name, str) and is_lost(name)]
    return lost + unstored_in(value)


def notices(settings: Settings) -> list[tuple[str, str]]:
    """Returns a config key and a message for each key that holds an object which checkpoints cannot keep."""
    found = []
    for key, encoded in encode_arguments(settings).items():
        unstored = unstored_in(_decode(encoded))
        if not unstored:
            continue
        if key.endswith("custom_model_config"):
            effect = "`load_policy`, `evaluate` and `export` will have to be passed it again."
        else:
            effect = "`headrace evaluate` will not be able to rebuild the env. `headrace.load_policy` needs no env."
        found.append((key, f"checkpoints cannot keep {', '.join(unstored)}, so {effect}"))
    return found


def _arguments(settings: Settings) -> Iterator[tuple[str, Any]]:
    """Yields the dotted key and the value of each non-empty setting that is passed to the user's code."""
    for name, value in settings:
        if name in _ARGUMENT_KEYS and value:
            yield name, value
        elif isinstance(value, Section):
            yield from ((f"{name}.{key}", inner) for key, inner in value if key in _ARGUMENT_KEYS and inner)


def encode(value: Any) -> Any:
    """Returns a value as JSON that names its type. Of an object that cannot be encoded, only a description is kept."""
    kind = type(value)
    if value is None or kind in (bool, int, str) or (kind is float and math.isfinite(value)):
        return value
    if kind is Named:
        return str(value)
    if kind in _COLLECTIONS.values():
        return [kind.__name__, [encode(item) for item in value]]
    if kind in _MAPPINGS.values():
        return [kind.__name__, [[encode(key), encode(item)] for key, item in value.items()]]
    if kind in (float, complex, datetime.date, datetime.datetime):
        return [kind.__name__, str(value)]
    if kind is type(Path()):
        return ["Path", str(value)]
    if kind is bytes:
        return ["bytes", value.hex()]
    if kind is range:
        return ["range", [value.start, value.stop, value.step]]
    if isinstance(value, np.dtype):
        return _encode_array("dtype", np.zeros(0, value))
    if isinstance(value, type) and value in np.sctypeDict.values():
        return _encode_array("scalar type", np.zeros(0, value))
    if kind is np.ndarray or isinstance(value, np.generic):
        return _encode_array("array" if kind is np.ndarray else "scalar", np.asarray(value))
    return _encode_object(value)


def _encode_array(kind: str, array: np.ndarray) -> list[str]:
    """Encodes an array in the `.npy` format. NumPy's scalars and dtypes are stored as arrays too."""
    if array.dtype.hasobject or array.dtype.isbuiltin == _THIRD_PARTY_DTYPE:
        return ["object", f"an array of {array.dtype}"]
    if array.nbytes > MAX_ARRAY_BYTES:
        return ["object", f"an array of more than {MAX_ARRAY_BYTES >> 20} MB"]
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return [kind, base64.b64encode(file.getvalue()).decode()]


def _encode_object(value: Any) -> Any:
    """Encodes an object that prints as a literal and equals it, as many subclasses of `dict` and `str` do."""
    try:
        plain = ast.literal_eval(repr(value))
        if plain is not Ellipsis and plain == value:
            return encode(plain)
    except (ValueError, SyntaxError, TypeError):
        pass
    return ["object", f"of type {type(value).__name__}"]


def _decode(encoded: Any) -> Any:
    """Reverses `encode`. An object that could not be kept comes back as an `Unstored`."""
    if not isinstance(encoded, list):
        return encoded
    kind, content = encoded
    if kind in _COLLECTIONS:
        return _COLLECTIONS[kind](map(_decode, content))
    if kind in _MAPPINGS:
        return _MAPPINGS[kind]((_decode(key), _decode(item)) for key, item in content)
    if kind in _FROM_TEXT:
        return _FROM_TEXT[kind](content)
    if kind == "bytes":
        return bytes.fromhex(content)
    if kind == "range":
        return range(*content)
    if kind == "object":
        return Unstored(content)
    array = np.lib.format.read_array(io.BytesIO(base64.b64decode(content)), allow_pickle=False)
    return {"array": array, "scalar": array[()], "dtype": array.dtype, "scalar type": array.dtype.type}[kind]
