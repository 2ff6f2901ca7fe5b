"""Gymnasium spaces to specs."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.core.specs import ActionSpec, LeafSpec, Specs, storage_dtype

MAX_ACTION_CHOICES = 4096  # for products of several discrete actions
# Bounds like float32's maximum are a way of saying "unbounded".
MAX_ACTION_BOUND = 1e18
MAX_WHOLE_ACTION = 2**24  # float32 holds every whole number below
_SUPPORTED = spaces.Dict | spaces.Tuple | spaces.Discrete | spaces.MultiDiscrete | spaces.Box | spaces.MultiBinary


class SpaceError(ValueError):
    """A space that Headrace cannot use. The message gives the remedy, unless adding `wrapper` to `env_wrappers` is."""

    def __init__(self, message: str, wrapper: str | dict[str, Any] | None = None) -> None:
        super().__init__(message)
        self.wrapper = wrapper


def specs_of(
    observation_space: Any, action_space: Any, mask_key: str | None, action_bound: float | None = None
) -> Specs:
    """Returns the specs of one env's spaces. `action_bound` limits each dimension of a Box of actions."""
    leaves = leaves_of(observation_space)
    action = action_spec_of(action_space, action_bound)
    return Specs(leaves, action, mask_among(leaves, action, mask_key))


def leaves_of(observation_space: Any) -> tuple[LeafSpec, ...]:
    """Returns the spec of each of an observation's arrays."""
    _check_dict_parts(observation_space)
    leaves = tuple(_leaves(observation_space, ()))
    if not leaves:
        raise SpaceError(f"its observation space {observation_space} holds no values. Give it at least one.")
    return leaves


def mask_among(leaves: tuple[LeafSpec, ...], action: ActionSpec, mask_key: str | None) -> int | None:
    """Returns the index of the leaf that says which actions are legal, if there is one."""
    mask = next((index for index, leaf in enumerate(leaves) if action.discrete and leaf.path == (mask_key,)), None)
    if mask is not None and math.prod(leaves[mask].shape) != action.size:
        raise SpaceError(
            f"{leaves[mask].name} has shape {leaves[mask].shape}, but there are {action.size} actions. Give it one "
            "entry for each, or set action_mask_key: null to treat it as an ordinary observation."
        )
    return mask


def _check_dict_parts(space: Any) -> None:
    """Raises `SpaceError` with a wrapper that drops them, if some of a Dict's parts have no fixed shape."""
    if not isinstance(space, spaces.Dict):
        return
    kept = [key for key, part in space.items() if isinstance(part, _SUPPORTED)]
    dropped = [key for key, part in space.items() if key not in kept and isinstance(part, spaces.Space)]
    if not kept or not dropped:
        return
    wrapper: str | dict[str, Any] = {"gymnasium.wrappers:FilterObservation": {"filter_keys": kept}}
    if type(space[dropped[0]]).__module__.startswith("minigrid.") and "image" in kept:
        wrapper = "minigrid.wrappers:ImgObsWrapper"
    problem = f"obs[{dropped[0]!r}] is a {type(space[dropped[0]]).__name__} space, which has no fixed shape."
    raise SpaceError(f"{problem} Encode it with an ObservationWrapper, or train without it.", wrapper)


def _leaves(space: Any, path: tuple[str | int, ...]) -> Iterator[LeafSpec]:
    if isinstance(space, spaces.Dict):
        for key in sorted(space.spaces, key=str):
            if not isinstance(key, str | int):
                raise SpaceError(f"its observation has the key {key!r}. Use strings as the keys of a Dict.")
            yield from _leaves(space[key], (*path, key))
    elif isinstance(space, spaces.Tuple):
        for index, part in enumerate(space.spaces):
            yield from _leaves(part, (*path, index))
    elif isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        yield LeafSpec(path, _shape(space), storage_dtype(space.dtype), *_categories(space))
    elif isinstance(space, spaces.Box | spaces.MultiBinary):
        if math.prod(space.shape):
            highest = int(space.high.max()) if isinstance(space, spaces.Box) and space.dtype == np.uint8 else 1
            narrowed = space.dtype == np.float64
            yield LeafSpec(
                path, _shape(space), storage_dtype(space.dtype), scale=1 / max(highest, 1), narrowed=bool(narrowed)
            )
    else:
        _refuse_foreign(space)
        raise SpaceError(
            f"{LeafSpec(path, (), '').name} is a {type(space).__name__} space, which has no fixed shape. Turn it "
            "into a Box, Discrete, MultiDiscrete or MultiBinary with an ObservationWrapper."
        )


def action_spec_of(space: Any, bound: float | None) -> ActionSpec:
    """Returns the spec of an action space. `bound` limits each dimension of a Box."""
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        spec = ActionSpec(_shape(space), np.dtype(space.dtype).name, *_categories(space))
        if len(spec.classes) > 1 and spec.size > MAX_ACTION_CHOICES:
            raise SpaceError(
                f"its {type(space).__name__} action space has {spec.size:,} combinations, and at most "
                f"{MAX_ACTION_CHOICES:,} can be learned. List the useful ones with an ActionWrapper, or use a Box."
            )
        return spec
    if not isinstance(space, spaces.Box):
        _refuse_foreign(space)
        raise SpaceError(
            f"its action space is a {type(space).__name__}. Turn it into a Discrete or a Box with an ActionWrapper."
        )
    low, high = (tuple(map(float, limit.ravel())) for limit in (space.low, space.high))
    if bound is not None:
        if space.dtype.kind != "f":
            bound = float(math.floor(bound))
        low, high = tuple(max(value, -bound) for value in low), tuple(min(value, bound) for value in high)
        if any(lowest > highest for lowest, highest in zip(low, high, strict=True)):
            raise SpaceError(f"its action space {space} has no values within action_bound, {bound:g}. Raise that.")
    largest = float(np.finfo(space.dtype).max) if space.dtype.kind == "f" else MAX_WHOLE_ACTION
    if not low or max(map(abs, low + high)) >= min(MAX_ACTION_BOUND, largest) or not (bound or space.is_bounded()):
        raise SpaceError(
            f"its action space {space} is unbounded. Give every dimension a finite low and high, or set action_bound, "
            "as in: --set action_bound=1"
        )
    return ActionSpec(_shape(space), space.dtype.name, low=low, high=high)


def _refuse_foreign(space: Any) -> None:
    if not isinstance(space, spaces.Space):
        name = f"{type(space).__module__}.{type(space).__name__}"
        raise SpaceError(f"it has a space of type {name}. Use gymnasium.spaces; Shimmy converts envs of the old Gym.")


def _shape(space: Any) -> tuple[int, ...]:
    return tuple(map(int, space.shape))


def _categories(space: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if isinstance(space, spaces.MultiBinary):
        return (2,) * math.prod(space.shape), (0,) * math.prod(space.shape)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    classes, starts = tuple(np.ravel(counts).tolist()), tuple(np.ravel(space.start).tolist())
    if any(abs(start) + count >= 2**31 for count, start in zip(classes, starts, strict=True)):
        raise SpaceError(f"its space {space} has values beyond 32 bits. Number them from 0 with a wrapper.")
    return classes, starts
