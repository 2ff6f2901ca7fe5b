"""Turns `config`, as it was written in a file and then in `--set`, into validated settings.

Each key is first given its newest name. RLlib's keys that the schema lacks then get a notice, an error or a new form,
and the schema validates what is left.
"""

import re
from collections.abc import Iterator
from functools import cache, partial
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ValidationError

from headrace.configs.diagnostics import Diagnostics, Origin, Origins, complaint, dotted, origin_of
from headrace.configs.loading import offline
from headrace.configs.loading.entries import Entries, Layer, matches, path_of
from headrace.configs.loading.files import KeyPath
from headrace.configs.rllib import initializers, known_keys, legacy, multi_agent
from headrace.configs.rllib.callbacks import FUNCTION_KEYS
from headrace.configs.sb3.known_keys import answer_to
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.configs.schema.combinations import check_combinations
from headrace.configs.schema.common import Settings
from headrace.configs.schema.offline import OfflineKeys
from headrace.errors import short_repr, suggestion

Schema = TypeVar("Schema", bound=BaseModel)

# These are the sections in which RLlib accepts the keys of a model.
_MODEL_SECTIONS = ("model", "model_config", "q_model_config", "policy_model_config")
# The user chooses the keys inside these mappings, so they are passed on as written.
_FREE_FORM_KEYS = (
    "env_config",
    "custom_model_config",
    "custom_resources_per_env_runner",
    "augmentation_config",
    "info_metrics",
    "initializers",
    "callbacks",
    "observation_space",
    "action_space",
    "obs",
    "next_obs",
)
_MAX_VALUE_LENGTH = 60  # A message shows this many characters of a value.


def resolve_settings(
    settings_class: type[Settings], layers: list[Layer], diagnostics: Diagnostics, has_env: bool = True
) -> tuple[Settings | None, Origins]:
    """Returns the settings, or None if a value is invalid, and where each key was set."""
    entries = Entries(diagnostics)
    entries.read(
        [legacy.without_leftovers(layer, diagnostics) for layer in layers],
        is_known=lambda path: path in keys_of(settings_class) or _is_free_form(path),
        new_name=partial(_newest_name, settings_class),
        set_aside=partial(_handle_outside_schema, settings_class, diagnostics),
        identity=_canonical_path,
    )
    if settings_class.imported:
        legacy.rewrite(entries, settings_class)
    if issubclass(settings_class, OfflineKeys):
        offline.rewrite(entries, has_env)
    values = entries.nested()
    if values.get("num_env_runners", settings_class.model_fields["num_env_runners"].default) == 0:
        # A run in one process must repeat exactly, so it ignores the clock unless asked.
        values.setdefault("min_time_s_per_iteration", None)
    settings = validate(settings_class, values, entries.origins, diagnostics)
    if settings:
        check_combinations(settings, entries.origins, diagnostics)
    return settings, entries.origins


def validate(schema: type[Schema], values: dict[Any, Any], origins: Origins, diagnostics: Diagnostics) -> Schema | None:
    """Returns the values as an instance of the schema, or else None after adding each error to `diagnostics`."""
    try:
        return schema.model_validate(values)
    except ValidationError as errors:
        for error in errors.errors():
            path = error["loc"]
            is_unknown = error["type"] in ("extra_forbidden", "invalid_key")
            message = _explain_unknown_key(schema, path) if is_unknown else complaint(error)
            diagnostics.problem(origin_of(path, origins), message)
        return None


@cache
def keys_of(schema: type[BaseModel]) -> list[KeyPath]:
    """Returns the path of every key and every section of a schema."""

    def walk(section: type[BaseModel], path: KeyPath) -> Iterator[KeyPath]:
        for name, field in section.model_fields.items():
            yield (*path, field.alias or name)
            for kind in (field.annotation, *get_args(field.annotation)):  # A section may be optional.
                if isinstance(kind, type) and issubclass(kind, BaseModel):
                    yield from walk(kind, (*path, name))

    return list(walk(schema, ()))


def answer_to_sb3_key(schema: type[BaseModel], key: object) -> str | None:
    """Returns an error that names the schema's keys for one of Stable-Baselines3's, or None for any other key."""
    return answer_to(key, [dotted(path) for path in keys_of(schema)])


