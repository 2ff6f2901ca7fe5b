"""Checks the keys of an RL Zoo entry, and returns them as one algorithm's arguments."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from headrace.configs.diagnostics import Diagnostics, Origin, complaint, dotted
from headrace.configs.sb3 import known_keys
from headrace.configs.sb3.arguments import ARGUMENTS, OffPolicyArguments
from headrace.configs.sb3.literals import read_literal
from headrace.core.nested import KeyPath
from headrace.errors import suggestion

Schema = TypeVar("Schema", bound=BaseModel)
OriginOf = Callable[[KeyPath], Origin]


def is_zoo_key(key: object, run: str) -> bool:
    """Returns whether this algorithm's entry in an RL Zoo file may have the key, if only to be told why not."""
    return key in ARGUMENTS[run].model_fields or key in known_keys.UNSUPPORTED or key in known_keys.WITHOUT_EFFECT


def read_arguments(
    run: str, layers: list[dict[Any, Any]], origin: OriginOf, diagnostics: Diagnostics
) -> OffPolicyArguments | None:
    """Returns the arguments that the layers give, of which later ones win, or None if they are not valid."""
    values: dict[Any, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            if isinstance(value, dict) and key in known_keys.EXPRESSIONS:
                values[key] = _mapping_in(values.get(key)) | value
            else:
                values[key] = value
    for key in known_keys.EXPRESSIONS:
        if isinstance(values.get(key), str):
            try:
                values[key] = read_literal(values[key])
            except ValueError as error:
                diagnostics.problem(origin((key,)), f"{error}.")
                del values[key]
    return validated(ARGUMENTS[run], _honoured(values, (), origin, diagnostics), origin, diagnostics)


def validated(schema: type[Schema], values: Any, origin: OriginOf, diagnostics: Diagnostics) -> Schema | None:
    """Returns the values as an instance of the schema, or else None after reporting each error."""
    try:
        return schema.model_validate(values)
    except ValidationError as errors:
        for error in errors.errors():
            path = error["loc"]
            if error["type"] == "missing":
                message = "is missing."
            elif error["type"] in ("extra_forbidden", "invalid_key"):
                hint = suggestion(path[0], schema.model_fields) if len(path) == 1 else ""
                message = f"is not a key that Headrace takes from RL Zoo for this algorithm.{hint}"
            else:
                message = complaint(error)
            diagnostics.problem(origin(path), message)
        return None


def _mapping_in(value: Any) -> dict[Any, Any]:
    """Returns the mapping that a value is or spells, into which `--set` merges its keys, or else an empty one."""
    if isinstance(value, str):
        with suppress(ValueError):
            value = read_literal(value)
    return value if isinstance(value, dict) else {}


def _honoured(values: dict[Any, Any], section: KeyPath, origin: OriginOf, diagnostics: Diagnostics) -> dict[Any, Any]:
    """Returns the values without the nulls, and without the keys that `known_keys` lists, which it reports."""
    kept = {}
    for key, value in values.items():
        path = (*section, key)
        name = dotted(path)
        if value is None:
            continue
        if name in known_keys.UNSUPPORTED:
            remedy, harmless_values = known_keys.UNSUPPORTED[name]
            if value not in harmless_values:
                diagnostics.problem(origin(path), f"{value} is not supported. {remedy}")
        elif name in known_keys.WITHOUT_EFFECT:
            if value is not False:
                diagnostics.notice(origin(path), f"has no effect: {known_keys.WITHOUT_EFFECT[name]}.")
        elif name in ("policy_kwargs", "replay_buffer_kwargs") and isinstance(value, dict):
            kept[key] = _honoured(value, path, origin, diagnostics)
        else:
            kept[key] = value
    return kept
