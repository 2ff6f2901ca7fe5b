"""Runs all the updates of a block in one jitted call, which reuses the state's memory (donation)."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from headrace.configs.schema.common import Settings
from headrace.core.messages import Block
from headrace.core.specs import Specs
from headrace.learner.algorithms.base import Algorithm, Clock, build_algorithm
from headrace.learner.augmentation import build_augmentation
from headrace.learner.batches import Normaliser, to_batch
from headrace.learner.compiling import cpu_convolution_options, has_convolution
from headrace.learner.cpu import kernels, products
from headrace.learner.cpu.traces import changed
from headrace.learner.networks.layers import computing_in
from headrace.learner.sequences import sequence_priorities
from headrace.learner.types import Metrics, PRNGKey, PyTree

# It is folded into an update's key for the augmentation, and is far from the small numbers that algorithms fold in.
_AUGMENTATION_KEY_INDEX = 1 << 30
# Up to this many numbers, optimising the code that initialises the state takes far longer than running it as it is.
_MAX_UNOPTIMISED_STATE_SIZE = 1 << 21
# The field of an algorithm's state in which a delayed actor keeps its last metrics. It holds nothing that is learned.
POLICY_METRICS = "policy_metrics"

# A count or an index: a NumPy scalar on the host, and a traced array inside a jitted function.
_Uint32: TypeAlias = np.uint32 | jax.Array


class TrainState(NamedTuple):
    """The learner's whole state. The field names are keys in checkpoints."""

    algorithm: PyTree  # what the algorithm's `init` and `update` return
    key: PRNGKey  # never changes; an update's own key is this one with the update's number folded in
    updates: jax.Array
    reward_scale: np.float32 | jax.Array | None = None  # with `scale_rewards`, what the last update divided them by


class Inputs(NamedTuple):
    """What the updates of one block read."""

    batches: Block  # each array is [updates, batch, ...]
    env_steps: np.float32 | jax.Array
    normaliser: Normaliser | None
    # The learning rates by config key, once one has changed. Until then they are constants of the compiled update.
    rates: Mapping[str, np.float32 | jax.Array] | None = None
    reward_scale: np.float32 | jax.Array | None = None  # a new one for the state


class UpdateOutput(NamedTuple):
    """The results of a block. They share no memory with the state, so the host may hold them while it is donated."""

    weights: jax.Array | None  # the policy's, as one flat float32 vector; None once the learner has dropped them
    priorities: jax.Array
    metrics: Metrics  # summed over the updates


class _Carry(NamedTuple):
    """What one update of a block hands to the next."""

    state: TrainState
    priorities: jax.Array  # [updates, batch]
    metric_sums: Metrics


_RunBlock: TypeAlias = Callable[[TrainState, Inputs, _Uint32], tuple[TrainState, UpdateOutput]]


