"""The acting loop for JAX envs, as one function for XLA to compile.

It is a scan over steps, written as a `lax.while_loop` so that their number can vary without another compilation.
Each turn first resets the envs whose episodes have ended, and then steps all envs. Both append records to columns of
a fixed size, in the order in which a `Recorder` would.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from headrace.actors.envs.infos import read_extra_field
from headrace.actors.envs.jax_envs.base import KEY_SHAPE, EnvState, JaxEnv
from headrace.actors.exploration import Draws, Exploration
from headrace.actors.memory import split_output
from headrace.actors.policy.frames import read_leaf
from headrace.actors.record_checks import clipped_rewards
from headrace.actors.scan.policy import PolicyInputs, TracedPolicy
from headrace.actors.scan.totals import Totals
from headrace.configs.schema.common import Settings
from headrace.core.specs import Specs, StepType
from headrace.learner.types import PyTree

# Envs are reset in batches of this fraction of them, so that a few ends do not cost a reset of every env.
RESET_BATCH_FRACTION = 1 / 16
# One call makes at most this many steps, and steps whose records take at most this many bytes.
MAX_CALL_STEPS = 512
MAX_CALL_BYTES = 4 << 20


class Columns(NamedTuple):
    """Records, with one array for each field. The start of an episode has only the first three."""

    env: Any
    kind: Any
    obs: tuple[Any, ...]
    action: Any
    reward: Any
    extras: tuple[Any, ...]
    state: Any  # In which a recurrent policy meets the observation. It is None unless the replay stores states.
    # The rest describes the episode so far. The runner reads it from each episode's last record.
    episode_return: Any
    episode_length: Any
    info: dict[str, Any]
    info_metrics: dict[str, Any]


class Carry(NamedTuple):
    """All that lasts from one call to the next. The arrays but `columns` have one entry for each env."""

    states: EnvState
    frames: tuple[Any, ...]  # The input of the policy: for each leaf, [envs, frame stack, ...].
    memory: Any  # A recurrent policy's own carry, as `headrace/core/memory.py` defines it, or None.
    ended: Any  # Whether the env must be reset before its next step.
    totals: Totals
    ou_state: Any
    columns: Columns  # Each call overwrites them. They are carried so that their memory is reused.
    num_records: Any


class ScanLoop:
    """Steps a batch of copies of one env with the policy. `run` is the function to compile."""

    def __init__(
        self,
        env: JaxEnv,
        policy: TracedPolicy,
        exploration: Exploration,
        settings: Settings,
        specs: Specs,
        keeps_whole_info: bool,
    ) -> None:
        """Without `keeps_whole_info`, only the single numbers of an `info` are recorded."""
        self._env = env
        self._policy = policy
        self._exploration = exploration
        self._specs = specs
        self._num_envs = settings.num_envs_per_env_runner
        self._frame_stack = settings.frame_stack
        self._clip_rewards = settings.clip_rewards
        self._stored_size = specs.memory.stored_size if specs.memory else 0
        self._reductions: Mapping[str, str] = settings.info_metrics or {}
        self._reset_batch = math.ceil(self._num_envs * RESET_BATCH_FRACTION)

        self._state_shapes, first_obs = jax.eval_shape(env.reset, KEY_SHAPE)
        transition = jax.eval_shape(env.step, KEY_SHAPE, self._state_shapes, env.action_shape)
        # The observations keep the env's dtypes, so that the runner can check that their values fit their spaces.
        first_leaves = self._checked_leaves(first_obs)
        later_leaves = self._checked_leaves(transition.obs)
        self._obs_dtypes = list(map(jnp.result_type, first_leaves, later_leaves))
        self._info_shapes = {key: like for key, like in transition.info.items() if keeps_whole_info or like.size == 1}

        record_bytes = sum(column.nbytes for column in jax.tree.leaves(self._blank_columns(1)))
        self.max_steps = max(1, min(MAX_CALL_STEPS, MAX_CALL_BYTES // (record_bytes * self._num_envs)))

    def first_carry(self) -> Carry:
        """Returns a carry in which every env waits for its first reset."""
        num_envs = self._num_envs

        def zeros(like: jax.ShapeDtypeStruct) -> Any:
            xp = jnp if jnp.issubdtype(like.dtype, jax.dtypes.prng_key) else np
            return xp.zeros((num_envs, *like.shape), like.dtype)

        frames = [
            np.zeros((num_envs, self._frame_stack, *leaf.shape), leaf.device_dtype) for leaf in self._specs.leaves
        ]
        memory = self._specs.memory
        return Carry(
            states=jax.tree.map(zeros, self._state_shapes),
            frames=tuple(frames),
            memory=memory and np.zeros((num_envs, memory.carry_size(self._specs.action)), np.float32),
            ended=np.ones(num_envs, bool),
            totals=Totals.zeros(num_envs, self._reductions),
            ou_state=self._exploration.ou_state.astype(np.float32),
            # Every step may follow a reset, and a batch of resets writes past its last record.
            columns=self._blank_columns(2 * self.max_steps * num_envs + self._reset_batch),
            num_records=np.int32(0),
        )

    def run(self, carry: Carry, inputs: PolicyInputs, draws: Draws, first_key: jax.Array, steps: jax.Array) -> Carry:
        """Makes `steps` steps, at most `max_steps`. The first `num_records` of the result's columns are new.

        A key is any two words, and keys that differ give independent streams. So keys are counted up from `first_key`,
        which is cheaper than splitting it: the first word counts their uses within a step, and the second the steps.
        """
        inputs = self._policy.unpacked(inputs)
        num_envs = self._num_envs

        def turn(t: jax.Array, carry: Carry) -> Carry:
            def keys(uses: Any) -> jax.Array:
                words = jnp.broadcast_arrays(jnp.asarray(uses, np.uint32), t.astype(np.uint32))
                return first_key + jnp.stack(words, axis=-1)

            def reset_some(carry: Carry) -> Carry:
                envs = self._next_to_reset(carry.ended)
                return self._reset(carry, envs, keys(num_envs + envs))

            carry = jax.lax.while_loop(lambda carry: carry.ended.any(), reset_some, carry)
            policy_key = keys(2 * num_envs + 1) if draws.policy_seed is None else jnp.full(2, draws.policy_seed[t])
            obs = carry.frames if carry.memory is None else (*carry.frames, carry.memory)
            policy_actions = self._policy.act(inputs, obs, policy_key)
            state = None
            if self._specs.memory:
                policy_actions, state = split_output(policy_actions, self._specs.action)
            mask = None if self._specs.mask is None else carry.frames[self._specs.mask][:, -1]
            actions, ou_state = self._exploration.explored(draws, t, policy_actions, mask, carry.ou_state, jnp)
            annotations = self._policy.annotate(inputs, obs, actions, keys(2 * num_envs + 2))
            return self._step(
                carry._replace(ou_state=ou_state), actions, state, annotations, keys(jnp.arange(num_envs))
            )

        return jax.lax.fori_loop(0, steps, turn, carry._replace(num_records=jnp.zeros((), np.int32)))

    def _next_to_reset(self, ended: jax.Array) -> jax.Array:
        """Returns the indices of the first envs that have ended. The batch is filled up with an index past the last."""
        has_ended, envs = jax.lax.top_k(ended.astype(np.float32), self._reset_batch)
        return jnp.where(has_ended > 0, envs, self._num_envs)

    def _reset(self, carry: Carry, envs: jax.Array, keys: jax.Array) -> Carry:
        """Starts a new episode in each of `envs`, and records its first observation."""

        def put(array: jax.Array, values: Any) -> jax.Array:
            return array.at[envs].set(values, mode="drop")

        states, obs = jax.vmap(self._env.reset)(keys)
        leaves = self._leaves(obs)
        frames = [put(stack, new[:, None].astype(stack.dtype)) for stack, new in zip(carry.frames, leaves, strict=True)]
        old = carry.columns
        starts = (envs, jnp.full(len(envs), StepType.START), leaves)
        env_column, kinds, obs_columns = _written((old.env, old.kind, old.obs), starts, carry.num_records)
        return carry._replace(
            states=jax.tree.map(put, carry.states, states),
            frames=tuple(frames),
            memory=None if carry.memory is None else put(carry.memory, 0),
            ended=put(carry.ended, False),
            columns=old._replace(env=env_column, kind=kinds, obs=obs_columns),
            num_records=carry.num_records + (envs < self._num_envs).sum(dtype=np.int32),
        )

    def _step(
        self, carry: Carry, actions: jax.Array, state: Any, annotations: Mapping[str, jax.Array], keys: jax.Array
    ) -> Carry:
        """Steps every env with its action, which is in the agent's units, and records the step.

        `state` is the one that a recurrent policy has moved to in choosing the actions.
        """
        env_actions = self._specs.action.to_env(actions, jnp)
        states, obs, rewards, terminated, truncated, info = jax.vmap(self._env.step)(keys, carry.states, env_actions)
        leaves = self._leaves(obs)
        ended = terminated | truncated
        totals = carry.totals.after_step(rewards, info, self._reductions)
        records = Columns(
            env=jnp.arange(self._num_envs),
            kind=jnp.where(terminated, StepType.TERMINATED, jnp.where(truncated, StepType.TRUNCATED, StepType.STEP)),
            obs=leaves,
            action=env_actions,
            reward=rewards,
            extras=self._extras(annotations, info),
            state=state if self._stored_size else None,
            episode_return=totals.returns,
            episode_length=states.steps,
            info={key: info[key] for key in self._info_shapes},
            info_metrics=totals.metrics(self._reductions),
        )
        frames = [
            jnp.concatenate([stack[:, 1:], new[:, None].astype(stack.dtype)], axis=1)
            for stack, new in zip(carry.frames, leaves, strict=True)
        ]
        if memory := self._specs.memory:
            clipped = clipped_rewards(rewards.astype(np.float32), self._clip_rewards, jnp)
            previous = memory.previous_inputs(self._specs.action, env_actions, clipped, jnp)
            carry = carry._replace(memory=jnp.concatenate([state, *previous], axis=1))
        return carry._replace(
            states=states,
            frames=tuple(frames),
            ended=ended,
            totals=jax.tree.map(lambda total: jnp.where(ended, 0, total), totals),
            columns=_written(carry.columns, records, carry.num_records),
            num_records=carry.num_records + self._num_envs,
        )

    def _leaves(self, obs: PyTree) -> tuple[jax.Array, ...]:
        """Returns each leaf of a batch of observations as [envs, ...], in the shape of its space."""
        return tuple(leaf.pick(obs).reshape(-1, *leaf.shape) for leaf in self._specs.leaves)

    def _checked_leaves(self, obs_shapes: PyTree) -> list[jax.ShapeDtypeStruct]:
        """Returns the shapes of an observation's leaves, or raises `ObservationError` if they are not its space's."""
        example = jax.tree.map(lambda like: np.zeros(like.shape, like.dtype), obs_shapes)
        for leaf in self._specs.leaves:
            read_leaf(leaf, example)
        return [leaf.pick(obs_shapes) for leaf in self._specs.leaves]

    def _extras(self, annotations: Mapping[str, jax.Array], info: Mapping[str, jax.Array]) -> tuple[jax.Array, ...]:
        """Returns the algorithm's extra fields, from its annotations or else from the envs' `info`."""
        example_info = {key: np.zeros(values.shape[1:]) for key, values in info.items()}
        extras = []
        for name, shape in self._specs.extras:
            if name not in annotations:
                read_extra_field(name, shape, example_info)  # This raises if it is missing, or has another shape.
            values = annotations[name] if name in annotations else info[name]
            extras.append(values.reshape(self._num_envs, *shape))
        return tuple(extras)

    def _blank_columns(self, length: int) -> Columns:
        def column(dtype: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
            return np.zeros((length, *shape), dtype)

        specs = self._specs
        return Columns(
            env=column(np.int32),
            kind=column(np.uint8),
            obs=tuple(column(dtype, leaf.shape) for dtype, leaf in zip(self._obs_dtypes, specs.leaves, strict=True)),
            action=column(specs.action.stored_dtype, specs.action.shape),
            reward=column(np.float32),
            extras=tuple(column(np.float32, shape) for _, shape in specs.extras),
            state=column(np.float32, (self._stored_size,)) if self._stored_size else None,
            episode_return=column(np.float32),
            episode_length=column(np.int32),
            info={key: column(like.dtype, like.shape) for key, like in self._info_shapes.items()},
            info_metrics={key: column(np.float32) for key in self._reductions},
        )


def _written(columns: PyTree, rows: PyTree, start: jax.Array) -> PyTree:
    """Returns the columns with these rows in place of theirs from `start` on."""

    def write(column: jax.Array, values: jax.Array) -> jax.Array:
        return jax.lax.dynamic_update_slice_in_dim(column, values.astype(column.dtype), start, axis=0)

    return jax.tree.map(write, columns, rows)
