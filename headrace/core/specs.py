"""Describes an env's observations and actions, and the layout of a record in bytes. It needs only NumPy."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from enum import IntEnum
from functools import cached_property
from types import ModuleType
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from headrace.core.memory import MemorySpec

SMALLEST_IMAGE = 8  # pixels a side; smaller grids are flattened unless conv_filters is set
_PIXEL_DTYPES = ("uint8", "bool")

# The keys of a goal env's observation, and the field of a record that holds hindsight's goals.
ACHIEVED_GOAL = "achieved_goal"
DESIRED_GOAL = "desired_goal"
RELABELLED = "relabelled"

LeafPath = tuple[str | int, ...]  # The keys and indices that lead from an observation to one of its arrays.


def storage_dtype(dtype: DTypeLike) -> str:
    """Returns the dtype in which an array is stored. float64 becomes float32, or JAX would copy every batch."""
    name = np.dtype(dtype).name
    return "float32" if name == "float64" else name


@dataclass(frozen=True)
class LeafSpec:
    """Describes one array of an observation."""

    path: LeafPath  # empty for a bare array
    shape: tuple[int, ...]
    dtype: str
    classes: tuple[int, ...] = ()  # per element, when the elements are categories
    starts: tuple[int, ...] = ()  # per element, the first category
    scale: float = 1.0  # brings bytes into [0, 1]
    narrowed: bool = field(default=False, compare=False)  # the env gives float64, which is stored as float32
    # The axes of height and width that the config chose: () to flatten the leaf, or None to guess from the shape.
    # The choice belongs to the network, so leaves that differ only in it compare equal.
    chosen_axes: tuple[int, ...] | None = field(default=None, compare=False)

    @property
    def name(self) -> str:
        return "obs" + "".join(f"[{step!r}]" for step in self.path)

    @cached_property
    def numpy_dtype(self) -> np.dtype:
        return np.dtype(self.dtype)

    @property
    def device_dtype(self) -> str:
        """The dtype on the device. JAX would silently wrap 64-bit integers, so all but categories become floats."""
        if self.dtype in ("int64", "uint64"):
            return "int32" if self.classes else "float32"
        return self.dtype

    @property
    def image_axes(self) -> tuple[int, int] | None:
        """The axes of height and width, if this leaf is convolved. Its other axes are channels."""
        if self.chosen_axes is not None:
            return (self.chosen_axes[0], self.chosen_axes[1]) if self.chosen_axes else None
        axes = self.grid_axes()
        return axes if axes and self.is_large(axes) else None

    @property
    def holds_pixels(self) -> bool:
        return bool(self.image_axes) and self.dtype in _PIXEL_DTYPES

    def grid_axes(self, channels: str = "auto") -> tuple[int, int] | None:
        """Returns the axes of height and width, or None if this leaf is not a grid of any size.

        `channels` is `first`, `last` or `auto`. With `auto`, two equal neighbours among the last three axes are the
        grid. If there are none, the shorter end holds the channels.
        """
        rank = len(self.shape)
        if self.classes or rank < 2 or (rank == 2 and self.dtype not in _PIXEL_DTYPES):
            return None
        if rank == 2:
            return 0, 1
        if channels in ("first", "last"):
            channels_last = channels == "last"
        else:
            first, middle, last = self.shape[-3:]
            channels_last = first == middle or (middle != last and last <= first)
        return (rank - 3, rank - 2) if channels_last else (rank - 2, rank - 1)

    def is_large(self, axes: tuple[int, int]) -> bool:
        """Tells whether a grid along these axes is large enough to be convolved by default."""
        return min(self.shape[axis] for axis in axes) >= SMALLEST_IMAGE

    def pick(self, observation: Any) -> Any:
        """Returns this leaf's array from a nested observation."""
        for step in self.path:
            observation = observation[step]
        return observation


