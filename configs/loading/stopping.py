"""Reads and checks an experiment's stop conditions, from the file and from `--stop`."""

import math
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from headrace.configs import result_keys
from headrace.configs.diagnostics import Diagnostics, Origin, complaint
from headrace.configs.loading import offline
from headrace.configs.sb3.known_keys import BUDGET_KEYS
from headrace.configs.schema.common import Settings
from headrace.configs.schema.values import THRESHOLD
from headrace.core.nested import KeyPath, flatten, leaves
from headrace.errors import suggestion

_OPTION = "--stop"


def stop_conditions(
    in_file: dict[Any, Any],
    origin_in_file: Callable[[KeyPath], Origin],
    on_command_line: list[tuple[str, Any]],
    settings: Settings | None,
    diagnostics: Diagnostics,
) -> dict[str, float]:
    """Returns the threshold for each result key, under its current name. Null or infinity removes a condition."""
    overridden = {result_keys.newest_name(name) for name, _ in on_command_line}
    conditions = []
    for path, value in leaves(in_file, is_branch=lambda _, value: isinstance(value, dict) and bool(value)):
        name = "/".join(map(str, path))
        if result_keys.newest_name(name) not in overridden:
            conditions.append((name, value, origin_in_file(("stop", *path))))
    conditions += [(name, value, Origin(_OPTION, name)) for name, value in on_command_line]

    stop: dict[str, float] = {}
    for name, value, origin in conditions:
        removes = value is None or value == math.inf
        # A condition may be removed even if this run would never have a value for its key.
        key = result_key(name, origin, None if removes else settings, diagnostics)
        if not key:
            continue
        key = offline.counted_key(key, None if removes else origin, settings, diagnostics)
        if removes:
            stop.pop(key, None)
            continue
        threshold = _threshold(value, origin, diagnostics)
        if threshold is None:
            continue
        if origin.where != _OPTION and stop.get(key, threshold) != threshold:
            diagnostics.problem(origin, f"disagrees with another name for {key}. Keep one.")
        stop[key] = threshold
    return stop


def named_keys(in_file: dict[Any, Any], on_command_line: list[tuple[str, Any]]) -> set[str]:
    """Returns the current name of each result key on which a condition is set or removed."""
    names = [*flatten(in_file, "/"), *(name for name, _ in on_command_line)]
    return {result_keys.newest_name(name) for name in names}


def agent_steps_condition(
    in_file: dict[Any, Any], origin_in_file: Callable[[KeyPath], Origin], on_command_line: list[tuple[str, Any]]
) -> Origin | None:
    """Returns where the limit on steps was written, if that was under one of RLlib's names for agent steps."""
    conditions = [(name, origin_in_file(("stop", *name.split("/")))) for name in flatten(in_file, "/")]
    conditions += [(name, Origin(_OPTION, name)) for name, _ in on_command_line]
    on_steps = [(name, origin) for name, origin in conditions if result_keys.newest_name(name) == result_keys.STEPS]
    return on_steps[-1][1] if on_steps and "agent" in on_steps[-1][0] else None


def result_key(written: str, origin: Origin, settings: Settings | None, diagnostics: Diagnostics) -> str | None:
    """Returns the current name of a result key, or None after reporting why this run will not have it."""
    key = result_keys.newest_name(written)
    if problem := _problem_with(key, settings):
        diagnostics.problem(origin, problem)
        return None
    return key


def _problem_with(key: str, settings: Settings | None) -> str | None:
    """Returns why a run will have no value for this key, if so. Without settings, it checks only the name."""
    built_in = result_keys.METRICS + result_keys.EVALUATION_METRICS + result_keys.OFFLINE_METRICS
    if key.startswith(result_keys.EPISODE_GROUPS) and not key.endswith(("_mean", "_min", "_max")):
        return f"is not a result key. Did you mean {key}_mean?"
    if key.startswith(result_keys.CALLBACK_METRICS) and settings and not settings.callbacks:
        return f"will never have a value without callbacks. Did you mean env_runners/{key}?"
    if key in BUDGET_KEYS:
        return f"is a key of Stable-Baselines3. Use {result_keys.STEPS}."
    if key not in built_in and not key.startswith(result_keys.CUSTOM_GROUPS):
        hint = suggestion(key, built_in) or suggestion(key, result_keys.OLDER_NAMES)
        return "is not a result key." + (hint or f" Choose from {', '.join(result_keys.METRICS)}.")
    if settings and (problem := offline.problem_with(key, settings)):
        return problem
    if key.startswith("evaluation/") and settings and not settings.evaluation_interval:
        return "will never have a value. Set evaluation_interval."
    return None


def _threshold(value: Any, origin: Origin, diagnostics: Diagnostics) -> float | None:
    """Returns the value as a number, an int if it is whole, or None after reporting that it is not one."""
    try:
        number = THRESHOLD.validate_python(value)
    except ValidationError as errors:
        diagnostics.problem(origin, complaint(errors.errors()[0]))
        return None
    return int(number) if number.is_integer() else number
