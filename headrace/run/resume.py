"""The checkpoint that a run goes on from, and whether the config still suits it."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from headrace.checkpoint import Checkpoint, checkpoints_in, read_from
from headrace.configs.entries import matches
from headrace.errors import InputError
from headrace.places import Location
from headrace.run.preflight import Prepared

# They shape the networks or the stored rows.
FIXED_KEYS = """
    frame_stack n_step observation_filter dueling noisy num_atoms twin_q num_critics num_quantiles
    *hiddens *activation *.conv_filters *.custom_model *.custom_model_config *.custom_model_config.*
    model.share_encoder"""


def starting_point(prepared: Prepared, run: Path, restore: Location | None) -> Checkpoint | None:
    """The run's own newest checkpoint that verifies, else `restore`, else nothing."""
    source = run if checkpoints_in(run) else restore
    return verified(prepared, source) if source else None


def verified(prepared: Prepared, source: Location) -> Checkpoint:
    def check(checkpoint: Checkpoint) -> Checkpoint:
        _check_suits(prepared, checkpoint)
        checkpoint.files.verify()
        return checkpoint

    return read_from(source, check)


def changed_keys(prepared: Prepared, checkpoint: Checkpoint) -> list[tuple[str, Any, Any]]:
    """Each with its saved value and its new one."""
    saved = dict(_flat(json.loads(json.dumps(checkpoint.manifest["config"]))))
    now = _flat(prepared.experiment.config_json())
    return [(key, saved[key], value) for key, value in now if key in saved and saved[key] != value]


def _check_suits(prepared: Prepared, checkpoint: Checkpoint) -> None:
    experiment, remedy = prepared.experiment, "Set it back, or start a new run in another directory."
    if not checkpoint.resumable:
        raise InputError(
            f"{checkpoint.path}: is only a policy, and a run cannot go on from it. Name a whole checkpoint."
        )
    if checkpoint.manifest["run"] != experiment.settings.run:
        raise InputError(experiment.about("run", f"{checkpoint.path} is of {checkpoint.manifest['run']}. {remedy}"))
    problems = [
        experiment.about(key, f"is {new}, but {checkpoint.path} was trained with {old}. {remedy}")
        for key, old, new in changed_keys(prepared, checkpoint)
        if matches(key, FIXED_KEYS)
    ]
    if checkpoint.specs.extras != prepared.plan.specs.extras:
        problems.append(experiment.about("run", f"has other extra_fields than {checkpoint.path} holds. {remedy}"))
    elif checkpoint.specs != prepared.plan.specs:
        problems.append(experiment.about("env", f"has other spaces than {checkpoint.path} was trained on. {remedy}"))
    if problems:
        raise InputError("\n".join(problems))


def _flat(config: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and key not in (
            "env_config",
            "custom_model_config",
            "augmentation_config",
            "info_metrics",
        ):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
