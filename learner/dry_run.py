"""Checks the user's networks, algorithm and augmentation before a run starts, by tracing them.

Tracing computes nothing and claims no device, so the driver can do it.
"""

import math
import re
from dataclasses import replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from headrace.configs.networks.sizes import LearnerSize
from headrace.configs.schema.common import Settings
from headrace.configs.schema.sections import ModelSettings
from headrace.core.messages import Block, TrainBatch
from headrace.core.specs import Specs
from headrace.learner.algorithms.base import Algorithm, build_algorithm
from headrace.learner.batches import blank_block, blank_normaliser, for_device, to_batch
from headrace.learner.compiling import all_equations, used_inputs
from headrace.learner.fused import FusedUpdate, Inputs, TrainState
from headrace.learner.networks.encoders import blank_observation
from headrace.learner.networks.recurrent import with_carry, with_next_state
from headrace.learner.types import Observation, PRNGKey, PyTree

_KEY = np.zeros(2, np.uint32)
_MAX_TRACED_BATCH_SIZE = 1 << 16  # even a trace allocates a few real arrays of a batch's length
_STORABLE_DTYPE_KINDS = ("b", "i", "u", "f")  # NumPy's booleans, integers and floats
_RESERVED_METRICS = ("num_updates_lifetime", "num_updates_per_s", "num_env_steps_trained_lifetime", "num_compilations")


class UnsupportedAlgorithm(ValueError):
    """The user's code ran, but returned something that Headrace cannot use."""


class DryRun(NamedTuple):
    """What tracing found out about an algorithm."""

    specs: Specs  # with the algorithm's extra fields
    size: LearnerSize


def check_algorithm(settings: Settings, specs: Specs, frames_per_row: int) -> DryRun:
    """Traces each of the algorithm's methods, checks what they return, and estimates the learner's memory.

    Raises `UnsupportedAlgorithm` or `UnsupportedMemory` for a wrong result, and passes on the user's own exceptions.
    """
    real_batch_size = settings.rows_per_batch
    settings = settings.model_copy(update={"train_batch_size": min(settings.train_batch_size, _MAX_TRACED_BATCH_SIZE)})
    batch_size = settings.rows_per_batch
    # The extra fields are a part of the specs, so the algorithm is built once to read them, and again with them.
    specs = replace(specs, extras=_read_extra_fields(build_algorithm(settings, specs)))
    if specs.memory:
        specs = replace(specs, memory=replace(specs.memory, state_size=_recurrent_state_size(settings, specs)))
    algorithm = build_algorithm(settings, specs)
    fused = FusedUpdate(algorithm, settings, specs)
    empty_block = for_device(blank_block(specs, frames_per_row), specs)
    block = _abstract_block(empty_block, batch_size)

    state = jax.eval_shape(fused.init, _KEY)
    _check_storable(state.algorithm)

    inputs = Inputs(_abstract_block(empty_block, 1, batch_size), np.float32(0), blank_normaliser(settings, specs))
    update = fused.update.trace(state, inputs, np.uint32(0))
    new_state, priorities, metrics = update.out_info
    _check_shapes("the state that update returns", new_state.algorithm, state.algorithm)
    _check_shapes("the priorities that update returns", priorities, block.weight)
    _check_metrics(metrics)

    weights = jax.eval_shape(algorithm.weights, state.algorithm)
    batch = jax.eval_shape(lambda block: to_batch(block, specs, settings.frame_stack), block)
    _check_runner_methods(algorithm, weights, batch, settings)
    _check_hidden_leaves(algorithm, weights, batch.obs, settings, specs)

    state_bytes = sum(_nbytes(leaf) for leaf in jax.tree.leaves(state))
    # The widest layer's output and its gradient are in memory at once, whatever XLA fuses.
    update_bytes = 2 * _widest_layer_bytes(update.jaxpr, state) * real_batch_size // batch_size
    return DryRun(specs, LearnerSize(state_bytes, update_bytes))