def _listed_name(path: KeyPath) -> str:
    """Returns the name under which the tables of `known_keys` list this key."""
    if len(path) > 1 and path[0] in _MODEL_SECTIONS:
        return dotted(("model", *path[1:]))
    if len(path) > 1 and path[0] == "evaluation_config":
        return dotted(path[1:])
    return dotted(path)


def _newest_name(settings_class: type[Settings], path: KeyPath) -> KeyPath:
    """Returns the schema's path for a key that may be given under one of RLlib's other names."""
    known = keys_of(settings_class)
    if path in known:
        return path
    if path[0] in _MODEL_SECTIONS and len(path) == 2 and (inner := initializers.path_within_section(path[1])):
        return (path[0], *inner)
    if path[0] in ("model", "model_config") and path[1:] == ("epsilon",) and ("epsilon",) in known:
        return ("epsilon",)  # Some releases of RLlib's new API stack had it there.
    if issubclass(settings_class, OfflineKeys) and dotted(path) in known_keys.OFFLINE_ALIASES:
        return path_of(known_keys.OFFLINE_ALIASES[dotted(path)])
    in_critics = ("q_model_config", *path[1:])
    if path[0] in ("model", "model_config") and "fusionnet" in str(path[-1]) and in_critics in known:
        return in_critics
    if path[0] in _MODEL_SECTIONS and len(path) > 1:
        new_name = known_keys.ALIASES.get(_listed_name(path))
        return (path[0], *path_of(new_name)[1:]) if new_name else path
    new_name = known_keys.ALIASES.get(dotted(path))
    return path_of(new_name) if new_name else path


def _is_free_form(path: KeyPath) -> bool:
    """Returns whether the key lies inside a mapping that is passed on as written."""
    return any(key in _FREE_FORM_KEYS for key in path[:-1])


def _canonical_path(path: KeyPath) -> KeyPath:
    """Returns one path for all of RLlib's spellings of a key that is refused, so that `--set` may use any of them."""
    name = dotted(path).removeprefix("multiagent.").removesuffix("_")
    name = re.sub(r"^model_config\.", "model.", name)
    refused = (*known_keys.UNSUPPORTED, *multi_agent.POLICY_KEYS)
    return path_of(name) if any(matches(name, patterns) for patterns in refused) else path


def _handle_outside_schema(
    settings_class: type[Settings], diagnostics: Diagnostics, path: KeyPath, value: Any, origin: Origin
) -> bool:
    """Drops a key that the schema should not see, with a notice or an error if it needs one, and returns True if so."""
    if path[1:2] == ("initializers",) and path[0] in _MODEL_SECTIONS:
        return value is None or value == {} or not settings_class.imported
    if _is_free_form(path):
        return False
    name = _listed_name(path)
    known = keys_of(settings_class)
    if value is None and (origin.key in known_keys.ALIASES or "fusionnet" in name) and name != "grad_clip":
        return True
    if type(value) is int and value == known_keys.UNSET and _is_retired(name, origin):
        diagnostics.notice(origin, "is -1, which is how RLlib leaves a retired key unset.")
        return True
    if path == ("callbacks",) and (not value or _is_rllib_default(value)):
        return value is not None  # A null is kept, since it may switch off the file's callbacks.
    if dotted(path) in FUNCTION_KEYS and settings_class.imported:
        return False
    if path in known:
        # YAML reads a section whose lines are all commented out as null.
        return value is None and (path[-1] in _FREE_FORM_KEYS or any(key[:-1] == path for key in known))
    if path[0] == "evaluation_config" and matches(name, "num_envs_per_* metrics_*"):
        diagnostics.notice(origin, "has no effect: an evaluator has one env, and reports all its episodes.")
        return True
    if name == "multiagent" and not value:
        return True
    if path[0] == "input_config" and path[:1] in known:
        return False  # An unknown key in it is an error, and not one of RLlib's that tune its reader.
    if not settings_class.imported:
        return True  # It may be one of the algorithm's own keys.
    return _handle_listed_key(settings_class, diagnostics, path, value, origin)


