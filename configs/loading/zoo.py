"""Finds an env's entry in one of RL Zoo's hyperparameter files, and rewrites it as an experiment of Headrace's."""

from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from headrace.configs import result_keys
from headrace.configs.diagnostics import Diagnostics, Origin, dotted
from headrace.configs.loading.experiment import Written
from headrace.configs.loading.files import Document, KeyPath
from headrace.configs.loading.sources import RESERVED_NAMES
from headrace.configs.rllib.env_ids import successor_of
from headrace.configs.sb3.algorithms import convert
from headrace.configs.sb3.arguments import ARGUMENTS, RUN_AS
from headrace.configs.sb3.conversion import Conversion
from headrace.configs.sb3.envs import is_atari_id
from headrace.configs.sb3.reading import is_zoo_key, read_arguments
from headrace.core.nested import unflatten
from headrace.errors import InputError, suggestion

_ATARI = "atari"
_DEFAULT = "default"


class ZooEntry(NamedTuple):
    """The entry of an RL Zoo file that is to be run, and what the file does not say about it."""

    name: str
    env: str
    run: str
    notices: list[str]


def is_zoo_file(document: Document) -> bool:
    """Returns whether a document maps env ids to SB3's hyperparameters, which always include `n_timesteps`."""
    data = document.data
    if not isinstance(data, dict) or data.keys() & set(RESERVED_NAMES):
        return False
    entries = [entry for entry in data.values() if isinstance(entry, dict)]
    if any(entry.keys() & {"env", "run", "config"} for entry in entries):
        return False
    return any("n_timesteps" in entry or str(entry.get("policy")).endswith("Policy") for entry in entries)


def choose_entry(document: Document, path: Path | None, env: str | None, run: str | None, name: str | None) -> ZooEntry:
    """Returns the entry that `--experiment` names, or else the one for `--env`, as RL Zoo would choose it."""
    label = document.label
    run = run or (path.stem.upper() if path else None)
    if run not in ARGUMENTS:
        raise InputError(f"{label}: is an RL Zoo file, so it needs --run with one of {', '.join(ARGUMENTS)}.")
    names = [key for key, entry in document.data.items() if isinstance(key, str) and isinstance(entry, dict)]
    notices = [
        Origin(document.where((key,)), str(key)).says("has no effect, since it is not an env's entry.")
        for key in document.data
        if key not in names
    ]
    if name is not None and name not in names:
        raise InputError(f"{label}: has no entry {name}, only {', '.join(names)}.")
    if env is None:
        env = name or (names[0] if len(names) == 1 else None)
        if env is None or env in (_ATARI, _DEFAULT):
            raise InputError(f"{label}: is an RL Zoo file, so it needs --env. Its entries are {', '.join(names)}.")
    name = name or _entry_for(env, names)
    if name is None:
        hint = suggestion(env, names)
        remedy = f"--experiment NAME takes another env's entry.{hint}"
        if _DEFAULT not in names:
            raise InputError(f"{label}: has no entry for {env}, and none named default. {remedy}")
        notices.append(f"{label}: has no entry for {env}, so the one named default is used. {remedy}")
        name = _DEFAULT
    return ZooEntry(name, env, run, notices)


def _entry_for(env: str, names: list[str]) -> str | None:
    """Returns the env's own entry, which an older file may have under a retired id, or else the one for Atari."""
    bare_id = env.rpartition(":")[2]
    for wanted in (env, bare_id):
        if wanted in names:
            return wanted
    for name in names:
        if _current_id(name) == _current_id(bare_id):
            return name
    return _ATARI if _ATARI in names and is_atari_id(env) else None


def _current_id(env: str) -> str:
    successor = successor_of(env)
    return successor.env if successor else env


def as_experiment(entry: ZooEntry, written: Written, diagnostics: Diagnostics) -> Written | None:
    """Returns the entry in `written` under Headrace's keys, or None if it has problems, which go to `diagnostics`.

    A `--set` of one of SB3's keys changes the entry. Any other is left to change the experiment that comes of it.
    """
    zoo_sets = [
        values for values in written.sets if any(key in written.spec or is_zoo_key(key, entry.run) for key in values)
    ]
    other_sets = [values for values in written.sets if values not in zoo_sets]

    def origin(path: KeyPath) -> Origin:
        is_from_set = any(_sets_key(values, path) for values in zoo_sets)
        return Origin("--set" if is_from_set else written.where(path), dotted(path))

    diagnostics.notices += entry.notices
    arguments = read_arguments(entry.run, [written.spec, *zoo_sets], origin, diagnostics)
    if arguments is None:
        return None
    config = Conversion(origin, diagnostics)
    convert(arguments, entry.env, config)
    if diagnostics.problems:
        return None

    origins = {key: origin(tuple(source.split("."))) for key, source in config.sources.items()}
    for key, source in origins.items():
        if source.key != key and source.key.partition(".")[0] in arguments.model_fields_set:
            diagnostics.renamed(source, f"gives {key}: {config.values[key]}.")

    def where(path: KeyPath) -> str:
        source = origins.get(dotted(path[1:]))
        return source.where if source else written.where(path[:1])

    spec = {"stop": {result_keys.STEPS: arguments.n_timesteps}, "config": unflatten(config.values, ".")}
    run = RUN_AS.get(entry.run, entry.run)
    return replace(written, spec=spec, where=where, sets=other_sets, env=entry.env, run=run)


def _sets_key(values: Any, path: KeyPath) -> bool:
    """Returns whether one `--set` gives this key, a section around it, or a key inside it."""
    for key in path:
        if not isinstance(values, dict):
            return True
        if key not in values:
            return False
        values = values[key]
    return True