def rates_that_update_reads(settings: Settings, specs: Specs, frames_per_row: int) -> set[str]:
    """Traces an update with the learning rates as inputs, and returns the keys of those that its new state follows."""
    fused = FusedUpdate(build_algorithm(settings, specs), settings, specs)
    block = _abstract_block(for_device(blank_block(specs, frames_per_row), specs), 1, settings.rows_per_batch)
    inputs = Inputs(block, np.float32(0), blank_normaliser(settings, specs))
    keys = list(settings.learning_rates)

    def new_state(rates: list[jax.Array], state: TrainState, inputs: Inputs) -> TrainState:
        state, _, _ = fused.update(state, inputs._replace(rates=dict(zip(keys, rates, strict=True))), np.uint32(0))
        return state

    traced = jax.make_jaxpr(new_state)([np.float32(0)] * len(keys), jax.eval_shape(fused.init, _KEY), inputs)
    return {key for key, is_used in zip(keys, used_inputs(traced), strict=False) if is_used}


def _read_extra_fields(algorithm: Algorithm) -> tuple[tuple[str, tuple[int, ...]], ...]:
    """Returns the algorithm's `extra_fields` as pairs of a name and a shape, sorted by name."""
    fields = getattr(algorithm, "extra_fields", {})
    is_valid = isinstance(fields, dict) and all(isinstance(name, str) and _is_shape(fields[name]) for name in fields)
    if not is_valid:
        raise UnsupportedAlgorithm(
            f'extra_fields must give a shape for each name, as {{"cost": ()}} does, not {fields!r}'
        )
    return tuple((name, tuple(fields[name])) for name in sorted(fields))


def _recurrent_state_size(settings: Settings, specs: Specs) -> int:
    """Returns the number of values that the policy's recurrent cell carries from step to step."""
    algorithm = build_algorithm(settings, specs)

    def next_state(key: PRNGKey) -> jax.Array:
        weights = algorithm.weights(algorithm.init(key))
        _, state = with_next_state(algorithm.act, weights, blank_observation(specs, settings.frame_stack), None)
        return state

    size = jax.eval_shape(next_state, _KEY).shape[1]
    units = settings.model.lstm_cell_size
    if size != 2 * units and units != ModelSettings().lstm_cell_size:
        raise UnsupportedAlgorithm(
            "this cell takes the place of the LSTM, so remove model.lstm_cell_size. custom_model_config sets its size"
        )
    return size


def _is_shape(value: object) -> bool:
    return isinstance(value, tuple | list) and all(isinstance(length, int) and length > 0 for length in value)


def _abstract_block(empty_block: Block, *leading_shape: int) -> Block:
    """Returns the shapes of a block with these leading axes, without any memory behind them."""

    def abstract(array: np.ndarray) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((*leading_shape, *array.shape[1:]), array.dtype)

    return jax.tree.map(abstract, empty_block)


def _check_storable(state: PyTree) -> None:
    """Checks that a checkpoint can hold every array of the algorithm's state."""
    for path, leaf in jax.tree.leaves_with_path(state):
        if getattr(leaf.dtype, "kind", "") not in _STORABLE_DTYPE_KINDS:
            raise UnsupportedAlgorithm(
                f"the state has {leaf.dtype} at {jax.tree_util.keystr(path)}, which a checkpoint cannot hold. "
                "Keep it in one of NumPy's own dtypes, such as float32"
            )


def _check_runner_methods(algorithm: Any, weights: PyTree, batch: TrainBatch, settings: Settings) -> None:
    """Checks the methods that env runners call: `act`, and the optional `priorities` and `annotate`."""
    for key in (None, _KEY):
        actions = jax.eval_shape(algorithm.act, weights, batch.obs, key)
        _check_shapes("the actions that act returns", actions, batch.action)
    if settings.replay_buffer_config.worker_side_prioritization:
        if not hasattr(algorithm, "priorities"):
            raise UnsupportedAlgorithm("worker_side_prioritization needs a method priorities(weights, batch)")
        priorities = jax.eval_shape(algorithm.priorities, weights, batch)
        _check_shapes("what priorities returns", priorities, batch.reward)
    if hasattr(algorithm, "annotate"):
        extras = jax.eval_shape(algorithm.annotate, weights, batch.obs, batch.action, _KEY)
        for name, values in extras.items():
            if name not in batch.extras or values.shape != batch.extras[name].shape:
                raise UnsupportedAlgorithm(
                    f"annotate returns {name} with shape {values.shape[1:]} for each step, "
                    "so extra_fields must list that name with that shape"
                )


