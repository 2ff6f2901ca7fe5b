"""Checks the observations and actions that a user gives to a trained policy, and turns them into its input."""

import math
from collections.abc import Collection
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from headrace.actors.policy.frames import FrameStack, ObservationError, check_fits_dtype, read_leaf
from headrace.core.specs import ActionSpec, LeafSpec, Specs
from headrace.errors import InputError

# A continuous action may exceed its bounds by this fraction of their size, as it can after rounding.
BOUNDS_TOLERANCE = 1e-5


class Episode:
    """Keeps the frame stack of the one episode that a policy is playing.

    The actor and the critics may each see only some leaves. Those that an observation lacks are stacked as zeros.
    """

    def __init__(self, specs: Specs, stack: int, actor_leaves: Collection[int], critic_leaves: Collection[int]) -> None:
        self._specs = specs
        self._stack = stack
        self._actor_leaves = actor_leaves
        self._critic_leaves = critic_leaves
        # What only the critics see matters later only while it stays in the stack, or in their memory.
        self._steps_kept = math.inf if specs.memory else stack
        self._also_kept = set(critic_leaves) - set(actor_leaves) if self._steps_kept > 1 else set()
        self._frames = FrameStack(specs.leaves, 1, stack)
        self._steps = 0
        self._last_obs: object = None
        self._gaps: dict[int, int] = {}  # by leaf, the latest step whose observation lacked it

    def reset(self) -> None:
        self._steps = 0
        self._gaps.clear()

    def add(self, obs: Any) -> list[np.ndarray]:
        """Adds the episode's next observation, and returns the stack, with a batch axis."""
        leaves = self._read(obs, self._actor_leaves)
        for index in self._also_kept:
            try:
                leaves[index] = read_leaf(self._specs.leaves[index], obs)[None]
            except ObservationError:
                self._gaps[index] = self._steps
        self._add_to(self._frames, leaves)
        self._steps += 1
        self._last_obs = obs
        return self._frames.arrays

    def was_added(self, obs: Any) -> bool:
        """Tells whether this is the very object that was added last, unchanged. Any other is the next observation."""
        return self._steps > 0 and obs is self._last_obs and self._are_newest(self._read(obs, self._critic_leaves))

    def for_critics(self, obs: Any) -> list[np.ndarray]:
        """Returns the stack that ends with this observation, and leaves the episode as it is."""
        leaves = self._read(obs, self._critic_leaves)
        was_added = self.was_added(obs)
        newest_step = self._steps - 1 if was_added else self._steps
        for index, step in self._gaps.items():
            if newest_step - step < self._steps_kept:
                name = self._specs.leaves[index].name
                raise InputError(f"the critics see {name} in earlier steps too, so act() must get it too.")
        if was_added:
            return self._frames.arrays
        frames = deepcopy(self._frames)
        self._add_to(frames, leaves)
        return frames.arrays

    def _read(self, obs: Any, needed: Collection[int]) -> list[np.ndarray]:
        leaves = self._specs.leaves
        try:
            return [
                read_leaf(leaf, obs)[None] if index in needed else np.zeros((1, *leaf.shape), leaf.dtype)
                for index, leaf in enumerate(leaves)
            ]
        except ObservationError as error:
            if not self._specs.agents:
                raise
            entries = ", ".join(dict.fromkeys(repr(leaf.path[0]) for leaf in leaves if leaf.path))
            form = f", with the entries {entries}" if entries else ""
            raise ObservationError(f"{error}. A shared policy takes the observation of one agent{form}.") from None

    def _add_to(self, frames: FrameStack, leaves: list[np.ndarray]) -> None:
        all_envs = slice(None)  # the frame stack is for a batch of one env
        if self._steps:
            frames.push(all_envs, leaves)
        else:
            frames.start(all_envs, leaves)

    def _are_newest(self, leaves: list[np.ndarray]) -> bool:
        """Tells whether the stack ends with these values. An env may reuse one array for all its observations."""
        stacks = self._frames.arrays
        return all(
            np.array_equal(stacks[index][:, -1], leaves[index].astype(stacks[index].dtype))
            for index in self._critic_leaves
        )


class Batch(NamedTuple):
    """A batch of observations, as the networks take it."""

    stacks: list[np.ndarray]  # for each leaf, [batch, frame stack, ...]
    repeats_frames: bool  # whether a stack had to be filled with copies of a single observation


def read_batch(specs: Specs, stack: int, needed: Collection[int], observations: Any) -> Batch:
    """Reads observations that have a leading batch axis, or a list of them. Leaves that are not needed become zeros.

    With a frame stack, each is a whole stack, or else a single observation that stands at the start of an episode.
    """
    given = {index: _read_frames(specs.leaves[index], stack, observations) for index in needed}
    sizes = {specs.leaves[index].name: len(frames) for index, frames in given.items()}
    if len(set(sizes.values())) > 1:
        raise ObservationError(f"the parts of the batch differ in length: {sizes}")
    batch_size = next(iter(sizes.values()))
    stacks = FrameStack(specs.leaves, batch_size, stack).arrays
    for index, frames in given.items():
        stacks[index][...] = frames
    return Batch(stacks, repeats_frames=any(frames.shape[1] < stack for frames in given.values()))


def _read_frames(leaf: LeafSpec, stack: int, observations: Any) -> np.ndarray:
    """Returns one leaf of a batch, as [batch, stack, ...] if stacks were given and otherwise as [batch, 1, ...]."""
    try:
        if isinstance(observations, list):
            values = np.array([leaf.pick(obs) for obs in observations])
        else:
            values = np.asarray(leaf.pick(observations))
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise ObservationError(f"cannot read {leaf.name} from the batch: {error!r}") from None
    if values.shape == (0,):
        return np.zeros((0, stack, *leaf.shape), leaf.dtype)
    shapes = [leaf.shape, (stack, *leaf.shape)] if stack > 1 else [leaf.shape]
    for shape in shapes:
        if values.ndim and _without_ones(values.shape[1:]) == _without_ones(shape):
            frames = values.reshape(len(values), 1 if shape == leaf.shape else stack, *leaf.shape)
            check_fits_dtype(leaf, frames)
            return frames
    expected = " or ".join(f"[{', '.join(map(str, ('batch', *shape)))}]" for shape in shapes)
    raise ObservationError(f"{leaf.name} has shape {values.shape}, but a batch has shape {expected}")


def _without_ones(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(length for length in shape if length != 1)


def read_action(spec: ActionSpec, action: Any) -> np.ndarray:
    """Returns one of the env's actions in the agent's units, as a batch of one.

    Raises `InputError` if the action is not in the env's action space.
    """
    try:
        values = np.asarray(action, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"action must be numbers, not {action!r}.") from None
    if _without_ones(values.shape) != _without_ones(spec.shape):
        raise InputError(f"action has shape {values.shape}, but the action space has shape {spec.shape}.")
    values = values.reshape(1, -1)
    if spec.discrete:
        low = np.array(spec.starts)
        high = low + spec.classes - 1
        is_inside = (low <= values) & (values <= high) & (values == np.rint(values))
    else:
        low, high = np.array(spec.low), np.array(spec.high)
        margin = BOUNDS_TOLERANCE * np.maximum(np.abs(low), np.abs(high))
        is_inside = (low - margin <= values) & (values <= high + margin)
    if not is_inside.all():
        kind = "whole numbers" if spec.discrete else "numbers"
        bounds = f"{kind} from {low.tolist()} to {high.tolist()}"
        raise InputError(f"action is {values[0].tolist()}, but the env's actions are {bounds}.")
    return spec.from_env(values).astype(spec.stored_dtype)
