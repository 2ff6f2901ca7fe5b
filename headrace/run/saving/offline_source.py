"""Lets `init_from` take an offline run whose specs differ from the new run's in ways that its networks do not mind."""

import logging
from dataclasses import replace

import numpy as np

from headrace.checkpoint.store import Checkpoint
from headrace.core.next_action import next_action_fields
from headrace.core.specs import ActionSpec, Specs

# Bounds that came from the data may differ from an env's by this fraction of half the range.
MAX_BOUND_SHIFT = 0.1

log = logging.getLogger("headrace")


def with_specs_of_new_run(checkpoint: Checkpoint, specs: Specs) -> Checkpoint:
    """Returns the checkpoint with the new run's extra fields and action bounds, where they can replace its own."""
    saved = checkpoint.specs
    # ReBRAC's next actions are stored only while its critics' penalty is on.
    if {name for name, _ in set(saved.extras) ^ set(specs.extras)} == next_action_fields(specs).keys():
        saved = replace(saved, extras=specs.extras)
    if checkpoint.manifest.config["env"] is None and _differ_slightly(saved.action, specs.action):
        log.warning(
            f"Notice: {checkpoint.path} took its action bounds from data, as {_in_words(saved.action)}. Its actions "
            f"are now scaled to {_in_words(specs.action)}."
        )
        saved = replace(saved, action=specs.action)
    return replace(checkpoint, manifest=checkpoint.manifest.model_copy(update={"specs": saved}))


def _differ_slightly(saved: ActionSpec, new: ActionSpec) -> bool:
    if saved == new or saved.discrete or new.discrete or saved.size != new.size:
        return False
    shifts = np.abs(np.subtract([saved.low, saved.high], [new.low, new.high]))
    return bool((shifts <= MAX_BOUND_SHIFT * new.half_range).all())


def _in_words(action: ActionSpec) -> str:
    return ", ".join(f"[{low:g}, {high:g}]" for low, high in zip(action.low, action.high, strict=True))
