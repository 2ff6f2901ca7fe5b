"""Defines and reads the keys of an experiment that stand beside `env`, `run`, `stop` and `config`."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Annotated, Any, Literal

from pydantic import Field

from headrace.configs.diagnostics import Diagnostics, Origin, Origins, dotted, origin_of
from headrace.configs.loading.entries import Entries, Layer, path_of
from headrace.configs.loading.stopping import result_key
from headrace.configs.loading.translate import keys_of, validate
from headrace.configs.rllib import known_keys
from headrace.configs.schema import inactive
from headrace.configs.schema.common import Settings
from headrace.configs.schema.sections import CheckpointSettings, Section, WandbSettings
from headrace.configs.schema.values import Location, Positive, PositiveCount
from headrace.core.nested import KeyPath

_SWITCHED_OFF_BY_NULL = ("checkpoint_config.rolling_interval_s",)  # For the other options, null means the default.
_SCORE_ATTRIBUTE = "checkpoint_config.checkpoint_score_attribute"
_SCORE_ORDER = "checkpoint_config.checkpoint_score_order"


class Options(Section):
    """The keys beside `env`, `run`, `stop` and `config`."""

    recipe: Literal["auto"] | None = None
    """With `auto`, the algorithm, the keys of `config` and the stop conditions that are not set are chosen from the
    env. Without it they have RLlib's defaults."""
    num_samples: PositiveCount = 1
    """How many trials, with different seeds, run for each combination of `grid_search` values."""
    checkpoint_config: CheckpointSettings = CheckpointSettings()
    max_failures: Annotated[int, Field(ge=-1)] = 0
    """How many times a run may go back to its last checkpoint after losing its learner or replay. -1: no limit."""
    storage_path: Location | None = None
    """The directory or URI in which run directories are made when there is no `--output`. Unset: `runs`."""
    restore: Location | None = None
    """A checkpoint, or a run directory, from which training continues."""
    init_from: Location | None = None
    """A checkpoint, or a run directory, whose networks and observation statistics a new run starts from."""
    time_budget_s: Positive | None = None
    """Stops each trial after this many seconds, as the stop condition `time_total_s` does."""
    wandb: WandbSettings = WandbSettings()


def resolve_options(
    layers: Sequence[Layer], settings: Settings | None, diagnostics: Diagnostics
) -> tuple[Options | None, Origins]:
    """Returns the options, or None if they are not valid, and where each key was written."""
    entries = Entries(diagnostics)
    entries.read(
        layers,
        is_known=keys_of(Options).__contains__,
        new_name=_new_name,
        set_aside=partial(_set_aside, diagnostics),
    )
    _rewrite_score_attribute(entries, settings)
    options = validate(Options, entries.nested(), entries.origins, diagnostics)
    if options and options.restore and options.init_from:
        problem = "starts a new run, and restore continues an earlier one. Set only one of them."
        diagnostics.problem(origin_of(path_of("init_from"), entries.origins), problem)
    return options, entries.origins


def inactive_options(options: Options, settings: Settings) -> Iterator[inactive.Inactive]:
    """Yields the options that have no effect in this experiment, each with the reason."""
    checkpoints = options.checkpoint_config
    if not checkpoints.checkpoint_score_attribute:
        yield inactive.Inactive(_SCORE_ORDER, "without checkpoint_score_attribute")
    if not checkpoints.num_to_keep:
        keys = inactive.under("checkpoint_config", "checkpoint_score_attribute checkpoint_score_order")
        yield inactive.Inactive(keys, "on which checkpoints are kept without num_to_keep")
    if options.max_failures and not settings.num_env_runners:
        yield inactive.Inactive("max_failures", "with num_env_runners: 0, where there is no actor to lose")
    if not options.wandb.project:
        yield inactive.Inactive(inactive.under("wandb", "entity group mode"), "without wandb.project")


def _new_name(path: KeyPath) -> KeyPath:
    current = known_keys.EXPERIMENT_ALIASES.get(dotted(path))
    return path_of(current) if current else path


def _set_aside(diagnostics: Diagnostics, path: KeyPath, value: Any, origin: Origin) -> bool:
    """Returns whether a key is left out: a null, or one of Tune's keys, which gets a notice or an error."""
    if path[0] in known_keys.EXPERIMENT_WITHOUT_EFFECT:
        diagnostics.notice(origin, "has no effect in Headrace.")
        return True
    if path[0] in known_keys.EXPERIMENT_UNSUPPORTED:
        if value:
            diagnostics.problem(origin, f"is not supported. {known_keys.EXPERIMENT_UNSUPPORTED[path[0]]}")
        return True
    if path[-1] == "checkpoint_at_end":
        if value is not True:
            diagnostics.notice(origin, "has no effect: a run always ends with a checkpoint.")
        return True
    return value is None and dotted(path) not in _SWITCHED_OFF_BY_NULL


def _rewrite_score_attribute(entries: Entries, settings: Settings | None) -> None:
    """Gives the result key that ranks checkpoints its current name, and turns Tune's prefix `min-` into the order."""
    entry = entries.take(_SCORE_ATTRIBUTE, str)
    if not entry:
        return
    if entry.value.startswith("min-"):
        entries.put(_SCORE_ORDER, entry._replace(value="min"))
    origin = origin_of(path_of(_SCORE_ATTRIBUTE), entries.origins)
    key = result_key(entry.value.removeprefix("min-"), origin, settings, entries.diagnostics)
    entries.put(_SCORE_ATTRIBUTE, entry._replace(value=key))
