"""Finds the checkpoint that a run resumes from, and checks that the config still fits it."""

import json
import logging
import os
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from headrace.checkpoint.manifest import Manifest
from headrace.checkpoint.store import Checkpoint, checkpoints_in, open_checkpoint, read_from
from headrace.configs.loading.resumed import ResumedRun
from headrace.configs.networks.images import layout_in_words
from headrace.configs.recipes.facts import Measurements
from headrace.core import imports, naming, nested
from headrace.core.paths import Location
from headrace.core.specs import LeafSpec
from headrace.errors import InputError
from headrace.run.preparation.prepared import Prepared
from headrace.run.saving.directory import OPTIONS, PARAMS, holds_a_run

log = logging.getLogger("headrace")

# The user chooses the keys inside these mappings, so each is compared as one value.
_COMPARED_WHOLE = ("env_config", "custom_model_config", "augmentation_config", "info_metrics")
_REMEDY = "Set it back, as in that run's params.json, or start a new run in another directory."


class ChangedKey(NamedTuple):
    """A config key whose value differs from the one in a checkpoint."""

    key: str
    saved: Any
    new: Any


def resumed_run(run: Path) -> ResumedRun | None:
    """Returns what a run has on record beside its `params.json`, or None if the directory holds no run."""
    try:
        if not holds_a_run(run):
            return None
        manifest = _newest_manifest(run)
    except OSError:  # it is reported when the directory is opened for the run
        return None
    source_directory = None
    if manifest and os.path.isdir(manifest.source_directory):
        source_directory = Path(manifest.source_directory).absolute()
    return ResumedRun(manifest.run if manifest else None, source_directory, _saved_options(run), str(run / OPTIONS))


def resumed_trials(sweep: Path) -> list[tuple[dict[str, Any], Measurements]]:
    """Returns the config of each of a sweep's trials that has a recipe, and what that was chosen by."""
    trials = []
    with suppress(OSError):  # it is reported when the directory is opened for the sweep
        for run in sorted(path.parent for path in sweep.glob(f"*/{OPTIONS}")):
            measured = ResumedRun(None, None, _saved_options(run), OPTIONS).measurements()
            with suppress(ValueError):  # a damaged trial's env is measured again
                trials += [(json.loads((run / PARAMS).read_bytes()), measured)] if measured else []
    return trials


def starting_point(prepared: Prepared, run: Path, restore: Location | None) -> Checkpoint | None:
    """Returns the run's own newest intact checkpoint, or else the one that `restore` names, or else None."""
    source = run if checkpoints_in(run) else restore
    if not source:
        return None
    start = verified(prepared, source)
    if start.manifest.run != prepared.plan.settings.run:
        log.warning(f"Notice: run was {start.manifest.run}, and is now {prepared.plan.settings.run}.")
    for notice in notices_of_kept_networks(prepared, start):
        log.warning(f"Notice: {notice}")
    return start


def verified(prepared: Prepared, source: Location) -> Checkpoint:
    """Opens the checkpoint at `source`, having checked that the config fits it and that its files are intact."""

    def check(checkpoint: Checkpoint) -> Checkpoint:
        _check_stored_goals(prepared, checkpoint)  # It comes first, since a recipe's other keys follow `hindsight`.
        check_suits(prepared, checkpoint)
        checkpoint.files.verify()
        return checkpoint

    return read_from(source, check)


def _check_stored_goals(prepared: Prepared, checkpoint: Checkpoint) -> None:
    """Raises `InputError` if the checkpoint's replay has another number of hindsight's goals than the config."""
    saved_shape = checkpoint.specs.relabelled_shape
    if checkpoint.manifest.replay and saved_shape[:1] != prepared.plan.specs.relabelled_shape[:1]:
        stored = f"n_sampled_goal: {saved_shape[0]}" if saved_shape else "no relabelled goals"
        problem = f"does not suit {checkpoint.path}, whose replay was stored with {stored}."
        remedy = "Set it back, or take only the networks with init_from."
        raise InputError(prepared.experiment.about("hindsight", f"{problem} {remedy}"))


def changed_keys(prepared: Prepared, checkpoint: Checkpoint) -> list[ChangedKey]:
    """Returns the keys whose values differ from the checkpoint's. Keys that it does not have are left out."""
    # The round trip through JSON turns tuples into lists, as they are in `config_json`.
    saved = _flatten(json.loads(json.dumps(checkpoint.manifest.config)))
    current = _flatten(prepared.as_trained(checkpoint).experiment.config_json())
    changes = [ChangedKey(key, saved[key], value) for key, value in current.items() if key in saved]
    return [change for change in changes if not _is_same(change.saved, change.new)]


def _is_same(saved: Any, new: Any) -> bool:
    """Compares two values in JSON. An object in them is only its printed form, whose address does not count."""
    return saved == new or naming.without_addresses(repr(saved)) == naming.without_addresses(repr(new))


