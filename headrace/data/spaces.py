"""Infers the spaces that are not known beforehand from the data, and fits logged actions to their space."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from headrace.actors.record_checks import are_categories
from headrace.configs.schema.data import ReadingSettings
from headrace.core.specs import ActionSpec, LeafPath, LeafSpec, Specs
from headrace.errors import InputError

BOUND_TOLERANCE = 1e-5  # allows for rounding, as a fraction of half an action's range
MAX_INFERRED_CHOICES = 4096  # Integers that span more values are hardly meant as a discrete action.


class Spaces(NamedTuple):
    """Holds what is known of the spaces before the data is read. A field that is None is inferred."""

    leaves: tuple[LeafSpec, ...] | None = None
    action: ActionSpec | None = None
    mask: int | None = None
    extras: tuple[tuple[str, tuple[int, ...]], ...] = ()

    @classmethod
    def of(cls, specs: Specs) -> "Spaces":
        return cls(specs.leaves, specs.action, specs.mask, specs.extras)


class SpaceFinder:
    """Completes the spaces while the data is read. The first piece fixes the shapes, and all actions the bounds."""

    def __init__(self, known: Spaces, settings: ReadingSettings) -> None:
        self.known = known
        self._settings = settings
        self._action_shape: tuple[int, ...] | None = None
        self._low: np.ndarray | float = np.inf
        self._high: np.ndarray | float = -np.inf
        self._are_integers = True  # by their type
        self._are_whole = True  # by their values

    @property
    def lacks_shapes(self) -> bool:
        return self.known.leaves is None or (self.known.action is None and self._action_shape is None)

    def adopt(self, stated: Specs) -> None:
        """Takes the spaces that a source states, as a run and a Minari dataset do, for those that are still open."""
        if self.known.leaves is None:
            leaves = tuple(replace(leaf, chosen_axes=None) for leaf in stated.leaves)
            self.known = self.known._replace(leaves=leaves, mask=stated.mask)
        if self.known.action is None and self._action_shape is None:
            self.known = self.known._replace(action=stated.action)

    def see_shapes(self, observations: Mapping[LeafPath, np.ndarray], actions: np.ndarray, are_integers: bool) -> None:
        """Takes the shapes that are still open from a piece of the data, whose arrays have a row for each step."""
        if self.known.leaves is None:
            paths = sorted(observations, key=lambda path: [(isinstance(key, str), key) for key in path])
            self.known = self.known._replace(leaves=tuple(_leaf_for(path, observations[path]) for path in paths))
        if self.known.action is None and self._action_shape is None:
            self._action_shape = actions.shape[1:] or (1,)
            if self._settings.actions_normalized and not are_integers:
                size = math.prod(self._action_shape)
                action = ActionSpec(self._action_shape, "float32", low=(-1.0,) * size, high=(1.0,) * size)
                self.known = self.known._replace(action=action)

    def working_specs(self) -> Specs:
        """Returns the specs with which to read on. An action whose space is still open is a float without bounds."""
        assert self.known.leaves is not None
        action = self.known.action or ActionSpec(self._action_shape or (), "float32")
        return Specs(self.known.leaves, action, self.known.mask, self.known.extras)

    def fit_actions(self, actions: np.ndarray, are_integers: bool) -> tuple[np.ndarray, np.ndarray]:
        """Returns finite logged actions of [steps, elements] in the env's units, and whether each element is valid."""
        spec = self.known.action
        if spec is None:
            self._low = np.minimum(self._low, actions.min(axis=0, initial=np.inf))
            self._high = np.maximum(self._high, actions.max(axis=0, initial=-np.inf))
            self._are_integers &= are_integers
            self._are_whole &= bool((actions == np.rint(actions)).all())
            return actions, np.ones(actions.shape, bool)
        if spec.discrete:
            with np.errstate(invalid="ignore"):
                return actions, are_categories(actions, spec) & (actions == np.rint(actions))
        low, high = np.array([spec.low, spec.high], np.float32)
        if self._settings.actions_normalized:
            actions = (low + high) / 2 + actions * (high - low) / 2
        if self._settings.clip_actions:
            actions = np.clip(actions, low, high)
        tolerance = BOUND_TOLERANCE * spec.half_range
        return actions, (actions >= low - tolerance) & (actions <= high + tolerance)

    def specs(self) -> Specs:
        """Returns the specs once all the data has been seen."""
        specs = self.working_specs()
        if self.known.action:
            return specs
        shape = specs.action.shape
        low, high = (tuple(np.asarray(bound, np.float32).tolist()) for bound in (self._low, self._high))
        if not self._are_integers:
            return replace(specs, action=ActionSpec(shape, "float32", low=low, high=high))
        starts = tuple(map(int, low))
        classes = tuple(int(highest) - start + 1 for start, highest in zip(starts, high, strict=True))
        if math.prod(classes) > MAX_INFERRED_CHOICES:
            raise InputError(
                f"The actions are integers, so they count as discrete, but they span {math.prod(classes):,} choices. "
                "Give an action_space."
            )
        return replace(specs, action=ActionSpec(shape if len(classes) > 1 else (), "int64", classes, starts))

    def notes(self) -> list[str]:
        """Returns what the user should know about the action space, once all the data has been seen."""
        if self.known.action:
            return []
        notes = []
        if self._are_whole and not self._are_integers:
            notes.append(
                "The actions are whole numbers that are written as floats, so they count as continuous. If they are "
                "discrete, give an action_space."
            )
        if np.any(self._low == self._high):
            notes.append("An element of the action has one value throughout the data, and the policy will keep to it.")
        return notes


def allowed_values(spec: ActionSpec | LeafSpec, element: int) -> str:
    """Returns the range of one element of an action or of a categorical observation, in words."""
    if spec.classes:
        return f"the whole numbers from {spec.starts[element]} to {spec.starts[element] + spec.classes[element] - 1}"
    assert isinstance(spec, ActionSpec)
    return f"[{spec.low[element]:g}, {spec.high[element]:g}]"


def _leaf_for(path: LeafPath, values: np.ndarray) -> LeafSpec:
    """Returns the leaf for logged values. Images of bytes stay bytes, and all else is stored as float32."""
    if values.dtype == np.uint8 and values.ndim > 2:
        return LeafSpec(path, values.shape[1:], "uint8", scale=1 / 255)
    return LeafSpec(path, values.shape[1:] or (1,), "float32")
