"""Gives a network memory: it unrolls a recurrent cell over an episode's observations.

An algorithm need not know of it. With `model.use_lstm`, an observation has a `History` after its leaves, and `Encoder`
turns that into one row of features for each row of the batch. So the losses stay those of single transitions.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar, cast

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.module import InterceptorContext

from headrace.core.specs import Specs
from headrace.learner.types import Observation, PyTree

# It is added to the forget gate, so that an untrained LSTM keeps most of its state from step to step.
FORGET_BIAS = 1.0

Result = TypeVar("Result")


class UnsupportedMemory(ValueError):
    """The user's cell or algorithm does not fit the way in which a recurrent state is carried."""


class History(NamedTuple):
    """The steps that lead up to a batch's observations. Its arrays are [time, sequences, ...], oldest first."""

    obs: Observation
    previous: jax.Array  # The previous action and reward, as `MemorySpec.previous_inputs` gives them.
    state: jax.Array | None  # [sequences, values], before the first of these steps. None stands for zeros.
    # The last two are None when acting, where there is a single step.
    is_first: jax.Array | None = None  # Whether the observation begins an episode, and so clears the state.
    steps: jax.Array | None = None  # [sequences, rows of each]: the time of each row, counted after the burn-in.


# Maps [rows, ...] observations and previous inputs to the cell's arguments, and to features that go past the cell.
Embed: TypeAlias = Callable[[Observation, jax.Array], tuple[PyTree, list[jax.Array]]]


class LSTMCell(nn.RNNCellBase):
    """An LSTM (Hochreiter and Schmidhuber, 1997) whose input has been projected to its four gates already.

    That projection is then one large product before the loop over time, and not a small one in each of its turns.
    """

    features: int

    @nn.compact
    def __call__(self, carry: PyTree, projected: jax.Array) -> tuple[PyTree, jax.Array]:
        cell, hidden = carry
        recurrent = nn.Dense(4 * self.features, use_bias=False, kernel_init=nn.initializers.orthogonal())
        # Since sigmoid(x) = (1 + tanh(x / 2)) / 2, one tanh serves all four gates. On a CPU that halves a step's time.
        scales = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), self.features)
        biases = np.repeat(np.array([0, FORGET_BIAS, 0, 0], np.float32), self.features)
        squashed = jnp.tanh(scales * (projected + recurrent(hidden) + biases))
        input_gate, forget_gate, candidate, output_gate = jnp.split(squashed, 4, axis=-1)
        cell = 0.5 * ((1 + forget_gate) * cell + (1 + input_gate) * candidate)
        hidden = 0.5 * (1 + output_gate) * jnp.tanh(cell)
        return (cell, hidden), hidden

    @nn.nowrap
    def initialize_carry(self, rng: Any, input_shape: tuple[int, ...]) -> PyTree:
        zeros = jnp.zeros((input_shape[0], self.features))
        return zeros, zeros


class Memory(nn.Module):
    """Unrolls a cell over a `History`. Returns each row's features, and the flat state after the last step.

    The burn-in only brings the state up to date, and no gradient flows through it.
    """

    burn_in: int

    def __call__(self, cell: nn.RNNCellBase, embed: Embed, history: History) -> tuple[jax.Array, jax.Array]:
        if history.steps is None:
            inputs, bypass = embed(*jax.tree.map(lambda array: array[0], (history.obs, history.previous)))
            carry, outputs = cell(_carry_of(cell, history), *inputs)
            return _joined(outputs, bypass), _flat(carry)

        carry = _carry_of(cell, history)
        if self.burn_in:
            carry, _ = _unroll(cell, embed, carry, history, slice(None, self.burn_in))
            carry = jax.lax.stop_gradient(carry)
        carry, features = _unroll(cell, embed, carry, history, slice(self.burn_in, None))
        num_sequences = len(history.steps)
        rows = history.steps * num_sequences + np.arange(num_sequences)[:, None]
        return features[rows.ravel()], _flat(carry)


def with_history(leaves: Observation, history: History) -> Observation:
    """Returns an observation as a recurrent network takes it. Code that reads only leaves sees no difference."""
    return cast(Observation, (*leaves, history))