def _is_given_again(saved: Any, new: Any) -> bool:
    """Tells whether code stands in for what a checkpoint could not name. Only its arrays can show if it fits."""
    return isinstance(saved, str) and isinstance(new, str) and naming.is_private(saved) and imports.is_import_path(new)


def _newest_manifest(run: Path) -> Manifest | None:
    """Returns the newest manifest that can be read. A damaged one is reported when the run tries to resume from it."""
    for path in reversed(checkpoints_in(run)):
        with suppress(InputError):
            return open_checkpoint(path).manifest
    return None


def _saved_options(run: Path) -> dict[str, Any] | None:
    """Returns the run's lasting options, or None if their file is damaged or the run is from before there was one."""
    try:
        options = json.loads((run / OPTIONS).read_bytes())
    except (OSError, ValueError):
        return None
    return options if isinstance(options, dict) else None


def check_suits(
    prepared: Prepared, checkpoint: Checkpoint, remedy: str = _REMEDY, may_differ: Collection[str] = ()
) -> None:
    """Raises `InputError` if the config's algorithm, shape keys or spaces differ from the checkpoint's."""
    experiment = prepared.experiment
    settings = experiment.settings
    path = checkpoint.path
    if not checkpoint.resumable:
        raise InputError(f"{path}: is only a policy, and a run cannot resume from it. Name a full checkpoint.")
    saved_run = checkpoint.manifest.run
    if saved_run != settings.run and not _is_given_again(saved_run, settings.run):
        raise InputError(experiment.about("run", f"{path} is of {saved_run}. {remedy}"))

    problems = [
        experiment.about(key, f"is {new}, but {path} was trained with {saved}. {remedy}")
        for key, saved, new in changed_keys(prepared, checkpoint)
        if settings.is_shape_key(key) and key not in may_differ and not _is_given_again(saved, new)
    ]
    if settings.is_recurrent and "use_lstm" not in checkpoint.manifest.config.get("model", {}):
        problems.append(experiment.about("model.use_lstm", f"is True, but {path} was trained without it. {remedy}"))
    if checkpoint.specs.extras != prepared.plan.specs.extras:
        problems.append(experiment.about("run", f"has other extra_fields than {path} holds. {remedy}"))
    elif checkpoint.specs != prepared.plan.specs:
        if checkpoint.manifest.config["env"] is None:
            remedy = "That run had no env. To keep to an env's spaces, give it that env, or action_space."
        key = "input" if experiment.env is None else "env"
        saved_with_id = checkpoint.manifest.config.get("observe_agent_id", False)
        if prepared.plan.specs.agents and saved_with_id != settings.observe_agent_id:
            key = "observe_agent_id"
        verb = "gives the policy" if key == "observe_agent_id" else "has"
        problems.append(experiment.about(key, f"{verb} other spaces than {path} was trained on. {remedy}"))
    elif settings.image_channels != "auto":
        for old, new in _leaves_with_other_axes(prepared, checkpoint):
            conflict = f"reads {new.name} as {layout_in_words(new)}, but {path} has {layout_in_words(old)}."
            problems.append(experiment.about("image_channels", f"{conflict} {remedy}"))
    if problems:
        raise InputError("\n".join(problems))


def notices_of_kept_networks(prepared: Prepared, checkpoint: Checkpoint) -> Iterator[str]:
    """Yields a notice for each part of the network that stays as the checkpoint has it, and not as the config says."""
    experiment = prepared.experiment
    trained = _flatten(prepared.as_trained(checkpoint).experiment.config_json())
    for key, value in _flatten(experiment.config_json()).items():
        if trained[key] != value:
            yield experiment.about(key, f"has no effect, since {checkpoint.path} was trained with {trained[key]}.")
    for old, new in _leaves_with_other_axes(prepared, checkpoint):
        yield (
            f"{old.name} is read as {layout_in_words(old)}, as {checkpoint.path} was trained. "
            f"A new run would read it as {layout_in_words(new)}."
        )


def _leaves_with_other_axes(prepared: Prepared, checkpoint: Checkpoint) -> list[tuple[LeafSpec, LeafSpec]]:
    """Returns the checkpoint's and the config's form of each leaf whose image axes differ between them."""
    pairs = zip(checkpoint.specs.leaves, prepared.plan.specs.leaves, strict=True)
    return [(old, new) for old, new in pairs if old.image_axes != new.image_axes]


def _flatten(config: dict[str, Any]) -> dict[str, Any]:
    """Returns a config's values by dotted key."""

    def is_section(path: nested.KeyPath, value: object) -> bool:
        return isinstance(value, dict) and path[-1] not in _COMPARED_WHOLE

    return nested.flatten(config, ".", is_branch=is_section)
