"""Puts what a caller supplies in place of the code that a checkpoint cannot name, or the values that it cannot keep."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter, ValidationError

from headrace.checkpoint.store import Checkpoint
from headrace.configs.diagnostics import complaint
from headrace.configs.schema.sections import with_module_as_class
from headrace.configs.schema.values import AlgorithmPath, ImportPath
from headrace.core import imports
from headrace.core.naming import Named
from headrace.errors import InputError

_NETWORK_KEYS = ("custom_model", "custom_model_config")


def supplied_values(checkpoint: Checkpoint, keys: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the checked values of a loader's keywords by dotted config key, with all code imported.

    The keywords are `algorithm`, which stands for the key `run`, and sections such as `model`.
    """
    values = {}
    for name, value in keys.items():
        if name == "algorithm":
            values["run"] = _checked_code(
                checkpoint, "run", checkpoint.manifest.run, validated(name, AlgorithmPath, value)
            )
            continue
        saved = checkpoint.manifest.config.get(name)
        is_network = isinstance(saved, dict) and "custom_model" in saved
        if not (is_network and isinstance(value, dict) and value.keys() <= set(_NETWORK_KEYS)):
            raise InputError(
                f"{name}: cannot be given for a saved policy. Only the algorithm can, and a network's custom_model "
                "and custom_model_config, as in model={'custom_model': MyNetwork}."
            )
        for inner_key, inner_value in with_module_as_class(value).items():
            key = f"{name}.{inner_key}"
            if inner_key == "custom_model":
                path = validated(key, ImportPath, inner_value)
                values[key] = _checked_code(checkpoint, key, checkpoint.manifest.config[name][inner_key], path)
            else:
                values[key] = validated(key, dict[str, Any], inner_value)
    return values


def with_values(checkpoint: Checkpoint, values: Mapping[str, Any]) -> Checkpoint:
    """Returns the checkpoint as if its manifest had these values, which `supplied_values` has returned."""
    manifest = checkpoint.manifest
    config = dict(manifest.config)
    for key, value in values.items():
        section, _, inner_key = key.partition(".")
        if inner_key:
            config[section] = config[section] | {inner_key: value}
    changes = {
        "run": values.get("run", manifest.run),
        "config": config,
        "exact_values": {key: encoded for key, encoded in manifest.exact_values.items() if key not in values},
    }
    return replace(checkpoint, manifest=manifest.model_copy(update=changes))


def validated(key: str, value_type: Any, value: Any) -> Any:
    """Returns a value as the config's schema would have it, or raises `InputError`."""
    try:
        return TypeAdapter(value_type).validate_python(value)
    except ValidationError as errors:
        raise InputError(f"{key}: {complaint(errors.errors()[0])}") from None


def as_keyword(key: str) -> str:
    """Returns how a dotted config key is passed to a function, such as `model={'custom_model': ...}`."""
    section, _, inner_key = key.partition(".")
    return f"{section}={{{inner_key!r}: ...}}" if inner_key else f"{key}=..."


def how_to_supply(key: str) -> str:
    """Returns a sentence that says how a config key's code or value is passed to the loaders of a policy."""
    keyword = as_keyword("algorithm" if key == "run" else key)
    in_python = f"Pass it as {keyword} to headrace.load_policy, evaluate or export"
    if key.endswith("custom_model_config"):
        return f"{in_python}, or pass the module's instance as custom_model."
    option = "--run " if key == "run" else f"--set {key}="
    return f"{in_python}, or name it on the command line with {option}module:Name."


def _checked_code(checkpoint: Checkpoint, key: str, saved: str | None, path: str) -> Named:
    """Imports what is to replace the `saved` code. The directory that the checkpoint names is not searched."""
    if not imports.is_import_path(saved or ""):
        raise InputError(
            f"{checkpoint.path}: {key}: was {saved or 'not set'}, so there is no code of yours to replace."
        )
    if isinstance(path, Named):
        return path
    imports.look_in()
    try:
        return Named(path, imports.find(path))
    except imports.NotFound as error:
        raise InputError(f"{key}: {error}") from None
