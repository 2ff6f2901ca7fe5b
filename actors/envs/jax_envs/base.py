"""Defines `JaxEnv`, which is one env as two pure functions, with a time limit and without an automatic reset."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from headrace.actors.envs.types import Space
from headrace.learner.types import PRNGKey, PyTree

KEY_SHAPE = jax.ShapeDtypeStruct((2,), np.uint32)
_MAX_STEPS_TO_SETTLE = 16


class Transition(NamedTuple):
    """The result of one step. If the episode has ended, `state` and `obs` are its last ones."""

    state: PyTree
    obs: PyTree
    reward: Any
    terminated: Any
    truncated: Any
    info: Mapping[str, Any]


class EnvState(NamedTuple):
    """The library's own state, and the number of steps in the episode so far."""

    inner: PyTree
    steps: jax.Array


class JaxEnv(ABC):
    """One env. A subclass calls its library's raw functions, and this class counts the steps up to `time_limit`."""

    observation_space: Space
    action_space: Space
    time_limit: int | None
    render_fps: int | None = None  # It stays None unless the env can `render`.

    def reset(self, key: PRNGKey) -> tuple[EnvState, PyTree]:
        """Returns the first state and observation of a new episode."""
        inner, obs = self._reset(key)
        return EnvState(self._in_stable_form(inner), jnp.zeros((), jnp.int32)), obs

    def step(self, key: PRNGKey, state: EnvState, action: jax.Array) -> Transition:
        """Makes one step with an action in the env's units. Of the `info`, it keeps the arrays of numbers."""
        steps = state.steps + 1
        at_limit = jnp.asarray(False) if self.time_limit is None else steps >= self.time_limit
        raw = self._step(key, state.inner, action, at_limit)
        return Transition(
            state=EnvState(self._in_stable_form(raw.state), steps),
            obs=raw.obs,
            reward=_scalar(raw.reward, "reward", np.float32),
            terminated=_scalar(raw.terminated, "done flag", bool),
            truncated=_scalar(raw.truncated, "done flag", bool) | at_limit,
            info={name: jnp.asarray(value) for name, value in raw.info.items() if _is_numeric(name, value)},
        )

    def render(self, state: EnvState) -> np.ndarray:
        """Returns an RGB image of the state."""
        raise NotImplementedError

    def close(self) -> None:  # noqa: B027
        """Frees what `render` has used."""

    @property
    def action_shape(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of an action, for tracing."""
        dtype = jax.dtypes.canonicalize_dtype(self.action_space.dtype)
        return jax.ShapeDtypeStruct(self.action_space.shape, dtype)

    @abstractmethod
    def _reset(self, key: PRNGKey) -> tuple[PyTree, PyTree]:
        """Returns the library's first state and observation."""

    @abstractmethod
    def _step(self, key: PRNGKey, state: PyTree, action: jax.Array, at_limit: jax.Array) -> Transition:
        """Steps the library's state. `at_limit` says that the time limit ends the episode with this step."""

    def _in_stable_form(self, inner: PyTree) -> PyTree:
        """Returns the state in the dtypes and shapes that steps give it, since a compiled loop cannot change them."""

        def cast(value: Any, like: jax.ShapeDtypeStruct) -> Any:
            is_key = jnp.issubdtype(like.dtype, jax.dtypes.prng_key)
            return value if is_key else jnp.broadcast_to(jnp.asarray(value, like.dtype), like.shape)

        return jax.tree.map(cast, inner, self._stable_state_shapes)

    @cached_property
    def _stable_state_shapes(self) -> PyTree:
        """The dtypes and shapes of a state that further steps do not change.

        That may take several steps. If a position and a speed both start as the int 0, the first step makes a float
        of the speed, and only the second of the position.
        """

        def stepped(key: PRNGKey, inner: PyTree, action: jax.Array) -> PyTree:
            return self._step(key, inner, action, jnp.asarray(False)).state

        shapes = jax.eval_shape(lambda key: self._reset(key)[0], KEY_SHAPE)
        for _ in range(_MAX_STEPS_TO_SETTLE):
            later = jax.tree.map(_form_after, shapes, jax.eval_shape(stepped, KEY_SHAPE, shapes, self.action_shape))
            if jax.tree.leaves(later) == jax.tree.leaves(shapes):
                return later
            shapes = later
        raise ValueError("each step changes the shapes or dtypes of the env's state, which must stay fixed.")


def _form_after(before: jax.ShapeDtypeStruct, after: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """Returns the shape and dtype that a step gives an array of the state, except that a float stays one."""
    loses_fractions = jnp.issubdtype(before.dtype, jnp.floating) and not jnp.issubdtype(after.dtype, jnp.inexact)
    return jax.ShapeDtypeStruct(after.shape, before.dtype if loses_fractions else after.dtype)


def _scalar(value: Any, what: str, dtype: type) -> jax.Array:
    array = jnp.asarray(value)
    if array.size != 1:
        raise ValueError(f"step gave a {what} of shape {array.shape}. Give Headrace one env, which it batches itself.")
    return array.reshape(()).astype(dtype)


def _is_numeric(name: object, value: object) -> bool:
    if not isinstance(name, str) or not isinstance(value, jax.Array | np.ndarray | np.generic | int | float):
        return False
    dtype = jnp.asarray(value).dtype
    return any(jnp.issubdtype(dtype, kind) for kind in (jnp.bool_, jnp.integer, jnp.floating))
