"""Gymnasium spaces to specs."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.specs import ActionSpec, LeafSpec, Specs, storage_dtype

MAX_ACTION_CHOICES = 4096  # for products of several discrete actions
# Bounds like float32's maximum are a way of saying "unbounded".
MAX_ACTION_BOUND = 1e18


class SpaceError(ValueError):
    """A space that Headrace cannot use. The message gives the remedy."""


def specs_of(observation_space: Any, action_space: Any) -> Specs:
    leaves = tuple(_leaves(observation_space, ()))
    if not leaves:
        raise SpaceError(f"its observation space {observation_space} holds no values. Give it at least one.")
    return Specs(leaves, _action(action_space))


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
            yield LeafSpec(path, _shape(space), storage_dtype(space.dtype))
    else:
        raise SpaceError(
            f"{LeafSpec(path, (), '').name} is a {type(space).__name__} space, which has no fixed shape. Turn it "
            "into a Box, Discrete, MultiDiscrete or MultiBinary with an ObservationWrapper."
        )


def _action(space: Any) -> ActionSpec:
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        spec = ActionSpec(_shape(space), np.dtype(space.dtype).name, *_categories(space))
        if len(spec.classes) > 1 and spec.size > MAX_ACTION_CHOICES:
            raise SpaceError(
                f"its {type(space).__name__} action space has {spec.size:,} combinations, and at most "
                f"{MAX_ACTION_CHOICES:,} can be learned. List the useful ones with an ActionWrapper, or use a Box."
            )
        return spec
    if not isinstance(space, spaces.Box):
        raise SpaceError(
            f"its action space is a {type(space).__name__}. Turn it into a Discrete or a Box with an ActionWrapper."
        )
    if space.dtype.kind != "f":
        raise SpaceError(f"its action space is a Box of {space.dtype}. Make it a MultiDiscrete, or a Box of floats.")
    low, high = (tuple(map(float, bound.ravel())) for bound in (space.low, space.high))
    if max(map(abs, low + high)) >= min(MAX_ACTION_BOUND, float(np.finfo(space.dtype).max)):
        raise SpaceError(f"its action space {space} is unbounded. Give every dimension a finite low and high.")
    return ActionSpec(_shape(space), space.dtype.name, low=low, high=high)


def _shape(space: Any) -> tuple[int, ...]:
    return tuple(map(int, space.shape))


def _categories(space: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    if isinstance(space, spaces.MultiBinary):
        return (2,) * math.prod(space.shape), (0,) * math.prod(space.shape)
    counts = space.n if isinstance(space, spaces.Discrete) else space.nvec
    return tuple(np.ravel(counts).tolist()), tuple(np.ravel(space.start).tolist())
