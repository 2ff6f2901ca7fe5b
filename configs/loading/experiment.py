"""Turns one trial, as it was written, into a checked `Experiment`: an env, an algorithm's settings and when to stop."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace.configs import result_keys
from headrace.configs.diagnostics import Diagnostics, Origin, Origins, dotted
from headrace.configs.loading import offline
from headrace.configs.loading.entries import Layer, path_of
from headrace.configs.loading.options import Options, inactive_options, resolve_options
from headrace.configs.loading.resumed import LASTING_OPTIONS, MEASUREMENTS, ResumedRun
from headrace.configs.loading.sources import EXPERIMENT_KEYS, RLLIB_EXPERIMENT_KEYS
from headrace.configs.loading.stopping import agent_steps_condition, named_keys, stop_conditions
from headrace.configs.loading.translate import answer_to_sb3_key, resolve_settings
from headrace.configs.recipes import summary
from headrace.configs.recipes.facts import Measurements
from headrace.configs.rllib.env_ids import successor_of
from headrace.configs.schema import inactive
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.configs.schema.common import Settings
from headrace.configs.schema.own_algorithms import name_of_algorithm, settings_class, unimported_settings_class
from headrace.core import imports
from headrace.core.naming import Named, is_env_instance
from headrace.core.nested import KeyPath
from headrace.errors import UserCodeError, suggestion

_TOP_LEVEL_KEYS = EXPERIMENT_KEYS + RLLIB_EXPERIMENT_KEYS
_OPTION_KEYS = set(_TOP_LEVEL_KEYS) - {"env", "run", "stop", "config"}
# These are algorithms of RLlib that Headrace lacks, so their names are not taken for misspellings.
_OTHER_OFF_POLICY = ("MADDPG", "QMIX", "RNNSAC")
_SWITCHES_OF_DQN = {
    "QRDQN": "num_quantiles above 1",
    "IQN": "num_quantiles above 1 and implicit_quantiles: true",
    "BTR": "the switches of the shipped configs minatar-breakout-btr and battlezone-btr",
}
_NAME_AN_ENV = "Give a Gymnasium id or module:Name, here or with --env."
_ON_POLICY = ("A2C", "A3C", "APPO", "DDPPO", "IMPALA", "PG", "PPO")


@dataclass(frozen=True)
class Experiment:
    """One trial whose config has been checked, ready to run."""

    name: str
    env: str | None  # An id, an import path, or a `Named` class, factory or instance. An offline run may have none.
    settings: Settings
    stop: dict[str, float]  # The run ends once any of these result keys reaches its threshold.
    options: Options
    directory: Path | None  # Where the user's modules are: beside the config file, or where a resumed run had them.
    label: str  # What messages call the config, such as its file's name.
    origins: Origins = field(repr=False)
    notices: list[str] = field(repr=False)
    renamings: list[str] = field(repr=False)
    setting: str = ""  # A name that is common to the trials of a sweep that differ only in their seed.
    recipe: summary.Choice | None = None  # Set if a recipe has chosen the keys that the user did not.
    agent_steps_stop: Origin | None = (
        None  # Where the limit on steps was written, if it is named as one on agent steps.
    )

    @property
    def env_name(self) -> str:
        """Returns the env's id or import path. For a class or a factory, that is `module:Name`."""
        if self.env is None:
            return "logged data"
        return str(self.env) if isinstance(self.env, Named) else self.env

    def about(self, key: str, message: str) -> str:
        """Returns a message about a dotted key, led by the file and line where the key was set, if it was."""
        return self.origins.get(path_of(key), Origin(self.label, key)).says(message)

    def recipe_summary(self) -> list[str]:
        """Returns the lines that say what the recipe has chosen, which are none without a recipe."""
        return summary.summary(self.recipe, self.settings, self.stop) if self.recipe else []

    def config_json(self) -> dict[str, Any]:
        """Returns every key with its value, as plain JSON. Read as a bare config, it gives the same settings again."""
        return _jsonable({"env": self.env and self.env_name, **self.settings.model_dump()})

    def lasting_options_json(self) -> dict[str, Any]:
        """Returns the options that a resume from `params.json` takes over, less those that have their defaults."""
        options = self.options.model_dump(include=LASTING_OPTIONS, exclude_defaults=True)
        if self.options.wandb.project:
            # The default group is the experiment's name, which `params.json` does not have.
            options["wandb"].setdefault("group", self.setting)
        if self.recipe:
            options[MEASUREMENTS] = self.recipe.measured.model_dump()
        return _jsonable(options)


