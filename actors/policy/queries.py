"""Answers what a user asks of a trained policy: actions for a batch of any size, sampled actions and Q-values."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from headrace.actors.policy.acting import observation_of, policy_output
from headrace.actors.policy.inference import Inference
from headrace.configs.schema.common import Settings
from headrace.core.imports import sparing_the_gpu
from headrace.core.specs import Specs
from headrace.errors import InputError
from headrace.learner.algorithms.base import build_algorithm
from headrace.learner.algorithms.discrete_actions import legal_actions
from headrace.learner.batches import Normaliser
from headrace.learner.compiling import cpu_convolution_options
from headrace.learner.devices import inference_device
from headrace.learner.networks.encoders import blank_observation
from headrace.learner.networks.recurrent import UnsupportedMemory, with_next_state
from headrace.learner.trees import from_arrays
from headrace.learner.types import Observation, PRNGKey, PyTree

Arrays = dict[str, np.ndarray]  # named as in a checkpoint's files


class PolicyQueries:
    """Holds a policy's weights and its critics, and runs them on the CPU.

    An observation has one array of [batch, frame stack, ...] for each leaf, and then the carry if the policy is
    recurrent. Actions are in the agent's units.
    """

    @sparing_the_gpu()
    def __init__(self, settings: Settings, specs: Specs) -> None:
        """Builds the networks. They have no weights until `load` is called."""
        self.settings = settings
        self.specs = specs
        self.inference = Inference(settings, specs)  # the fastest way to one greedy action
        self.arrays: Arrays = {}
        self._algorithm: Any = build_algorithm(settings, specs)
        self._critics_field: str | None = getattr(self._algorithm, "critics_field", None)
        self._critic_arrays: Arrays = {}
        self._why_no_values = ""
        self._reward_scale = 1.0  # what the learner's rewards were divided by
        self._normaliser: np.ndarray | None = None
        self._device = inference_device()

    def load(self, arrays: Arrays, normaliser: np.ndarray | None, read_learner: Callable[[], Arrays]) -> None:
        """Loads the policy's arrays, and the critics' if the algorithm has any.

        `read_learner` returns the learner's whole state, and is called only for the reward scale, and for critics
        that are not among `arrays`. Acting needs neither, so an `InputError` is kept until Q-values are asked for.
        """
        self.inference.load_arrays(arrays)
        self.inference.load_normaliser(normaliser)
        self.arrays = arrays
        self._normaliser = normaliser
        for derived in ("_weights", "_critics"):
            self.__dict__.pop(derived, None)
        self._why_no_values = ""
        self._critic_arrays = _under(self._critics_field, arrays) if self._critics_field else {}
        if not (self.settings.scale_rewards or (self._critics_field and not self._critic_arrays)):
            return
        try:
            learner = read_learner()
        except InputError as error:
            self._why_no_values = str(error)
            return
        self._reward_scale = float(learner.get("reward_scale", 1.0))
        if self._critics_field:
            self._critic_arrays = _under(f"algorithm/{self._critics_field}", learner)

    def actions(self, obs: Sequence[np.ndarray], key: np.ndarray | None) -> np.ndarray:
        """Returns `policy_output`, with actions that are sampled with the key, or greedy without a key."""
        batch_size = len(obs[0])
        padded_obs = tuple(_padded_to_power_of_two(frames) for frames in obs)
        return np.asarray(self._act(self._weights, self._normaliser, padded_obs, key))[:batch_size]

    def check_has_values(self) -> None:
        """Raises an `InputError` that says why there are no Q-values, if there are none."""
        if not hasattr(self._algorithm, "action_values"):
            raise InputError(
                f"{self.settings.run} gives no Q-values, since it has no method action_values(weights, obs, action). "
                'If it has a critic, add that method as "Your own algorithm" in the manual says, and load it again.'
            )
        if self._why_no_values:
            raise InputError(self._why_no_values)
        if self._has_critics and self._why_no_critic_state:
            raise InputError(f"{self.settings.run} gives no Q-values: {self._why_no_critic_state}.")

    def values(self, obs: Sequence[np.ndarray], actions: np.ndarray | None) -> np.ndarray:
        """Returns the Q-values of continuous actions, [batch], or of all discrete ones, with -inf for illegal ones."""
        self.check_has_values()
        weights = self._critics if self._critics_field else self._weights
        return self._reward_scale * np.array(self._action_values(weights, self._normaliser, tuple(obs), actions))

    @property
    def has_critic_state(self) -> bool:
        """Whether a recurrent policy's Q-values need the state of other networks, which `next_critic_state` gives."""
        return self._has_critics and not self._why_no_critic_state

    def next_critic_state(self, obs: Sequence[np.ndarray]) -> np.ndarray:
        """Returns the recurrent state that the critics move to on this observation, whose carry is their own."""
        return np.asarray(self._next_critic_state(self._critics, self._normaliser, tuple(obs)))

    @property
    def _has_critics(self) -> bool:
        """Whether Q-values come from networks other than the policy's, and those are loaded."""
        return bool(self._critic_arrays) and hasattr(self._algorithm, "action_values")

    @cached_property
    def _why_no_critic_state(self) -> str:
        """Why the recurrent critics of a user's algorithm cannot follow an episode, or else an empty string."""
        if not (self.specs.memory and self.settings.own_code):
            return ""
        obs = jax.eval_shape(lambda: blank_observation(self.specs, self.settings.frame_stack))
        try:
            jax.eval_shape(self._critic_state, self._critics, obs)
        except UnsupportedMemory as error:
            return str(error)
        return ""

    def _critic_state(self, critics: PyTree, obs: Observation) -> jax.Array:
        spec = self.specs.action
        any_action = None if spec.discrete else jnp.zeros((len(obs[0]), spec.size))
        _, state = with_next_state(self._algorithm.action_values, critics, obs, any_action)
        return state

    @cached_property
    def _next_critic_state(self) -> Callable[..., jax.Array]:
        def next_state(critics: PyTree, normaliser: Normaliser | None, inputs: Observation) -> jax.Array:
            return self._critic_state(critics, observation_of(inputs, normaliser, self.specs))

        return self._jit(next_state)

    @cached_property
    def _state_shapes(self) -> PyTree:
        return jax.eval_shape(self._algorithm.init, jax.ShapeDtypeStruct((2,), np.uint32))

    @cached_property
    def _weights(self) -> PyTree:
        shapes = jax.eval_shape(self._algorithm.weights, self._state_shapes)
        return jax.device_put(from_arrays(shapes, self.arrays), self._device)

    @cached_property
    def _critics(self) -> PyTree:
        field = self._critics_field
        assert field
        state = self._state_shapes
        shapes = state.get(field) if isinstance(state, dict) else getattr(state, field, None)
        if shapes is None:
            raise InputError(f"{self.settings.run} has critics_field = {field!r}, but its state has no such field.")
        return jax.device_put(from_arrays(shapes, self._critic_arrays), self._device)

    @cached_property
    def _act(self) -> Callable[..., jax.Array]:
        def act(weights: PyTree, normaliser: Normaliser | None, obs: Observation, key: PRNGKey | None) -> jax.Array:
            return policy_output(self._algorithm, weights, observation_of(obs, normaliser, self.specs), key, self.specs)

        return self._jit(act)

    @cached_property
    def _action_values(self) -> Callable[..., jax.Array]:
        spec = self.specs.action

        def action_values(
            weights: PyTree, normaliser: Normaliser | None, obs: Observation, actions: jax.Array | None
        ) -> jax.Array:
            values = self._algorithm.action_values(weights, observation_of(obs, normaliser, self.specs), actions)
            expected = (len(obs[0]), spec.size) if spec.discrete else (len(obs[0]),)
            if values.shape != expected:
                raise InputError(f"{self.settings.run}: action_values returns shape {values.shape}, not {expected}.")
            return jnp.where(legal_actions(obs, self.specs), values, -jnp.inf) if spec.discrete else values

        return self._jit(action_values)

    def _jit(self, function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
        has_images = any(leaf.image_axes for leaf in self.specs.leaves)
        return jax.jit(function, compiler_options=cpu_convolution_options() if has_images else None)


def _under(path: str, arrays: Arrays) -> Arrays:
    """Returns the arrays at or below a path in their tree, named from there on."""
    prefix = f"{path}/"
    below = {name: array for name, array in arrays.items() if name == path or name.startswith(prefix)}
    return {name[len(prefix) :]: array for name, array in below.items()}


def _padded_to_power_of_two(frames: np.ndarray) -> np.ndarray:
    """Pads a batch with zeros, so that batches of ever new sizes need only a few compilations."""
    size = 1 << max(len(frames) - 1, 0).bit_length()
    if size == len(frames):
        return frames
    return np.concatenate([frames, np.zeros((size - len(frames), *frames.shape[1:]), frames.dtype)])
