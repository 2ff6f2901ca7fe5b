"""From `config` as it was written, in the file and then in `--set`, to validated settings."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from pydantic import BaseModel, TypeAdapter, ValidationError

from headrace.configs import rllib_keys
from headrace.configs.files import KeyPath
from headrace.configs.findings import Findings, Origin, dotted, suggestion
from headrace.configs.schema import ALGORITHMS, Count, DQNSettings, Epsilon, Settings, Share


class Layer(NamedTuple):
    """Keys from one source. Later layers beat earlier ones."""

    values: dict[Any, Any]
    where: Callable[[KeyPath], str]


Origins = dict[KeyPath, Origin]


def resolve_settings(kind: type[Settings], layers: list[Layer], findings: Findings) -> tuple[Settings | None, Origins]:
    """The settings, or None if there are problems, and where each key came from."""
    values: dict[Any, Any] = {}
    origins: Origins = {}
    for layer in layers:
        entries = _canonical_entries(layer, origins, findings)
        if issubclass(kind, DQNSettings):
            _fold_epsilon_parts(entries, values.get("epsilon"), origins, findings)
        for path, value in entries.items():
            _assign(values, path, value)
    if values.get("num_env_runners", kind.model_fields["num_env_runners"].default) == 0:
        # A run in one process must repeat exactly, so it ignores the clock unless asked.
        values.setdefault("min_time_s_per_iteration", None)
    return validate(kind, values, origins, findings), origins


def validate(model: Any, values: dict[Any, Any], origins: Origins, findings: Findings) -> Any:
    try:
        return model.model_validate(values)
    except ValidationError as errors:
        for error in errors.errors():
            path = error["loc"]
            unknown = error["type"] in ("extra_forbidden", "invalid_key")
            findings.problem(origin_of(path, origins), _unknown_key(model, path) if unknown else complaint(error))
        return None


def origin_of(path: KeyPath, origins: Origins) -> Origin:
    known = next((path[:length] for length in range(len(path), 0, -1) if path[:length] in origins), None)
    return origins[known] if known else Origin("config", dotted(path))


def complaint(error: Any) -> str:
    """One of pydantic's errors as a sentence that says what the value must be."""
    value = error["input"]
    if isinstance(value, dict) and "grid_search" in value:
        return "grid_search is not supported. Give one value, and vary it between runs with --set."
    rule = error["msg"].removeprefix("Value error, ").replace("Input should be", "must be").split(", unable")[0]
    if error["type"] == "model_type":
        rule = "must be a mapping of keys"
    choices = error["ctx"]["expected"].split("'")[1::2] if error["type"] == "literal_error" else ()
    return f"{rule}, not {value!r}.{suggestion(value, choices)}"


def _canonical_entries(layer: Layer, origins: Origins, findings: Findings) -> dict[KeyPath, Any]:
    entries: dict[KeyPath, Any] = {}

    def visit(values: dict[Any, Any], written: KeyPath, path: KeyPath) -> None:
        for key, value in values.items():
            name = dotted((*path, key))
            origin = Origin(layer.where((*written, key)), dotted((*written, key)))
            target = tuple(rllib_keys.ALIASES[name].split(".")) if name in rllib_keys.ALIASES else (*path, key)
            if path[:1] != ("env_config",) and _set_aside(name, value, origin, findings):
                continue
            if target in entries and entries[target] != value:
                other = origins[target]
                findings.problem(origin, f"disagrees with {other.key} ({other.where}), which means the same. Keep one.")
            origins[target] = origin
            if type(value) is dict and value:
                visit(value, (*written, key), target)
            else:
                entries[target] = {} if value is None and name == "env_config" else value

    visit(layer.values, (), ())
    return entries


def _set_aside(name: str, value: Any, origin: Origin, findings: Findings) -> bool:
    if any(fnmatchcase(name, pattern) for pattern in rllib_keys.WITHOUT_EFFECT):
        findings.notice(origin, "has no effect in Headrace.")
    elif name not in rllib_keys.UNSUPPORTED:
        return False
    elif value not in rllib_keys.UNSUPPORTED[name]:
        findings.problem(origin, f"{value!r} is not supported by Headrace. Remove the key.")
    return True


def _fold_epsilon_parts(entries: dict[KeyPath, Any], earlier: Any, origins: Origins, findings: Findings) -> None:
    """Rewrite `exploration_config`'s keys as the `epsilon` schedule, starting from the one in force."""
    parts: dict[str, Any] = {}
    for name in rllib_keys.EPSILON_PARTS:
        if (path := ("exploration_config", name)) in entries:
            try:
                parts[name] = TypeAdapter(Count if "timesteps" in name else Share).validate_python(entries.pop(path))
            except ValidationError as errors:
                findings.problem(origins[path], complaint(errors.errors()[0]))
            if ("epsilon",) in entries:
                findings.problem(origins[path], "and epsilon set the same schedule. Keep one.")
    if not parts:
        return
    try:
        base: Any = TypeAdapter(Epsilon).validate_python(earlier)
    except ValidationError:
        base = DQNSettings.model_fields["epsilon"].default
    base = base if isinstance(base, list) else [(0, base)]
    start = parts.get("warmup_timesteps", base[0][0])
    end = start + max(1, parts.get("epsilon_timesteps", base[-1][0] - base[0][0]))
    entries[("epsilon",)] = [
        (start, parts.get("initial_epsilon", base[0][1])),
        (end, parts.get("final_epsilon", base[-1][1])),
    ]
    origins[("epsilon",)] = origins[("exploration_config", next(iter(parts)))]


def _assign(values: dict[Any, Any], path: KeyPath, value: Any) -> None:
    for key in path[:-1]:
        if type(values.get(key)) is not dict:
            values[key] = {}
        values = values[key]
    if type(value) is dict:  # empty, so it merges into nothing
        value = values[path[-1]] if type(values.get(path[-1])) is dict else {}
    values[path[-1]] = value


def _keys(model: type[BaseModel], path: KeyPath = ()) -> Iterator[KeyPath]:
    for name, field in model.model_fields.items():
        yield (*path, name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            yield from _keys(field.annotation, (*path, name))


def _unknown_key(model: type[BaseModel], path: KeyPath) -> str:
    known = list(_keys(model))
    if elsewhere := [dotted(other) for other in known if other[-1] == path[-1]]:
        return f"is in the wrong place. Did you mean {' or '.join(elsewhere)}?"
    if issubclass(model, Settings):
        if owners := [name for name, other in ALGORITHMS.items() if path in _keys(other)]:
            similar = [
                dotted(other) for other in known if other[-1].endswith(f"_{path[-1]}") or f"_{path[-1]}_" in other[-1]
            ]
            remedy = f"Did you mean {' or '.join(similar)}?" if similar else "Remove it."
            return f"is a key of {' and '.join(owners)}, not of {model.run}. {remedy}"
        known += [tuple(name.split(".")) for name in (*rllib_keys.ALIASES, "env")]
        known += [("exploration_config", part) for part in rllib_keys.EPSILON_PARTS]
    siblings = [other[-1] for other in known if other[:-1] == path[:-1]]
    return "is not a known key." + (suggestion(path[-1], siblings) or " `headrace check` lists every key.")