@dataclass(frozen=True)
class Written:
    """One trial as the file and the command line give it, unchecked, with one value chosen for each grid."""

    spec: dict[Any, Any]  # The experiment's keys in the file.
    where: Callable[[KeyPath], str]  # Returns the file and line of a key of `spec`.
    bare: bool  # If set, the keys of `config` stand in `spec` itself.
    sets: list[dict[str, Any]]  # One nested dict for each `--set`.
    stops: list[tuple[str, Any]]  # The key and the value of each `--stop`.
    env: str | None  # From `--env`.
    run: str | None  # From `--run`.
    directory: Path | None  # The config file's directory, or the one that a resumed run had.
    imports_code: bool  # Whether the user's own algorithm may be imported.
    resumed: ResumedRun | None = None  # Set if the config is a `params.json` with which a run is resumed.
    resumed_measurements: Measurements | None = None  # What a resumed run's recipe was chosen by.
    recipe: summary.Choice | None = None
    recipe_keys: dict[str, Any] = field(default_factory=dict)  # They lie under the file's `config`.
    recipe_stop: dict[str, float] = field(default_factory=dict)

    @property
    def own_stop_keys(self) -> set[str]:
        """The result keys on which the file or the command line sets or removes a stop condition."""
        in_file = self.spec.get("stop")
        return named_keys(in_file if isinstance(in_file, dict) else {}, self.stops)

    def origin(self, path: KeyPath) -> Origin:
        """Returns where a key of `spec` was written."""
        return Origin(self.where(path), dotted(path))


def resolve(name: str, written: Written, diagnostics: Diagnostics) -> Experiment | None:
    """Returns the checked trial, or None if it has problems. Those go to `diagnostics`, which is this trial's own."""
    settings_type = algorithm_of(written, diagnostics)
    layers = _config_layers(written, settings_type, diagnostics)

    env, env_origin = _take_env(written, layers, diagnostics)
    if isinstance(env, str) and (successor := successor_of(env)):
        diagnostics.notice(env_origin, successor.notice)
        layers.insert(0, Layer({"env_config": successor.env_config}, lambda _: env_origin.where))
        env = successor.env
    if written.recipe:
        layers.insert(0, Layer(written.recipe_keys, lambda _: summary.ORIGIN))

    settings = None
    origins: Origins = {}
    if settings_type:
        settings, origins = resolve_settings(settings_type, layers, diagnostics, has_env=env is not None)
    if env is None and offline.needs_env(settings_type, settings):
        diagnostics.problem(env_origin, f"is missing. {_NAME_AN_ENV}")
    options, option_origins = resolve_options(_option_layers(written, diagnostics), settings, diagnostics)
    origins.update(option_origins)
    stop = stop_conditions(
        in_file=_section(written, "stop", diagnostics),
        origin_in_file=written.origin,
        on_command_line=written.stops,
        settings=settings,
        diagnostics=diagnostics,
    )
    if settings and options:
        offline.check_experiment(settings, options, stop, env is not None, origins, diagnostics)
    if not settings or not options or diagnostics.problems:
        return None

    stop = {key: value for key, value in written.recipe_stop.items() if key not in written.own_stop_keys} | stop
    diagnostics.notices += inactive.notices(inactive_options(options, settings), options, origins)
    if options.time_budget_s:
        stop[result_keys.TIME] = min(options.time_budget_s, stop.get(result_keys.TIME, math.inf))
    origins[path_of("env")] = env_origin
    agent_steps_stop = agent_steps_condition(_section(written, "stop", diagnostics), written.origin, written.stops)
    return Experiment(
        name=name,
        env=env,
        settings=settings,
        stop=stop,
        options=options,
        directory=written.directory,
        label=written.where(()),
        origins=origins,
        notices=list(dict.fromkeys(diagnostics.notices)),
        renamings=list(dict.fromkeys(diagnostics.renamings)),
        recipe=written.recipe,
        agent_steps_stop=agent_steps_stop if result_keys.STEPS in stop else None,
    )


def own_settings(written: Written, settings_type: type[Settings]) -> Settings | None:
    """Returns the settings that the user's keys give without a recipe, or None if those are not valid."""
    unreported = Diagnostics()
    layers = _config_layers(written, settings_type, unreported)
    _take_env(written, layers, unreported)
    return resolve_settings(settings_type, layers, unreported)[0]


