"""Makes RLlib's algorithm classes, such as `DQN`, from the registry. Users import them from `headrace.configs`."""

import logging
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from headrace.checkpoint import exact_values, supplied
from headrace.checkpoint.store import Checkpoint, read_from
from headrace.configs.builders import ConfigBuilder
from headrace.configs.loading.resumed import ResumedRun
from headrace.configs.loading.sources import ConfigSource
from headrace.configs.loading.trials import Overrides
from headrace.configs.rllib.callbacks import RLlibCallback
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.configs.schema.common import Settings
from headrace.configs.schema.sections import with_module_as_class
from headrace.core import nested
from headrace.core.naming import is_env_instance
from headrace.core.paths import Location
from headrace.errors import InputError
from headrace.run import stepwise
from headrace.run.builders import AlgorithmConfig, builder_for

log = logging.getLogger("headrace")


class Algorithm(stepwise.Algorithm):
    """The base of every algorithm's class. It is built as in RLlib, from a config or from a checkpoint."""

    _settings_class: ClassVar[type[Settings] | None] = None

    def __init__(
        self,
        config: ConfigBuilder | Mapping[str, Any] | None = None,
        env: Any = None,
        logger_creator: object = None,
        *,
        output: Location | None = None,
        _overrides: Overrides | None = None,
    ) -> None:
        """Takes a builder, or a dict of config keys. `logger_creator` is ignored: the logs go to `output`."""
        super().__init__(self._with_env(config, env), output, _overrides)

    @classmethod
    def get_default_config(cls) -> AlgorithmConfig:
        """Returns a new builder for this algorithm."""
        if not cls._settings_class:
            raise InputError("Algorithm is only a base. Use an algorithm's class, such as DQN, or its builder.")
        return builder_for(cls._settings_class)()

    @classmethod
    def from_checkpoint(
        cls, path: Any = None, *, checkpoint: Any = None, output: Location | None = None, **keys: Any
    ) -> "Algorithm":
        """Returns the algorithm that a checkpoint holds, ready to act, or to train on in a new run directory.

        `keys` change the saved config, and supply what it could not keep, such as `env`. Older RLlib calls the first
        argument `checkpoint`. This imports and runs the user's code that the checkpoint names.
        """
        if (path is None) == (checkpoint is None):
            raise InputError("from_checkpoint takes one checkpoint or run directory.")
        saved = read_from(stepwise.location_of(checkpoint if path is None else path), lambda opened: opened)
        if keys.get("init_from"):
            raise InputError("init_from: starts a new run, and from_checkpoint continues one. Set it on a builder.")
        if "run" in keys and keys["run"] != saved.manifest.run:
            saved = supplied.with_values(saved, supplied.supplied_values(saved, {"algorithm": keys.pop("run")}))
        run = saved.manifest.run
        if not saved.resumable:
            raise InputError(f"{saved.path}: is only a policy. Use headrace.load_policy, or name a full checkpoint.")
        if cls._settings_class and run in ALGORITHMS and run != cls._settings_class.run:
            raise InputError(
                f"{saved.path}: is of {run}, not {cls._settings_class.run}. Use Algorithm.from_checkpoint."
            )

        source_directory = Path(saved.manifest.source_directory)
        resumed = ResumedRun(run, source_directory if source_directory.is_dir() else None, {}, str(saved.path))
        config = _config_of(saved, keys)
        algorithm_class = cls if cls._settings_class or run not in ALGORITHMS else class_for(ALGORITHMS[run])
        algorithm = algorithm_class(config, output=output, _overrides=Overrides(resumed=resumed))
        algorithm.restore(saved.path)
        return algorithm

    @classmethod
    def _with_env(cls, config: Any, env: Any) -> ConfigSource:
        """Returns a copy of the config that names the env, once it is known to be for this class's algorithm."""
        if not (config is None or isinstance(config, ConfigBuilder | Mapping)):
            raise InputError(f"config must be a builder or a dict of config keys, not {type(config).__name__}.")
        if isinstance(config, ConfigBuilder):
            expected = type(cls.get_default_config()) if cls._settings_class else ConfigBuilder
            if not isinstance(config, expected):
                raise InputError(f"{cls.__name__} takes a {expected.__name__}, not a {type(config).__name__}.")
            return config.copy().environment(env)
        keys = dict(config or {}) | ({} if env is None else {"env": env})
        if "run" in keys and not cls._settings_class:
            return keys
        return cls.get_default_config().with_keys_from_elsewhere(keys)


def public_classes() -> dict[str, type]:
    """Returns `Algorithm`, the class of each built-in algorithm, and the base of callbacks, by RLlib's names."""
    classes: list[type] = [Algorithm, *map(class_for, ALGORITHMS.values()), RLlibCallback]
    return {each.__name__: each for each in classes} | {"DefaultCallbacks": RLlibCallback}


@cache
def class_for(settings_class: type[Settings]) -> type[Algorithm]:
    """Returns the class for an algorithm, named after its settings: `TQCSettings` gives `TQC`."""
    namespace = {
        "__module__": "headrace.configs",
        "__doc__": f"Trains {settings_class.run}, one iteration for each call of `train`.",
        "_settings_class": settings_class,
    }
    return type(settings_class.__name__.removesuffix("Settings"), (Algorithm,), namespace)


def _config_of(checkpoint: Checkpoint, changes: dict[str, Any]) -> ConfigBuilder | dict[str, Any]:
    """Returns the checkpoint's config with the changes, or raises an `InputError` that says what else to pass."""
    manifest = checkpoint.manifest
    _refuse_what_is_lost(checkpoint, {"run": manifest.run})
    typed = exact_values.restore_arguments(checkpoint.settings, manifest.exact_values)
    keys: dict[str, Any] = manifest.config | {"run": manifest.run}
    for dotted_key in manifest.exact_values:
        key, _, nested_key = dotted_key.partition(".")
        value = getattr(typed, key)
        keys[key] = keys[key] | {nested_key: getattr(value, nested_key)} if nested_key else value

    if is_env_instance(changes.get("env")):
        del keys["env_config"]  # The env has been built with a config of its own.
    changes = {key: with_module_as_class(value) for key, value in changes.items()}

    # Any builder can collect the keys of the user's own algorithm.
    builder = builder_for(ALGORITHMS.get(manifest.run) or ALGORITHMS["DQN"])()
    config = builder.with_keys_from_elsewhere(keys).with_keys_from_elsewhere(changes).to_dict()
    _refuse_what_is_lost(checkpoint, config)
    if manifest.env_config_is_text and "env_config" not in changes:
        log.warning("Notice: env_config held objects, which this checkpoint has only as text. Pass them as env_config.")
    return builder if manifest.run in ALGORITHMS else dict(config)


def _refuse_what_is_lost(checkpoint: Checkpoint, config: Mapping[str, Any]) -> None:
    """Raises one `InputError` for all the keys whose values the checkpoint could not keep, if there are any."""

    def is_network(path: nested.KeyPath, value: Any) -> bool:
        return len(path) == 1 and path != ("env_config",) and isinstance(value, dict) and "custom_model" in value

    problems = [
        f"{checkpoint.path}: {key}: the checkpoint could not keep {', '.join(lost)}. "
        f"Pass it again, as in from_checkpoint(path, {supplied.as_keyword(key)})."
        for key, value in nested.flatten(config, ".", is_network).items()
        if (lost := exact_values.lost_in(key, value))
    ]
    if problems:
        raise InputError("\n".join(problems))
