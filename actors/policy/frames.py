"""Turns raw observations into the policy's input. Env runners and saved policies both use this code.

A leaf is one array of an observation: the whole of a Box, or one entry of a Dict or Tuple.
"""

from collections.abc import Sequence

import numpy as np

from headrace.core.specs import LeafSpec
from headrace.errors import short_repr

EnvSelection = slice | np.ndarray  # Selects some of a runner's envs, as a slice or a bool mask.


class ObservationError(ValueError):
    """An observation does not fit the observation space."""


def read_leaf(leaf: LeafSpec, observation: object) -> np.ndarray:
    """Returns one leaf of a raw observation, or raises `ObservationError` if it does not fit its space.

    Axes of length 1 may be missing or extra. Nothing is broadcast.
    """
    try:
        value = np.asarray(leaf.pick(observation))
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ObservationError(f"cannot read {leaf.name} from {short_repr(observation)}: {error!r}") from None
    if value.dtype != leaf.numpy_dtype:
        check_fits_dtype(leaf, value)
    if value.shape == leaf.shape:
        return value
    if value.squeeze().shape != tuple(length for length in leaf.shape if length != 1):
        raise ObservationError(f"{leaf.name} has shape {value.shape}, but its space has shape {leaf.shape}")
    return value.reshape(leaf.shape)


def check_fits_dtype(leaf: LeafSpec, values: np.ndarray) -> None:
    """Raises `ObservationError` if the leaf's dtype would change a value, as uint8 would change 0.5 or 300."""
    if values.dtype.kind not in "biuf":
        raise ObservationError(f"{leaf.name} must be numbers, not {short_repr(values.tolist())}")
    if leaf.numpy_dtype.kind != "f" and values.dtype != leaf.numpy_dtype:
        with np.errstate(invalid="ignore"):
            changed = values[values.astype(leaf.dtype) != values]
        if changed.size:
            raise ObservationError(
                f"{leaf.name} holds {changed[0]}, which its space's dtype, {leaf.dtype}, cannot represent"
            )


class FrameStack:
    """Keeps each env's latest observations, oldest first.

    `arrays` has one array of [envs, stack, ...] for each leaf. They are updated in place.
    """

    def __init__(self, leaves: Sequence[LeafSpec], envs: int, stack: int) -> None:
        self.arrays = [np.zeros((envs, stack, *leaf.shape), leaf.device_dtype) for leaf in leaves]
        self._stack = stack

    def start(self, envs: EnvSelection, leaves: Sequence[np.ndarray]) -> None:
        """Fills the whole stack of each of these envs with its episode's first observation."""
        for array, values in zip(self.arrays, leaves, strict=True):
            array[envs] = values[:, None]

    def push(self, envs: EnvSelection, leaves: Sequence[np.ndarray]) -> None:
        """Adds an observation to the stack of each of these envs, and drops the oldest."""
        for array, values in zip(self.arrays, leaves, strict=True):
            if self._stack > 1:
                array[envs, :-1] = array[envs, 1:]
            array[envs, -1] = values