def _check_hidden_leaves(
    algorithm: Algorithm, weights: PyTree, obs: Observation, settings: Settings, specs: Specs
) -> None:
    """Checks that `act` reads no part of the observation that a deployed policy may lack."""
    needed = settings.policy_leaves(specs)
    if len(needed) == len(specs.leaves):
        return

    def act(leaves: Observation, weights: PyTree, key: PRNGKey | None) -> jax.Array:
        if specs.memory:
            leaves = with_carry(leaves, jnp.zeros((len(leaves[0]), specs.memory.carry_size(specs.action))), specs)
        return algorithm.act(weights, leaves, key)

    for key in (None, _KEY):
        is_used = used_inputs(jax.make_jaxpr(act)(obs[: len(specs.leaves)], weights, key))  # the leaves come first
        for index, leaf in enumerate(specs.leaves):
            if is_used[index] and index not in needed:
                raise UnsupportedAlgorithm(
                    f"act reads {leaf.name}, which actor_obs_keys leaves out. "
                    "Build the actor as Actor(..., obs_keys=settings.actor_obs_keys), or remove that key"
                )


def _check_shapes(what: str, actual: PyTree, expected: PyTree) -> None:
    """Checks that two trees have the same structure, shapes and dtypes. `what` names the first in the error."""
    actual_structure = str(jax.tree.structure(actual))
    expected_structure = str(jax.tree.structure(expected))
    if actual_structure != expected_structure:
        raise UnsupportedAlgorithm(f"{what} must be {expected_structure}, not {actual_structure}")
    for (path, leaf), like in zip(jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True):
        if (leaf.shape, leaf.dtype) != (like.shape, like.dtype):
            where = f" at {jax.tree_util.keystr(path)}" if path else ""
            raise UnsupportedAlgorithm(
                f"{what} must be {like.dtype}{list(like.shape)}{where}, not {leaf.dtype}{list(leaf.shape)}"
            )


def _check_metrics(metrics: object) -> None:
    """Checks that the metrics are scalars, under names that can be result keys."""
    if not isinstance(metrics, dict):
        raise UnsupportedAlgorithm("update must return a dict of metrics as its third value")
    for name, value in metrics.items():
        if not re.fullmatch(r"\w+", str(name)):
            raise UnsupportedAlgorithm(f"the metric {name!r} needs a name of only letters, digits and underscores")
        if name in _RESERVED_METRICS:
            raise UnsupportedAlgorithm(f"the metric {name!r} has the name of one that Headrace reports. Rename it")
        if getattr(value, "shape", None) != ():
            raise UnsupportedAlgorithm(f"the metric {name!r} must be one number, such as a mean over the batch")


def _widest_layer_bytes(update: ClosedJaxpr, state: TrainState) -> int:
    """Returns the size of the largest result of a matrix product or a convolution in the update.

    A result with the shape of a weight, in any order of axes, is taken to be that weight's gradient and is left out.
    """
    weight_shapes = {tuple(sorted(leaf.shape)) for leaf in jax.tree.leaves(state)}
    widest = 0
    for equation in all_equations(update):
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            result: Any = equation.outvars[0].aval
            if tuple(sorted(result.shape)) not in weight_shapes:
                widest = max(widest, _nbytes(result))
    return widest


def _nbytes(array: jax.ShapeDtypeStruct) -> int:
    return math.prod(array.shape) * array.dtype.itemsize