def _handle_listed_key(
    settings_class: type[Settings], diagnostics: Diagnostics, path: KeyPath, value: Any, origin: Origin
) -> bool:
    """Reports a key that `known_keys` lists as unused or unsupported, and returns whether it is listed there."""
    name = _listed_name(path)
    single_agent_name = name.removeprefix("multiagent.")
    if multi_agent.check_policy_key(single_agent_name, value, origin, diagnostics):
        return True
    for run, patterns in known_keys.UNUSED_BY.items():
        if issubclass(settings_class, ALGORITHMS[run]) and matches(dotted(path), patterns):
            hint = _counterpart_hint(settings_class, path)
            diagnostics.notice(origin, f"has no effect: {settings_class.run} does not use it.{hint}")
            return True
    for reason, patterns in known_keys.WITHOUT_EFFECT.items():
        if matches(single_agent_name, patterns):
            diagnostics.notice(origin, f"has no effect: {reason}.")
            return True
    for patterns, (remedy, off_values) in known_keys.UNSUPPORTED.items():
        if matches(name, patterns) or matches(single_agent_name, patterns):
            is_off = any(type(value) is type(off) and value == off for off in off_values)
            if not is_off and not _is_rllib_default(value):
                refusal = f"{short_repr(value, _MAX_VALUE_LENGTH)} is not supported. {remedy}"
                diagnostics.problem(origin, answer_to_sb3_key(settings_class, path[-1]) or refusal)
            return True
    return False


def _counterpart_hint(settings_class: type[Settings], path: KeyPath) -> str:
    """Returns a sentence that names the keys which do in this algorithm what the key does in others, or nothing."""
    for patterns, counterparts in known_keys.COUNTERPARTS.items():
        available = [key for key in counterparts.split() if path_of(key) in keys_of(settings_class)]
        if available and matches(dotted(path), patterns):
            return f" Set {' or '.join(available)}."
    return ""


def _is_retired(name: str, origin: Origin) -> bool:
    """Returns whether RLlib may have written -1 for this key to mean that it is unset."""
    if origin.key in known_keys.ALIASES and not origin.key.startswith("num_"):
        return True
    listed = [*known_keys.UNSUPPORTED, *known_keys.WITHOUT_EFFECT.values(), *legacy.KEYS, "horizon"]
    listed += [*multi_agent.POLICY_KEYS, "count_steps_by"]
    return any(matches(name, patterns) for patterns in listed)


def _is_rllib_default(value: object) -> bool:
    """Returns whether a value asks for nothing, like the default callbacks and single policy in RLlib's params.json."""
    if isinstance(value, dict):
        return not any(value.values()) or list(value) == ["default_policy"]
    return value == 0 or str(value).endswith((".DefaultCallbacks'>", ".RLlibCallback'>", ".SingleAgentEnvRunner'>"))


def _explain_unknown_key(schema: type[BaseModel], path: KeyPath) -> str:
    """Returns the error for a key that the schema lacks, with the likeliest remedy."""
    known = list(keys_of(schema))
    name = path[-1]
    if path[0] == "evaluation_config" and len(path) > 1:
        return "cannot be changed for evaluation. Only explore and env_config can."
    if elsewhere := [dotted(other) for other in known if other[-1] == name]:
        return f"is in the wrong place. Did you mean {' or '.join(elsewhere)}?"
    if issubclass(schema, Settings):
        if answer := answer_to_sb3_key(schema, name):
            return answer
        if owners := [run for run, other in ALGORITHMS.items() if path in keys_of(other)]:
            similar = [dotted(other) for other in known if other[-1].endswith(f"_{name}") or f"_{name}_" in other[-1]]
            remedy = f" Did you mean {' or '.join(similar)}?" if similar else _counterpart_hint(schema, path)
            return f"is a key of {', '.join(owners)}, not of {schema.run}.{remedy or ' Remove it.'}"
        if dotted(path) in legacy.KEYS:
            return f"does not apply to {schema.run}. Remove it."
        known += [path_of(key) for key in (*known_keys.ALIASES, *legacy.KEYS, "env", "framework")]
    siblings = [other[-1] for other in known if other[:-1] == path[:-1]]
    return "is not a known key." + (suggestion(name, siblings) or " `headrace check` lists every key.")
