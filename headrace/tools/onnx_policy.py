"""Converts a policy's JAX function into an ONNX model, which maps the env's raw observations to its actions.

A recurrent policy's model also takes and gives its state, which includes its own last action if that is an input.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import jax2onnx
import numpy as np
import onnx
import onnxruntime

from headrace.actors.memory import split_output
from headrace.actors.policy.inference import Inference
from headrace.actors.record_checks import clipped_rewards
from headrace.configs.schema.common import Settings
from headrace.core.memory import action_code
from headrace.core.specs import ActionSpec, LeafSpec, Specs
from headrace.errors import RunError

BATCH_AXIS = "batch"
OUTPUT_NAME = "action"
STATE_IN = "state_in"
STATE_OUT = "state_out"
PREV_REWARD = "prev_reward"
OPSET = 21

# The model is compared with the policy on this many random observations.
CHECKED_OBSERVATIONS = 128
TOLERANCE = 1e-3  # This is a fraction of half of a continuous action's range.
# Rounding can tip a near tie between whole-numbered actions, so this many of them may differ.
MAX_TIES = 2


def checked_model(inference: Inference, specs: Specs, settings: Settings) -> onnx.ModelProto:
    """Returns the ONNX model of the greedy policy, after checking that it gives the policy's own actions."""
    frame_stack = settings.frame_stack
    obs = _random_observations(inference, specs, frame_stack)
    rng = np.random.default_rng(0)
    memory = {
        name: rng.uniform(-1, 1, (CHECKED_OBSERVATIONS, *shape)).astype(np.float32)
        for name, shape in _memory_inputs(specs).items()
    }
    greedy = partial(_greedy, inference, specs, settings)
    try:
        model = _convert(greedy, specs, settings)
        needed = {specs.leaves[index]: obs[index] for index in settings.policy_leaves(specs)}
        model_actions, *model_state = _run_model(model, needed, memory, frame_stack)
    except Exception as error:
        raise RunError(f"the policy cannot be turned into ONNX: {type(error).__name__}: {error}") from error

    actions, *state = jax.device_get(jax.jit(greedy)(obs, *memory.values()))
    if specs.memory:
        cell = np.s_[:, : specs.memory.state_size]  # The rest is the action, which is compared below.
        if not np.allclose(model_state[0][cell], state[0][cell], rtol=TOLERANCE, atol=TOLERANCE):
            raise RunError("the ONNX model's recurrent state differs from the policy's, so it was not written.")
    policy_actions = specs.action.to_env(actions)
    differences = np.abs(model_actions.astype(float) - policy_actions).reshape(len(policy_actions), -1)
    tolerance = 0 if specs.action.discrete else TOLERANCE * specs.action.half_range
    mismatches = (differences > tolerance).any(axis=1).sum()
    allowed_mismatches = 0 if np.dtype(specs.action.dtype).kind == "f" else MAX_TIES
    if mismatches > allowed_mismatches or not np.isfinite(model_actions).all():
        raise RunError(
            f"the ONNX model's actions differ from the policy's on {mismatches} of {len(policy_actions)} "
            "observations, or are not finite, so it was not written."
        )
    return model


def _memory_inputs(specs: Specs) -> dict[str, tuple[int, ...]]:
    """Returns the names and shapes of the inputs that a recurrent policy has beside the observation."""
    memory = specs.memory
    if memory is None:
        return {}
    shapes: dict[str, tuple[int, ...]] = {STATE_IN: (memory.carry_size(specs.action) - memory.takes_reward,)}
    if memory.takes_reward:
        shapes[PREV_REWARD] = ()
    return shapes


def _greedy(
    inference: Inference, specs: Specs, settings: Settings, obs: Sequence[jax.Array], *memory_inputs: jax.Array
) -> list[jax.Array]:
    """Returns the agent's actions for a batch, and after them a recurrent policy's next `state_in`."""
    if specs.memory is None:
        return [inference.greedy(obs)]
    carry = memory_inputs[0]
    if specs.memory.takes_reward:
        reward = clipped_rewards(memory_inputs[1], settings.clip_rewards, jnp)
        carry = jnp.concatenate([carry, reward[:, None]], axis=1)
    actions, state = split_output(inference.greedy([*obs, carry]), specs.action)
    if specs.memory.takes_action:
        taken = action_code(specs.action, _as_taken(actions, specs.action), jnp)
        state = jnp.concatenate([state, taken], axis=1)
    return [actions, state]


