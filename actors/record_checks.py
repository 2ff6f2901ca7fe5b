"""Prepares records for the replay: it refuses values that would spoil learning, and clips rewards."""

from types import ModuleType
from typing import Any

import numpy as np

from headrace.core.specs import ActionSpec, LeafSpec, Specs
from headrace.errors import RunError


def check_records(records: np.ndarray, env_indices: np.ndarray, specs: Specs, env_name: str) -> None:
    """Raises a `RunError` that names the env if a record has a NaN, an infinity, or a category outside its space."""

    def require(is_valid: np.ndarray, problem: str) -> None:
        if not is_valid.all():
            first_invalid = np.argwhere(~is_valid)[0, 0]
            env, agent = divmod(env_indices[first_invalid], specs.streams_per_env)
            whose = f", agent {specs.agents[agent]}" if specs.agents else ""
            raise RunError(f"{env_name} (vector_index {env}{whose}) gave {problem}.")

    # One pass over whole records is several times faster than one over each field, which only a doubt then needs.
    if all(leaf.dtype == "float32" for leaf in specs.leaves) and np.isfinite(records.view(np.float32)).all():
        return
    require(np.isfinite(records["reward"]), "a NaN or an infinity in a reward")
    for name, field in specs.extra_fields.items():
        require(np.isfinite(records[field]), f"a NaN or an infinity in the extra field {name}")
    for field, leaf in zip(specs.obs_fields, specs.leaves, strict=True):
        values = records[field]
        if values.dtype.kind == "f":
            require(np.isfinite(values), f"a NaN or an infinity in {leaf.name}")
        elif leaf.classes:
            require(are_categories(values, leaf), f"a value outside its space in {leaf.name}")


def are_categories(values: np.ndarray, spec: LeafSpec | ActionSpec) -> np.ndarray:
    """Returns whether each element is one of its discrete space's categories, as bools of [records, elements]."""
    category = values.reshape(-1, len(spec.classes)).astype(np.int64) - spec.starts
    return (category >= 0) & (category < spec.classes)


def clip_rewards(records: np.ndarray, limit: bool | float | None) -> None:
    """Clips the rewards in place: to their sign if `limit` is True, and to [-limit, limit] if it is a number."""
    if limit:
        records["reward"] = clipped_rewards(records["reward"], limit)


def clipped_rewards(rewards: Any, limit: bool | float | None, xp: ModuleType = np) -> Any:
    """Returns rewards as `clip_rewards` leaves them. `xp` is `numpy` or `jax.numpy`."""
    if not limit:
        return rewards
    return xp.sign(rewards) if limit is True else xp.clip(rewards, -limit, limit)
