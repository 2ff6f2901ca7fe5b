"""An experiment: an env, an algorithm's settings and when to stop, from a file, a shipped name or a dict."""

import math
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from headrace.configs import metrics
from headrace.configs.files import Document, KeyPath, parse, read_document, shipped_configs
from headrace.configs.findings import Findings, Origin, dotted, suggestion
from headrace.configs.schema import ALGORITHMS, THRESHOLD, CheckpointSettings, DQNSettings, Settings
from headrace.configs.translate import Layer, Origins, complaint, origin_of, resolve_settings, validate
from headrace.errors import InputError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]

EXPERIMENT_KEYS = ("env", "run", "stop", "config", "checkpoint_config")


@dataclass(frozen=True)
class Overrides:
    """The command line's config options."""

    sets: Sequence[str] = ()
    stops: Sequence[str] = ()
    env: str | None = None
    run: str | None = None
    experiment: str | None = None


@dataclass(frozen=True)
class Experiment:
    name: str
    env: Any  # an id, an import path, or from Python a class or factory
    settings: Settings
    stop: dict[str, float]
    checkpoints: CheckpointSettings
    directory: Path | None  # of the file, whose neighbours may be imported
    label: str
    origins: Origins = field(repr=False)
    notices: list[str] = field(repr=False)

    @property
    def env_name(self) -> str:
        if isinstance(self.env, str):
            return self.env
        named = self.env if hasattr(self.env, "__qualname__") else type(self.env)
        return f"{named.__module__}:{named.__qualname__}"

    def about(self, key: str, message: str) -> str:
        """A message about a dotted key, with the place where it was set, if it was."""
        return self.origins.get(tuple(key.split(".")), Origin(self.label, key)).says(message)

    def config_json(self) -> dict[str, Any]:
        """Every key with its value. Read as a bare config, it gives the same settings again."""
        return _jsonable({"env": self.env_name, **self.settings.model_dump()})


def load_experiments(source: ConfigSource, overrides: Overrides | None = None) -> list[Experiment]:
    overrides = overrides or Overrides()
    document, path = _open(source)
    findings = Findings()
    specs = _specs(document, path.stem if path else "experiment")
    if overrides.experiment is not None:
        if overrides.experiment not in specs:
            raise InputError(f"{document.label}: has no experiment {overrides.experiment}, only {', '.join(specs)}.")
        specs = {overrides.experiment: specs[overrides.experiment]}
    built = [_build(name, at, document, path, overrides, findings) for name, at in specs.items()]
    findings.raise_problems()
    return [experiment for experiment in built if experiment]


def _open(source: ConfigSource) -> tuple[Document, Path | None]:
    if isinstance(source, Mapping):
        return Document(dict(source), "config", {}), None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a config is a path, a shipped name or a dict, not {type(source).__name__}.")
    shipped = shipped_configs()
    path = Path(os.path.expanduser(source))
    if not os.path.isfile(path) and str(source) in shipped:
        return read_document(shipped[str(source)])._replace(label=str(source)), shipped[str(source)]
    if not os.path.exists(path):
        hint = suggestion(path.stem, shipped) or " `headrace list` shows the shipped ones."
        raise InputError(f"{source}: there is no such file or shipped config.{hint}")
    return read_document(path), path


def _specs(document: Document, default_name: str) -> dict[str, KeyPath]:
    """Where each experiment is. A file holds named experiments, a single one, or a bare `config`."""
    data = document.data
    if not isinstance(data, dict):
        raise InputError(f"{document.label}: must be a mapping with env, run and config, not a {type(data).__name__}.")
    named = {
        str(name): (name,)
        for name, spec in data.items()
        if isinstance(spec, dict) and name not in (*EXPERIMENT_KEYS, "env_config") and set(spec) & set(EXPERIMENT_KEYS)
    }
    if not named:
        return {default_name: ()}
    if strays := [key for key in data if str(key) not in named]:
        origin = Origin(document.where((strays[0],)), str(strays[0]))
        raise InputError(origin.says("is not an experiment, which has env and run. Indent it under one."))
    return named