def algorithm_of(written: Written, diagnostics: Diagnostics) -> type[Settings] | None:
    """Returns the settings class of the algorithm that `run` names, or None after reporting why there is none."""
    run = written.run or written.spec.get("run")
    if run is None and written.resumed:
        run = written.resumed.run
    if isinstance(run, type):
        run = name_of_algorithm(run)
    if isinstance(run, str) and run in ALGORITHMS:
        return ALGORITHMS[run]
    origin = Origin("--run", "run") if written.run else written.origin(("run",))
    if isinstance(run, str) and imports.is_import_path(run):
        return _own_algorithm(run, origin, written, diagnostics)

    if run is None:
        cause = "is missing"
    elif hasattr(run, "Settings"):
        cause = "is an instance, but each process builds the algorithm from its class"
    elif run in _ON_POLICY:
        cause = f"{run} is on-policy, and so not supported"
    else:
        cause = f"{run} is not supported"
    hint = "" if run in _ON_POLICY + _OTHER_OFF_POLICY else suggestion(run, ALGORITHMS)
    if run == "RNNSAC":
        hint = " SAC with model.use_lstm is recurrent."
    if run is None:
        hint = " With `recipe: auto`, Headrace chooses one."
    elif isinstance(run, str) and run in _SWITCHES_OF_DQN:
        hint = f" {run} is DQN with {_SWITCHES_OF_DQN[run]}."
    choices = f"{', '.join(ALGORITHMS)} or your own as module:Name"
    diagnostics.problem(origin, f"{cause}. Give one of {choices}, here or with --run.{hint}")
    return None


def _own_algorithm(run: str, origin: Origin, written: Written, diagnostics: Diagnostics) -> type[Settings] | None:
    """Returns the settings class of the user's own algorithm, whose import path is `run`."""
    if not written.imports_code:
        diagnostics.notice(origin, f"{run} was not imported, so its own keys and defaults are left out.")
        return unimported_settings_class(run)
    imports.look_in(written.directory)
    try:
        return settings_class(run)
    except (imports.NotFound, UserCodeError) as error:
        diagnostics.problem(origin, str(error))
        return None


def _config_layers(written: Written, settings_type: type[Settings] | None, diagnostics: Diagnostics) -> list[Layer]:
    """Returns the layers of `config`: the file's, then one for each `--set`. It reports unknown top-level keys."""
    other_keys = {key: value for key, value in written.spec.items() if key not in _TOP_LEVEL_KEYS}
    if written.bare:
        from_file = Layer(other_keys, written.where)
    else:
        from_file = Layer(_section(written, "config", diagnostics), lambda path: written.where(("config", *path)))
        for key in other_keys:
            if settings_type and key in settings_type.model_fields:
                hint = " It belongs under config."
            elif settings_type and (answer := answer_to_sb3_key(settings_type, key)):
                hint = f" It {answer}"
            else:
                hint = suggestion(key, _TOP_LEVEL_KEYS) or f" Those are {', '.join(EXPERIMENT_KEYS)}."
            diagnostics.problem(written.origin((key,)), f"is not a key of an experiment.{hint}")
    return [from_file, *(_set_layer(values) for values in written.sets if not values.keys() & _OPTION_KEYS)]


def _option_layers(written: Written, diagnostics: Diagnostics) -> list[Layer]:
    """Returns the layers of the options: the resumed run's if they apply, the file's, then one for each `--set`."""
    from_run = [written.resumed.option_layer(diagnostics)] if written.resumed else []
    from_file = Layer({key: value for key, value in written.spec.items() if key in _OPTION_KEYS}, written.where)
    return [*from_run, from_file, *(_set_layer(values) for values in written.sets if values.keys() & _OPTION_KEYS)]


def _set_layer(values: dict[str, Any]) -> Layer:
    return Layer(dict(values), lambda _: "--set", replaces=True)


def _section(written: Written, key: str, diagnostics: Diagnostics) -> dict[Any, Any]:
    """Returns a copy of the mapping under a top-level key, which is empty if the key is unset or not a mapping."""
    section = written.spec.get(key)
    if not isinstance(section, dict | None):
        diagnostics.problem(written.origin((key,)), f"must be a mapping of keys, not {section!r}.")
        return {}
    return dict(section or {})


def _take_env(written: Written, layers: list[Layer], diagnostics: Diagnostics) -> tuple[Any, Origin]:
    """Removes `env` from the layers of `config`, and returns the env that wins and where it was written."""
    in_config, *in_sets = [(layer.values.pop("env", None), Origin(layer.where(("env",)), "env")) for layer in layers]
    at_top_level = (written.spec.get("env"), written.origin(("env",)))
    on_command_line = (written.env, Origin("--env", "env"))
    weakest_first = [in_config, at_top_level, *in_sets, on_command_line]
    given = [(env, origin) for env, origin in weakest_first if env is not None]
    env, origin = given[-1] if given else at_top_level
    if callable(env) or is_env_instance(env):
        return imports.named(env), origin
    if env is not None and not (isinstance(env, str) and env.strip()):
        diagnostics.problem(origin, f"cannot be {env!r}. {_NAME_AN_ENV}")
    return env, origin


def _jsonable(value: Any) -> Any:
    """Returns the value as strict JSON, with text in place of whatever JSON cannot hold."""
    if isinstance(value, Mapping):
        return {str(key): _jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_jsonable(item) for item in value]
    if isinstance(value, Named):
        return str(value)
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    return value if isinstance(value, str | int | None) else repr(value)