@dataclass(frozen=True)
class ActionSpec:
    """Describes the env's action, and converts between it and the agent's.

    The agent's action is one index if the space is discrete, and otherwise a vector in [-1, 1].
    """

    shape: tuple[int, ...]
    dtype: str
    classes: tuple[int, ...] = ()
    starts: tuple[int, ...] = ()
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()

    @property
    def discrete(self) -> bool:
        return bool(self.classes)

    @property
    def size(self) -> int:
        """The number of actions if the space is discrete, and otherwise the number of dimensions."""
        return math.prod(self.classes or self.shape)

    @property
    def stored_dtype(self) -> str:
        if self.discrete:
            return "int32"
        return "float32" if self.low else storage_dtype(self.dtype)

    @cached_property
    def _choices(self) -> np.ndarray:
        """The env's action for each of the agent's indices."""
        digits = np.stack(np.unravel_index(np.arange(self.size), self.classes), axis=-1)
        return (digits + self.starts).astype(self.dtype).reshape(-1, *self.shape)

    @cached_property
    def half_range(self) -> np.ndarray:
        """Half the width of the env's range in each dimension, which is what 1 in the agent's units stands for."""
        low, high = self._bounds
        return np.where(high > low, (high - low) / 2, 1.0).astype(np.float32)

    @cached_property
    def _bounds(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.low), np.array(self.high)

    def to_env(self, actions: Any, xp: ModuleType = np) -> Any:
        """Converts a batch of the agent's actions to the env's units. `xp` is `numpy` or `jax.numpy`."""
        if self.discrete:
            return xp.asarray(self._choices)[actions]
        low, high = self._bounds
        scaled = xp.clip(low + (actions + 1.0) * (high - low) / 2, low, high)
        if np.dtype(self.dtype).kind != "f":
            scaled = xp.rint(scaled)
        return scaled.astype(self.dtype).reshape(-1, *self.shape)

    def one_by_one(self, actions: np.ndarray) -> np.ndarray | list[Any]:
        """Returns a batch of the env's actions as items for `env.step`. They are copies, since it may change them."""
        if self.shape:
            return actions.copy()
        # Many envs test a discrete action's type, and Gymnasium checks Python's ints fastest.
        return actions.tolist() if self.discrete else [np.array(action) for action in actions]

    def from_env(self, actions: Any) -> Any:
        """Converts a batch of the env's actions to the agent's units. It takes NumPy and JAX arrays alike."""
        flat = actions.reshape(len(actions), -1)
        if self.discrete:
            strides = [math.prod(self.classes[i + 1 :]) for i in range(len(self.classes))]
            digits = flat - np.array(self.starts, np.int32)
            return (digits * np.array(strides, np.int32)).sum(axis=-1)
        low, high = self._bounds
        centre = ((low + high) / 2).astype(np.float32)
        return (flat - centre) / self.half_range


class StepType(IntEnum):
    """Says where in its episode a record is. All but START also carry the action and reward that led there."""

    START = 0
    STEP = 1
    TRUNCATED = 2
    TERMINATED = 3


# In a fragment, a start that follows a truncated step whose observation the env lost. A table stores it as a START.
START_AFTER_LOST_STEP = 4