def with_carry(obs: Observation, carry: jax.Array, specs: Specs) -> Observation:
    """Returns a batch of observations with the history that a carry stands for, as a policy takes it when it acts."""
    assert specs.memory
    size = specs.memory.state_size
    history = History(tuple(leaf[None] for leaf in obs), carry[None, :, size:], carry[:, :size] if size else None)
    return with_history(obs, history)


def with_leaves(obs: Observation, indices: list[int]) -> Observation:
    """Returns an observation with only some of its leaves, in its history too if it has one."""
    leaves = tuple(obs[index] for index in indices)
    history: Any = obs[-1]
    if not isinstance(history, History):
        return leaves
    return with_history(leaves, history._replace(obs=with_leaves(history.obs, indices)))


def with_next_state(function: Callable[..., Result], *arguments: Any) -> tuple[Result, jax.Array]:
    """Calls a method of an algorithm, such as `act`, and also returns the state that its network ends in."""
    states = []

    def keep_state(call: Callable[..., Any], args: Any, kwargs: Any, context: InterceptorContext) -> Any:
        result = call(*args, **kwargs)
        if isinstance(context.module, Memory) and context.method_name == "__call__":
            states.append(result[1])
        return result

    with nn.intercept_methods(keep_state):
        result = function(*arguments)
    if len(states) != 1:
        raise UnsupportedMemory(
            f"with model.use_lstm, {function.__name__} must run exactly one Encoder, which holds the memory, and it "
            f"runs {len(states)}"
        )
    return result, states[0]


def _unroll(
    cell: nn.RNNCellBase, embed: Embed, carry: PyTree, history: History, times: slice
) -> tuple[PyTree, jax.Array]:
    """Returns the carry after these steps of the history, and their features as [time x sequences, features]."""
    assert history.is_first is not None
    is_first = history.is_first[times]
    as_rows = jax.tree.map(lambda array: jax.lax.collapse(array[times], 0, 2), (history.obs, history.previous))
    inputs, bypass = embed(*as_rows)
    inputs = jax.tree.map(lambda array: array.reshape(*is_first.shape, *array.shape[1:]), inputs)

    def step(cell: nn.RNNCellBase, carry: PyTree, now: tuple[PyTree, jax.Array]) -> tuple[PyTree, jax.Array]:
        step_inputs, starts = now
        carry = jax.tree.map(lambda part: jnp.where(jnp.expand_dims(starts, range(1, part.ndim)), 0, part), carry)
        return cell(carry, *step_inputs)

    scan = nn.scan(step, variable_broadcast=True, split_rngs={"params": False})
    carry, outputs = scan(cell, carry, (inputs, is_first))
    return carry, _joined(jax.lax.collapse(outputs, 0, 2), bypass)


def _carry_of(cell: nn.RNNCellBase, history: History) -> PyTree:
    """Returns the history's state in the form that the cell carries."""
    _, num_sequences, _, *obs_shape = history.obs[0].shape
    input_shape = (num_sequences, *(obs_shape or [1]))
    like, structure = jax.tree.flatten(jax.eval_shape(lambda: cell.initialize_carry(jax.random.key(0), input_shape)))
    if history.state is None:
        return jax.tree.unflatten(structure, [jnp.zeros(part.shape, part.dtype) for part in like])
    ends = np.cumsum([math.prod(part.shape[1:]) for part in like])
    if ends[-1] != history.state.shape[1]:
        raise UnsupportedMemory(
            f"the policy's recurrent state has {history.state.shape[1]} values, and another network's has {ends[-1]}. "
            "They must have one size, so give all networks the same cell, under model.custom_model"
        )
    parts = zip(jnp.split(history.state, ends[:-1], axis=1), like, strict=True)
    return jax.tree.unflatten(structure, [part.reshape(each.shape).astype(each.dtype) for part, each in parts])


def _flat(carry: PyTree) -> jax.Array:
    parts = [part.reshape(len(part), -1) for part in jax.tree.leaves(carry)]
    return jnp.concatenate(parts, axis=1, dtype=jnp.float32)


def _joined(outputs: jax.Array, bypass: list[jax.Array]) -> jax.Array:
    return jnp.concatenate([outputs.reshape(len(outputs), -1), *bypass], axis=1)
