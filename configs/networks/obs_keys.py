"""Finds the parts of a Dict observation that `actor_obs_keys` or `critic_obs_keys` lets a network see."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from headrace.core.specs import LeafSpec, Specs


# Keys of a Dict observation, with dots between nested ones. None stands for the whole observation.
ObsKeys = Sequence[str] | None


def keys_leading_to(leaf: "LeafSpec") -> list[str]:
    """Returns the keys that choose a leaf: `arm` and `arm.joints` for obs["arm"]["joints"]."""
    return [".".join(map(str, leaf.path[: depth + 1])) for depth in range(len(leaf.path))]


def is_seen(leaf: "LeafSpec", keys: ObsKeys) -> bool:
    """Returns whether a network with these keys sees the leaf."""
    return keys is None or any(key in keys for key in keys_leading_to(leaf))


def seen_leaves(specs: "Specs", keys: ObsKeys) -> list[int]:
    """Returns the indices of the leaves that a network with these keys sees."""
    return [index for index, leaf in enumerate(specs.leaves) if is_seen(leaf, keys)]


def seen_specs(specs: "Specs", keys: ObsKeys) -> "Specs":
    """Returns the specs as they would be if the observation held only what these keys choose."""
    seen = seen_leaves(specs, keys)
    mask = seen.index(specs.mask) if specs.mask in seen else None
    return replace(specs, leaves=tuple(specs.leaves[index] for index in seen), mask=mask)