class FusedUpdate:
    """Compiles an algorithm's update into a loop over the batches of a block.

    The number of updates is a traced argument, so a short block costs neither a compilation nor wasted steps.
    """

    def __init__(self, algorithm: Algorithm, settings: Settings, specs: Specs) -> None:
        self.compilations = 0
        self.init = jax.jit(self._init)
        self.update = jax.jit(self._one_update)  # jitted on its own too, so that all its callers share one trace
        self._algorithm = algorithm
        self._settings = settings
        self._specs = specs
        self._augment = build_augmentation(settings, specs)
        self._metric_names: list[str] = []
        self._run_block: _RunBlock | None = None
        self._takes_rates = False

    def initial_state(self, key: PRNGKey) -> TrainState:
        """Returns the state before the first update, on the key's devices."""
        traced = self.init.trace(key)
        state_size = sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(traced.out_info))
        if state_size > _MAX_UNOPTIMISED_STATE_SIZE or not self._may_group(key, traced.jaxpr):
            return self.init(key)
        options = kernels.COMPILER_OPTIONS | {"xla_backend_optimization_level": 0}
        return jax.jit(changed(self.init, kernels.grouped), compiler_options=options)(key)

    def run(self, state: TrainState, inputs: Inputs, count: int) -> tuple[TrainState, UpdateOutput]:
        """Starts updates on the first `count` batches. `state` is donated, and must not be used again."""
        takes_rates = inputs.rates is not None
        if self._run_block is None or takes_rates != self._takes_rates:
            self._takes_rates = takes_rates
            self._run_block = self._build_run_block(state, inputs)
        return self._run_block(state, inputs, np.uint32(count))

    def _build_run_block(self, state: TrainState, inputs: Inputs) -> _RunBlock:
        """Traces one update, to learn its metrics' names and to choose the faster way to loop over it."""
        traced = self.update.trace(state, inputs, np.uint32(0))
        _, _, metrics = traced.out_info
        self._metric_names = list(metrics)
        if _platforms(state.key)[0] == "cpu" and has_convolution(traced.jaxpr):
            return self._build_python_loop(state, inputs)
        if self._may_group(state.key, traced.jaxpr) and kernels.has_small_layers(traced.jaxpr):
            in_kernels = changed(self._run_in_loop, products.for_small_networks, kernels.grouped)
            return jax.jit(in_kernels, donate_argnums=0, compiler_options=kernels.COMPILER_OPTIONS)
        return jax.jit(self._run_in_loop, donate_argnums=0)

    def _may_group(self, key: PRNGKey, traced: ClosedJaxpr) -> bool:
        """Returns whether a trace may be grouped into kernels. The user's code may hold what was never tried in one."""
        return _platforms(key) == ["cpu"] and not self._settings.own_code and kernels.can_group(traced)

    def _init(self, key: PRNGKey) -> TrainState:
        # Under jit each output gets a buffer of its own, as donation needs, even if `init` returns one array twice.
        init_key, key = jax.random.split(key)
        reward_scale = jnp.float32(1) if self._settings.scale_rewards else None
        return TrainState(self._algorithm.init(init_key), key, jnp.uint32(0), reward_scale)

    def _run_in_loop(self, state: TrainState, inputs: Inputs, count: _Uint32) -> tuple[TrainState, UpdateOutput]:
        carry = _Carry(state, *self._zero_outputs(inputs))
        carry = jax.lax.fori_loop(np.uint32(0), count, lambda index, carry: self._step(carry, inputs, index), carry)
        return carry.state, self._output(carry)

    def _build_python_loop(self, state: TrainState, inputs: Inputs) -> _RunBlock:
        """Returns a function that runs a block with one compiled call for each update.

        On a CPU, XLA differentiates a convolution ten times more slowly inside a compiled loop than outside one.
        """
        zero_outputs = jax.jit(self._zero_outputs, keep_unused=True)
        output = jax.jit(self._output)
        example = _Carry(state, *zero_outputs(inputs))
        shardings = jax.tree.map(lambda leaf: leaf.sharding, example)
        options = cpu_convolution_options()
        step = changed(self._step, products.for_convolutional_networks)
        step = jax.jit(step, donate_argnums=0, out_shardings=shardings, compiler_options=options)
        compiled_step = step.lower(example, inputs, np.uint32(0)).compile()

        def run_block(state: TrainState, inputs: Inputs, count: _Uint32) -> tuple[TrainState, UpdateOutput]:
            carry = _Carry(state, *zero_outputs(inputs))
            for index in np.arange(int(count), dtype=np.uint32):
                carry = compiled_step(carry, inputs, index)
            return carry.state, output(carry)

        return run_block

    def _zero_outputs(self, inputs: Inputs) -> tuple[jax.Array, Metrics]:
        """Returns the priorities and the sums of the metrics as they are before a block's first update."""
        return jnp.zeros_like(inputs.batches.weight), {name: jnp.float32(0) for name in self._metric_names}

    def _step(self, carry: _Carry, inputs: Inputs, index: _Uint32) -> _Carry:
        self.compilations += 1  # Python code runs only while it is traced, which is once for each compilation
        state, priorities, metrics = self.update(carry.state, inputs, index)
        priorities = priorities.astype(carry.priorities.dtype)
        return _Carry(
            state=state,
            priorities=jax.lax.dynamic_update_index_in_dim(carry.priorities, priorities, index, axis=0),
            metric_sums=jax.tree.map(jnp.add, carry.metric_sums, metrics),
        )

    def _one_update(self, state: TrainState, inputs: Inputs, index: _Uint32) -> tuple[TrainState, jax.Array, Metrics]:
        """Builds the block's batch number `index`, and calls the algorithm's `update` on it."""
        settings = self._settings
        updates = state.updates + 1
        key = jax.random.fold_in(state.key, updates)
        transitions = jax.tree.map(lambda array: array[index], inputs.batches)
        batch = to_batch(transitions, self._specs, settings.frame_stack, inputs.normaliser)
        # Demonstrations come first in each batch.
        is_demonstration = np.arange(len(batch.reward)) < settings.demonstrations_per_batch
        batch = batch._replace(is_demonstration=is_demonstration)
        batch = self._augment(batch, jax.random.fold_in(key, _AUGMENTATION_KEY_INDEX))
        reward_scale = state.reward_scale if inputs.reward_scale is None else inputs.reward_scale
        if reward_scale is not None:
            batch = batch._replace(reward=batch.reward / reward_scale)
        clock = Clock(updates, inputs.env_steps)  # type: ignore[arg-type]  # it is a JAX array once traced
        algorithm = self._algorithm
        if inputs.rates is not None:
            # Built with traced rates in its settings, any algorithm follows them, whichever optimiser it uses.
            with jax.ensure_compile_time_eval():
                algorithm = build_algorithm(settings.model_copy(update=inputs.rates), self._specs)
        with computing_in(settings.compute_dtype):
            algorithm_state, priorities, metrics = algorithm.update(state.algorithm, batch, key, clock)
        if reward_scale is not None:
            metrics = _with_reward_scale(metrics, reward_scale)
        if self._specs.memory:
            priorities = sequence_priorities(priorities, transitions)
        return TrainState(algorithm_state, state.key, updates, reward_scale), priorities, metrics

    def _output(self, carry: _Carry) -> UpdateOutput:
        leaves = jax.tree.leaves(self._algorithm.weights(carry.state.algorithm))
        weights = jnp.concatenate([leaf.ravel() for leaf in leaves], dtype=jnp.float32)
        return UpdateOutput(weights, carry.priorities.ravel(), carry.metric_sums)


def _with_reward_scale(metrics: Metrics, reward_scale: np.float32 | jax.Array) -> Metrics:
    """Returns the metrics with the scale among them, and with the mean Q-value in the units of the env's rewards."""
    metrics = metrics | {"reward_scale": jnp.asarray(reward_scale)}
    if "q_mean" in metrics:
        metrics["q_mean"] *= reward_scale
    return metrics


def _platforms(array: jax.Array) -> list[str]:
    return [device.platform for device in array.devices()]