def _as_taken(actions: jax.Array, spec: ActionSpec) -> jax.Array:
    """Returns the agent's actions as the env takes them: within its bounds, and rounded if it wants whole numbers."""
    if spec.discrete:
        return actions
    dtype = "float32" if np.dtype(spec.dtype).kind == "f" else "int32"  # JAX has no 64-bit types.
    return spec.from_env(replace(spec, dtype=dtype).to_env(actions, jnp))


def _run_model(
    model: onnx.ModelProto, obs: dict[LeafSpec, np.ndarray], memory: dict[str, np.ndarray], frame_stack: int
) -> list[np.ndarray]:
    """Returns the model's outputs for a batch of observations in the policy's own layout."""
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    inputs = {
        _input_name(leaf): values.reshape(-1, *_input_shape(leaf, frame_stack)).astype(_input_dtype(leaf))
        for leaf, values in obs.items()
    }
    return session.run(None, inputs | memory)


def _convert(greedy: Callable[..., list[jax.Array]], specs: Specs, settings: Settings) -> onnx.ModelProto:
    """Traces the greedy policy, and returns it as an ONNX model for batches of any size.

    The model has an input for each leaf of the observation that the policy needs.
    """
    frame_stack = settings.frame_stack
    needed = settings.policy_leaves(specs)
    input_leaves = [specs.leaves[index] for index in needed]
    memory_inputs = _memory_inputs(specs)

    def act_once(*inputs: jax.Array) -> list[jax.Array]:
        obs = [jnp.zeros((1, frame_stack, *leaf.shape), leaf.device_dtype) for leaf in specs.leaves]
        for index, values in zip(needed, inputs, strict=False):
            obs[index] = values.reshape(obs[index].shape)
        action, *state = (output[0] for output in greedy(obs, *(values[None] for values in inputs[len(needed) :])))
        if specs.action.discrete:
            return [_discrete_env_action(action, specs.action), *state]
        return [action.reshape(specs.action.shape), *state]

    # It is traced for one observation and batched afterwards, so the user's networks never see a symbolic size.
    one_input = [jax.ShapeDtypeStruct(_input_shape(leaf, frame_stack), leaf.device_dtype) for leaf in input_leaves]
    one_input += [jax.ShapeDtypeStruct(shape, np.float32) for shape in memory_inputs.values()]
    with jax.disable_jit():  # This inlines nested calls, which jax2onnx cannot follow under every release of JAX.
        traced = jax.make_jaxpr(act_once)(*one_input)
    act = jax.vmap(lambda *inputs: jax.core.eval_jaxpr(traced.jaxpr, traced.consts, *inputs))

    for library in ("jax2onnx", "onnx_ir"):
        logging.getLogger(library).setLevel(logging.ERROR)
    inputs = [jax.ShapeDtypeStruct((BATCH_AXIS, *leaf.shape), leaf.dtype) for leaf in one_input]
    model = jax2onnx.to_onnx(act, inputs, model_name="policy", opset=OPSET)
    names_and_types = [(_input_name(leaf), _input_dtype(leaf)) for leaf in input_leaves]
    names_and_types += [(name, "float32") for name in memory_inputs]
    _adapt_inputs(model.graph, names_and_types, one_input)
    _adapt_output(model.graph, specs.action)
    if specs.memory:
        state = model.graph.output[1]
        model.graph.node.append(onnx.helper.make_node("Identity", [state.name], [STATE_OUT]))
        state.CopyFrom(_batched_tensor(STATE_OUT, "float32", memory_inputs[STATE_IN]))
    onnx.checker.check_model(model)
    return model


def _discrete_env_action(index: jax.Array, spec: ActionSpec) -> jax.Array:
    """Returns the env's action for the agent's index.

    It multiplies by a one-hot vector, because jax2onnx gives a batched gather of rows the wrong shape.
    """
    env_actions = np.moveaxis(spec.to_env(np.arange(spec.size)).astype(np.int32), 0, -1)
    one_hot = index == np.arange(spec.size, dtype=np.int32)
    return (one_hot * env_actions).sum(axis=-1)