@dataclass(frozen=True)
class Specs:
    """Describes an env to the rest of the system, in which an observation is a flat tuple of its leaves."""

    leaves: tuple[LeafSpec, ...]
    action: ActionSpec
    mask: int | None = None  # the leaf that says which actions are legal
    extras: tuple[tuple[str, tuple[int, ...]], ...] = ()  # the algorithm's own fields of a step: name and shape
    filter_pixels: bool = field(default=False, compare=False)  # a run's choice, like a leaf's `chosen_axes`
    # With hindsight, the number of goals stored with each step and of rewards with each goal. It too is a run's choice.
    relabelled_shape: tuple[int, ...] = field(default=(), compare=False)
    memory: MemorySpec | None = field(default=None, compare=False)  # set in a run whose policy is recurrent
    # The names of a multi-agent env's possible agents. A policy also fits a team of another size, so they may differ.
    agents: tuple[str, ...] = field(default=(), compare=False)

    @property
    def streams_per_env(self) -> int:
        """The most transitions that one env step gives. Each agent of a multi-agent env has a stream of records."""
        return max(1, len(self.agents))

    @cached_property
    def filtered(self) -> tuple[int, ...]:
        """The leaves that an observation filter normalises: never categories or the mask, and pixels on request."""
        return tuple(
            index
            for index, leaf in enumerate(self.leaves)
            if not (leaf.classes or index == self.mask or (leaf.holds_pixels and not self.filter_pixels))
        )

    @cached_property
    def obs_fields(self) -> tuple[str, ...]:
        """The name of each leaf's field in a record."""
        return tuple(f"obs{index}" for index in range(len(self.leaves)))

    @cached_property
    def extra_fields(self) -> dict[str, str]:
        """The name of each extra's field in a record, by the extra's own name."""
        return {name: f"extra{index}" for index, (name, _) in enumerate(self.extras)}

    @cached_property
    def record(self) -> np.dtype:
        """The dtype of a record, which is one observation with the action and reward that led to it.

        `kind` is its `StepType`, and `back` is the distance to the previous record of its episode.
        """
        header = [("reward", "float32"), ("back", "uint32"), ("kind", "uint8")]
        action = [("action", self.action.stored_dtype, self.action.shape)]
        obs = [(name, leaf.dtype, leaf.shape) for name, leaf in zip(self.obs_fields, self.leaves, strict=True)]
        extras = [(self.extra_fields[name], "float32", shape) for name, shape in self.extras]
        return np.dtype([*header, *action, *obs, *extras, *self._relabelled_fields()], align=True)

    @cached_property
    def goal_leaves(self) -> tuple[int, int]:
        """The indices of the leaves that hold a goal env's achieved goal and its desired goal."""
        paths = [leaf.path for leaf in self.leaves]
        return paths.index((ACHIEVED_GOAL,)), paths.index((DESIRED_GOAL,))

    @property
    def relabelled_bytes(self) -> int:
        """The size of hindsight's field in a record, or 0 if the run has none."""
        return self.record[RELABELLED].itemsize if self.relabelled_shape else 0

    def with_blank_goals(self, records: np.ndarray) -> np.ndarray:
        """Returns records that lack hindsight's field as records of these specs, without any relabelled goal."""
        if records.dtype == self.record:
            return records
        wider = np.zeros(len(records), self.record)
        for name in records.dtype.names or ():
            wider[name] = records[name]
        return wider

    def _relabelled_fields(self) -> list[tuple[str, np.dtype, tuple[int]]]:
        """Returns hindsight's field of a record, if the run has one.

        For each goal it has the reward of each step of the n-step window that begins with this record, the number of
        those steps, which is 0 if there is no goal, and whether the last of them is terminal.
        """
        if not self.relabelled_shape:
            return []
        num_goals, n_step = self.relabelled_shape
        leaf = self.leaves[self.goal_leaves[1]]
        window = [("reward", "float32", (n_step,)), ("steps", "uint8"), ("terminated", "bool")]
        return [(RELABELLED, np.dtype([("goal", leaf.dtype, leaf.shape), *window], align=True), (num_goals,))]

    def nest(self, arrays: Sequence[Any]) -> Any:
        """Puts leaves back into the dicts and tuples that they came from."""
        return _nest([(leaf.path, array) for leaf, array in zip(self.leaves, arrays, strict=True)])

    def to_json(self) -> dict[str, Any]:
        """Returns the specs as plain data, without the entries of features that the run does not use."""
        optional = ("agents", "memory", "relabelled_shape")
        return {name: value for name, value in asdict(self).items() if name not in optional or value}

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Specs":
        def with_tuples(fields: dict[str, Any]) -> dict[str, Any]:
            return {key: tuple(value) if isinstance(value, list) else value for key, value in fields.items()}

        leaves = tuple(LeafSpec(**with_tuples(leaf)) for leaf in data["leaves"])
        extras = tuple((name, tuple(shape)) for name, shape in data.get("extras", ()))  # format 1 has none
        action = ActionSpec(**with_tuples(data["action"]))
        specs = cls(leaves, action, mask=data["mask"], extras=extras, filter_pixels=data.get("filter_pixels", False))
        return replace(
            specs,
            relabelled_shape=tuple(data.get("relabelled_shape", ())),
            memory=MemorySpec(**data["memory"]) if "memory" in data else None,
            agents=tuple(data.get("agents", ())),
        )


def _nest(entries: list[tuple[LeafPath, Any]]) -> Any:
    """Builds nested dicts and tuples from arrays and their paths. Keys that count up from 0 make a tuple."""
    first_path, first_array = entries[0]
    if not first_path:
        return first_array
    groups: dict[str | int, list[tuple[LeafPath, Any]]] = {}
    for path, array in entries:
        groups.setdefault(path[0], []).append((path[1:], array))
    nested = {key: _nest(group) for key, group in groups.items()}
    return tuple(nested.values()) if list(nested) == list(range(len(nested))) else nested
