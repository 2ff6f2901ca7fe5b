"""Checks that an env has what hindsight needs, before a run starts."""

from typing import Any

import numpy as np

from headrace.actors.envs.lookup import EnvLookupError
from headrace.actors.hindsight.goal_functions import REWARD, find_method
from headrace.core.specs import ACHIEVED_GOAL, DESIRED_GOAL, LeafSpec, Specs


def check_goal_env(env: Any, specs: Specs) -> None:
    """Raises `EnvLookupError` unless the env has two goals of one kind, and can compute the reward of any pair."""
    if specs.agents:
        raise EnvLookupError("is for a single agent, and cannot be used with a PettingZoo env.", "hindsight")
    leaves = {leaf.path: leaf for leaf in specs.leaves}
    if (ACHIEVED_GOAL,) not in leaves or (DESIRED_GOAL,) not in leaves:
        names = ", ".join(leaf.name for leaf in specs.leaves)
        found = f"has {names}" if specs.leaves[0].path else "is a single array"
        raise EnvLookupError(
            f"needs a Dict observation with one array each under {ACHIEVED_GOAL} and {DESIRED_GOAL}, and the env's "
            f"{found}.",
            "hindsight",
        )
    achieved = leaves[ACHIEVED_GOAL,]
    desired = leaves[DESIRED_GOAL,]
    has_same_elements = (achieved.shape, achieved.classes, achieved.starts) == (
        desired.shape,
        desired.classes,
        desired.starts,
    )
    if not has_same_elements or not np.can_cast(achieved.dtype, desired.dtype, "same_kind"):
        raise EnvLookupError(
            f"puts an achieved goal in place of the desired one, but {_in_words(achieved)} and {_in_words(desired)}. "
            "Give them the same space.",
            "hindsight",
        )
    if find_method(env, REWARD) is None:
        raise EnvLookupError(
            f"needs a method {REWARD}({ACHIEVED_GOAL}, {DESIRED_GOAL}, info) on the env or on one of its wrappers, "
            "and found none.",
            "hindsight",
        )


def _in_words(leaf: LeafSpec) -> str:
    categories = f" with {list(leaf.classes)} categories from {list(leaf.starts)}" if leaf.classes else ""
    return f"{leaf.name} is {leaf.dtype}{list(leaf.shape)}{categories}"
