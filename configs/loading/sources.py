"""Opens the sources of experiments: a file, a shipped config's name, a dict or a builder."""

import os
import re
import runpy
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace.configs.builders import ConfigBuilder, plain_copy
from headrace.configs.diagnostics import Origin
from headrace.configs.loading.files import Document, KeyPath, read_document, shipped_configs
from headrace.configs.loading.read_only import ChangeableKeys, ReadOnlyDict, read_only
from headrace.configs.rllib import known_keys
from headrace.core.imports import look_in
from headrace.errors import HeadraceError, InputError, UserCodeError, suggestion

ConfigSource = str | os.PathLike[str] | Mapping[str, Any] | ConfigBuilder

EXPERIMENT_KEYS = (
    "env",
    "run",
    "stop",
    "config",
    "recipe",
    "num_samples",
    "checkpoint_config",
    "max_failures",
    "storage_path",
    "restore",
    "init_from",
    "time_budget_s",
    "failure_config",
    "wandb",
)
# At the top of a file, these keys are never taken for the name of an experiment.
RESERVED_NAMES = (*EXPERIMENT_KEYS, "env_config", "evaluation_config")
# In place of a config, a Gymnasium id with its version or a `module:Name` stands for that env with a recipe.
_ENV_NAME = re.compile(r"[\w./:-]+-v\d+|[\w.]+:\w+")
RLLIB_EXPERIMENT_KEYS = (
    *known_keys.EXPERIMENT_ALIASES,
    *known_keys.EXPERIMENT_WITHOUT_EFFECT,
    *known_keys.EXPERIMENT_UNSUPPORTED,
)


def open_source(source: ConfigSource) -> tuple[Document, Path | None]:
    """Returns a source's contents, and its file if it has one. A file wins over a shipped config of the same name."""
    if isinstance(source, ConfigBuilder):
        return source.as_document("config"), None
    if isinstance(source, Mapping):
        return Document(plain_copy(dict(source)), "config", {}), None
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"a config is a path, a shipped name, a dict or a builder, not {type(source).__name__}.")
    shipped = shipped_configs()
    path = Path(os.path.expanduser(source))
    if not os.path.isfile(path) and str(source) in shipped:
        path = shipped[str(source)]
        return read_document(path)._replace(label=str(source)), path
    if not os.path.exists(path) and _ENV_NAME.fullmatch(str(source)):
        return recipe_document(str(source), label=str(source)), None
    if not os.path.exists(path):
        hint = suggestion(path.stem, shipped) or " `headrace list` shows the shipped ones, and --env takes an env."
        raise InputError(f"{source}: there is no such file or shipped config.{hint}")
    document = _run_python(path) if path.suffix.lower() == ".py" else read_document(path)
    return document, path


def recipe_document(env: str, label: str) -> Document:
    """Returns the config that leaves all to a recipe, under a name that suits the run's directory."""
    name = re.sub(r"[^\w.+-]+", "-", env.rpartition(":")[2]).strip("-.")
    if not name or name in RESERVED_NAMES:
        name = "experiment"
    return Document({name: {"env": env, "recipe": "auto"}}, label, {})


def frozen_source(source: ConfigSource, changeable: ChangeableKeys) -> ConfigSource:
    """Returns a copy of a builder or a dict in which only the `changeable` keys can be set, and a path as it is."""
    if isinstance(source, ConfigBuilder):
        return source.frozen_except(changeable)
    if not isinstance(source, Mapping):
        return source
    frozen = read_only(plain_copy(dict(source)), "config")
    config = frozen.get("config", frozen)
    if isinstance(config, ReadOnlyDict):
        config.allow(changeable)
    return frozen


def experiments_in(document: Document, default_name: str) -> dict[str, KeyPath]:
    """Returns the key path of each experiment in the document, by the experiment's name.

    A document holds named experiments, a single experiment, or a bare `config`. The last two get `default_name`.
    """
    data = document.data
    if not isinstance(data, dict):
        raise InputError(f"{document.label}: must be a mapping with env, run and config, not a {type(data).__name__}.")
    named = {
        str(name): (name,)
        for name, spec in data.items()
        if isinstance(spec, dict) and name not in RESERVED_NAMES and set(spec) & set(EXPERIMENT_KEYS)
    }
    if not named:
        return {default_name: ()}
    if strays := [key for key in data if str(key) not in named]:
        origin = Origin(document.where((strays[0],)), str(strays[0]))
        raise InputError(origin.says("is not an experiment, which has env and run. Indent it under one."))
    return named


def _run_python(path: Path) -> Document:
    """Runs a Python file, and returns its `config` and its `stop` if it has one, as `rllib train` did."""
    look_in(path.resolve().parent)
    try:
        with _without_arguments(path):
            names = runpy.run_path(str(path), run_name="headrace_config")
    except HeadraceError:
        raise
    except (Exception, SystemExit) as error:
        hint = "\nImport the builder from headrace.configs." if "ray.rllib" in str(error) else ""
        raise InputError(f"{UserCodeError.of(error, f'{path}: running the file')}{hint}") from None
    config = names.get("config")
    if isinstance(config, ConfigBuilder):
        document = config.as_document(str(path))
    elif isinstance(config, Mapping):
        document = Document(plain_copy(dict(config)), str(path), {})
    else:
        raise InputError(f"{path}: must set config to a dict, or to a builder imported from headrace.configs.")
    if names.get("stop") is not None:
        document.data["stop"] = names["stop"]
    return document


@contextmanager
def _without_arguments(script: Path) -> Iterator[None]:
    """Hides our command line from a script, which may parse `sys.argv` for options of its own."""
    our_arguments = sys.argv
    sys.argv = [str(script)]
    try:
        yield
    finally:
        sys.argv = our_arguments