def _build(
    name: str, at: KeyPath, document: Document, path: Path | None, overrides: Overrides, findings: Findings
) -> Experiment | None:
    spec = document.data[at[0]] if at else document.data
    problems_before, notices_before = len(findings.problems), len(findings.notices)

    def origin(*keys: Any) -> Origin:
        return Origin(document.where((*at, *keys)), dotted(keys))

    def section(key: str) -> dict[Any, Any]:
        if not isinstance(spec.get(key), dict | None):
            findings.problem(origin(key), f"must be a mapping of keys, not {spec[key]!r}.")
            return {}
        return dict(spec.get(key) or {})

    run = overrides.run or spec.get("run")
    kind = _algorithm(run, Origin("--run", "run") if overrides.run else origin("run"), findings)

    loose = {key: value for key, value in spec.items() if key not in EXPERIMENT_KEYS}
    if at or "config" in spec:
        layers = [Layer(section("config"), lambda keys: document.where((*at, "config", *keys)))]
        for key in loose:
            inside = " It belongs under config." if kind and key in kind.model_fields else ""
            findings.problem(
                origin(key),
                "is not a key of an experiment."
                + (inside or suggestion(key, EXPERIMENT_KEYS) or f" Those are {', '.join(EXPERIMENT_KEYS)}."),
            )
    else:
        layers = [Layer(loose, document.where)]
    layers += [Layer(_nested(key, value), lambda _: "--set") for key, value in _pairs("--set", overrides.sets)]

    # Weakest first: `config`, the experiment's own key, --set, --env.
    envs = [(layer.values.pop("env", None), Origin(layer.where(("env",)), "env")) for layer in layers]
    envs.insert(1, (spec.get("env"), origin("env")))
    envs.append((overrides.env, Origin("--env", "env")))
    env, env_origin = next(((env, where) for env, where in reversed(envs) if env is not None), envs[1])
    if not callable(env) and not (isinstance(env, str) and env.strip()):
        given = "is missing" if env is None else f"cannot be {env!r}"
        findings.problem(env_origin, f"{given}. Give a Gymnasium id or module:Name, here or with --env.")

    settings, origins = resolve_settings(kind, layers, findings) if kind else (None, {})
    if settings:
        _check_combinations(settings, origins, findings)
    stop = _stop_conditions(section("stop"), origin, overrides.stops, findings)
    saving = section("checkpoint_config")
    if saving.pop("checkpoint_at_end", True) is not True:
        findings.notice(origin("checkpoint_config", "checkpoint_at_end"), "has no effect: a run always ends with one.")
    checkpoints = validate(
        CheckpointSettings, saving, {(key,): origin("checkpoint_config", key) for key in saving}, findings
    )
    if not settings or len(findings.problems) > problems_before:
        return None
    if not stop:
        findings.notice(origin("stop"), "is not set, so the run goes on until it is interrupted.")
    origins[("env",)] = env_origin
    directory = path.resolve().parent if path else None
    notices = findings.notices[notices_before:]
    return Experiment(name, env, settings, stop, checkpoints, directory, document.label, origins, notices)


def _algorithm(run: Any, origin: Origin, findings: Findings) -> type[Settings] | None:
    if isinstance(run, str) and run in ALGORITHMS:
        return ALGORITHMS[run]
    given = "is missing" if run is None else f"{run} is not supported"
    findings.problem(
        origin, f"{given}. Give one of {', '.join(ALGORITHMS)}, here or with --run.{suggestion(run, ALGORITHMS)}"
    )
    return None


def _check_combinations(settings: Settings, origins: Origins, findings: Findings) -> None:
    replay = settings.replay_buffer_config
    if replay.worker_side_prioritization and not replay.prioritized:
        path = ("replay_buffer_config", "worker_side_prioritization")
        findings.problem(
            origin_of(path, origins),
            "worker_side_prioritization needs a prioritized buffer type and alpha above 0. Set it to false.",
        )
    if isinstance(settings, DQNSettings) and settings.epsilon_ladder and ("epsilon",) in origins:
        findings.notice(
            origins[("epsilon",)], "has no effect: PerWorkerEpsilonGreedy gives each runner a fixed epsilon."
        )


def _stop_conditions(
    written: dict[Any, Any], origin: Any, options: Sequence[str], findings: Findings
) -> dict[str, float]:
    def flat(values: dict[Any, Any], path: KeyPath) -> Iterator[tuple[str, Any, Origin]]:
        for key, value in values.items():
            if isinstance(value, dict) and value:
                yield from flat(value, (*path, key))
            else:
                yield "/".join(map(str, (*path, key))), value, origin("stop", *path, key)

    stop: dict[str, float] = {}
    given = [(key, value, Origin("--stop", key)) for key, value in _pairs("--stop", options)]
    for key, value, where in [*flat(written, ()), *given]:
        metric = key.replace(".", "/")
        metric = metrics.OLDER_NAMES.get(metric, metric)
        if metric not in metrics.METRICS:
            hint = suggestion(metric, metrics.METRICS) or suggestion(metric, metrics.OLDER_NAMES)
            findings.problem(where, "is not a result key." + (hint or f" Choose from {', '.join(metrics.METRICS)}."))
        elif value is None:
            stop.pop(metric, None)
        else:
            try:
                number = THRESHOLD.validate_python(value)
            except ValidationError as errors:
                findings.problem(where, complaint(errors.errors()[0]))
                continue
            threshold = int(number) if number.is_integer() else number
            if where.where != "--stop" and stop.get(metric, threshold) != threshold:
                findings.problem(where, f"disagrees with another name for {metric}. Keep one.")
            stop[metric] = threshold
    return stop


def _pairs(option: str, texts: Sequence[str]) -> Iterator[tuple[str, Any]]:
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{option} {text}: must have the form KEY=VALUE.")
        yield key.strip(), parse(value, f"{option} {key}").data


def _nested(key: str, value: Any) -> dict[str, Any]:
    first, dot, rest = key.partition(".")
    return {first: _nested(rest, value) if dot else value}


def _jsonable(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else repr(value)
