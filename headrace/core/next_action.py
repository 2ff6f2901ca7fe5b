"""Stores with each logged step the action that followed it, as two extra fields. ReBRAC's target reads them."""

import numpy as np

from headrace.core.specs import Specs, StepType

NEXT_ACTION = "next_action"  # in the agent's units
HAS_NEXT_ACTION = "has_next_action"  # 0 at an episode's last step, and otherwise 1


def next_action_fields(specs: Specs) -> dict[str, tuple[int, ...]]:
    """Returns the shapes of the two fields, by name."""
    return {HAS_NEXT_ACTION: (), NEXT_ACTION: (specs.action.size,)}


def with_next_actions(records: np.ndarray, specs: Specs, wider_specs: Specs) -> np.ndarray:
    """Returns the records of whole episodes, which have `specs`, as records of `wider_specs`, which add the fields."""
    wider = np.zeros(len(records), wider_specs.record)
    for field in ("reward", "back", "kind", "action", *specs.obs_fields):
        wider[field] = records[field]
    for name, field in specs.extra_fields.items():
        wider[wider_specs.extra_fields[name]] = records[field]
    # A record holds the action that led to it, so the next action is in the record after it.
    continuing = np.flatnonzero(records["kind"] == StepType.STEP)
    next_actions = specs.action.from_env(records["action"])[continuing + 1]
    wider[wider_specs.extra_fields[NEXT_ACTION]][continuing] = next_actions
    wider[wider_specs.extra_fields[HAS_NEXT_ACTION]][continuing] = 1
    return wider