def _adapt_inputs(
    graph: onnx.GraphProto, names_and_types: Sequence[tuple[str, str]], traced: Sequence[jax.ShapeDtypeStruct]
) -> None:
    """Names the graph's inputs, and gives them the env's dtypes. JAX has no 64-bit ones, so a cast follows each."""
    for (name, dtype), like, graph_input in zip(names_and_types, traced, graph.input, strict=True):
        graph.node.insert(0, onnx.helper.make_node("Cast", [name], [graph_input.name], to=_onnx_type(like.dtype.name)))
        graph_input.CopyFrom(_batched_tensor(name, dtype, like.shape))


def _adapt_output(graph: onnx.GraphProto, spec: ActionSpec) -> None:
    """Names the graph's first output, and gives it the action space's bounds and dtype."""
    graph_output = graph.output[0]
    action = graph_output.name if spec.discrete else _scale_to_bounds(graph, graph_output.name, spec)
    graph.node.append(onnx.helper.make_node("Cast", [action], [OUTPUT_NAME], to=_onnx_type(spec.dtype)))
    graph_output.CopyFrom(_batched_tensor(OUTPUT_NAME, spec.dtype, spec.shape))


def _scale_to_bounds(graph: onnx.GraphProto, action: str, spec: ActionSpec) -> str:
    """Appends `ActionSpec.to_env` to the graph, for the tensor named `action`, and returns the name of its result.

    It works in float64 unless the space is float32, since a bound rounded to float32 can lie outside the space.
    """
    precision = "float32" if spec.dtype == "float32" else "float64"
    low = np.reshape(spec.low, spec.shape)
    high = np.reshape(spec.high, spec.shape)

    def apply(operator: str, *constants: np.ndarray | np.generic, **attributes: int) -> None:
        nonlocal action
        result = f"to_env_{len(graph.node)}"
        tensors = [onnx.numpy_helper.from_array(np.asarray(constant), f"{result}_operand") for constant in constants]
        graph.initializer.extend(tensors)
        inputs = [action, *(tensor.name for tensor in tensors)]
        graph.node.append(onnx.helper.make_node(operator, inputs, [result], **attributes))
        action = result

    # These nodes compute clip((action + 1) * (high - low) / 2 + low, low, high).
    apply("Add", np.float32(1))
    apply("Cast", to=_onnx_type(precision))
    apply("Mul", ((high - low) / 2).astype(precision))
    apply("Add", low.astype(precision))
    apply("Max", low.astype(precision))
    apply("Min", high.astype(precision))
    if np.dtype(spec.dtype).kind != "f":
        apply("Round")
    return action


def _random_observations(inference: Inference, specs: Specs, frame_stack: int) -> list[np.ndarray]:
    """Returns a batch of observations, leaf by leaf. Floats follow the observation filter's statistics, if any."""
    rng = np.random.default_rng(0)
    normaliser = inference.policy_snapshot().normaliser
    offset = 0  # The normaliser has the elements of all filtered leaves side by side.
    leaves = []
    for index, leaf in enumerate(specs.leaves):
        size = int(np.prod(leaf.shape))
        is_float = leaf.numpy_dtype.kind == "f"
        values: Any = rng.normal(size=(CHECKED_OBSERVATIONS, frame_stack, size))
        if leaf.classes:
            values = rng.integers(leaf.classes, size=values.shape) + leaf.starts
        elif not is_float or index == specs.mask:
            largest = round(1 / leaf.scale)  # This is 255 for pixels, and else 1.
            values = rng.integers(largest + 1, size=values.shape)
        if normaliser is not None and index in specs.filtered:
            mean, inverse_std = normaliser[:, offset : offset + size]
            offset += size
            if is_float:
                values = mean + values / np.where(inverse_std, inverse_std, 1)
        leaves.append(values.reshape(CHECKED_OBSERVATIONS, frame_stack, *leaf.shape).astype(leaf.device_dtype))
    return leaves


def _onnx_type(dtype: str) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def _batched_tensor(name: str, dtype: str, shape: tuple[int, ...]) -> onnx.ValueInfoProto:
    return onnx.helper.make_tensor_value_info(name, _onnx_type(dtype), [BATCH_AXIS, *shape])


def _input_name(leaf: LeafSpec) -> str:
    return ".".join(["obs", *map(str, leaf.path)])


def _input_shape(leaf: LeafSpec, frame_stack: int) -> tuple[int, ...]:
    return leaf.shape if frame_stack == 1 else (frame_stack, *leaf.shape)


def _input_dtype(leaf: LeafSpec) -> str:
    return "float64" if leaf.narrowed else leaf.dtype
