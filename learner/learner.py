"""The learner runs gradient updates on sampled blocks, and returns new weights and priorities.

A block goes through four steps, so that on Ray several can be under way at once: `stage` moves it to the device,
`start` dispatches its updates, `_finish` waits for them, and `_read_result` brings their output to the host.
"""

import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import jax
import numpy as np

from headrace.configs.schema.common import Settings
from headrace.core.messages import LARGE_WEIGHTS_BYTES, Block, LearnerResult, TrainRequest, WeightLayout, Weights
from headrace.core.return_bounds import ReturnBounds, bounds_of
from headrace.core.return_stats import ReturnStats
from headrace.core.schedules import Rates, Schedule, value_at
from headrace.core.specs import Specs
from headrace.errors import RunError
from headrace.learner.algorithms.base import build_algorithm
from headrace.learner.batches import blank_block, blank_normaliser, for_device, padded
from headrace.learner.compile_cache import keep_compiled_code
from headrace.learner.devices import place_learner
from headrace.learner.feed import ReadAhead
from headrace.learner.fused import POLICY_METRICS, FusedUpdate, Inputs, UpdateOutput
from headrace.learner.trees import from_arrays, layout_of, to_arrays

# The device goes on while this many results wait to be sent. Large weights may take as long as several blocks.
MAX_UNSENT_RESULTS = 8
# A block cannot be interrupted, so on a CPU it is kept to about a second's worth of operations.
MAX_CPU_BLOCK_FLOPS = 1e11


class BlockInfo(NamedTuple):
    """The part of a train request that stays on the host while its block is on the device."""

    ids: np.ndarray
    updates: int
    env_steps: int
    normaliser: np.ndarray | None
    wants_weights: bool
    transfer_s: float
    transferred_at: float
    return_bounds: ReturnBounds | None
    return_stats: ReturnStats


class DeviceBlock(NamedTuple):
    """A block that is on the device, with arrays of shape [updates, batch size, ...]."""

    block: Block
    info: BlockInfo


class PendingUpdate(NamedTuple):
    """A block whose updates have been dispatched. JAX may still be computing their output."""

    output: UpdateOutput
    info: BlockInfo
    started_at: float


class FinishedUpdate(NamedTuple):
    """A block whose updates are done, and whose output has not been read yet."""

    output: UpdateOutput
    info: BlockInfo
    busy_s: float
    waited_s: float  # for data, before this block
    ended_at: float


class Learner:
    """Owns the algorithm's state on the device, and trains it a block at a time.

    Every block is padded to `block_updates` batches, so the update is compiled once, when the learner is built.
    """

    def __init__(self, settings: Settings, specs: Specs, frames_per_row: int, block_updates: int, seed: int) -> None:
        began = time.perf_counter()
        keep_compiled_code()
        self.placement = place_learner(settings)
        self.algorithm = build_algorithm(settings, specs)
        self.updates = 0
        self._settings = settings
        self._specs = specs
        self._gamma = settings.gamma
        self._prioritized = settings.replay_buffer_config.prioritized
        self._block_shape = (block_updates, settings.rows_per_batch)
        self._fused = FusedUpdate(self.algorithm, settings, specs)
        self._empty_request = TrainRequest(
            blank_block(specs, frames_per_row), updates=0, env_steps=0, normaliser=blank_normaliser(settings, specs)
        )
        self._finished_at = 0.0
        self._rates: dict[str, Schedule] | None = None  # None while they are those of the settings

        key = jax.device_put(np.array([0, seed], np.uint32), self.placement.state)
        self.state = self._fused.initial_state(key)
        self._on_cpu = all(device.platform == "cpu" for device in self.state.key.devices())
        self._max_block_updates = block_updates
        if self._on_cpu:
            # The state has about four numbers for each weight, and an update spends some eight operations on a weight.
            state_size = sum(leaf.size for leaf in jax.tree.leaves(self.state))
            flops_per_update = 2 * settings.steps_per_batch * state_size
            self._max_block_updates = max(1, min(block_updates, int(MAX_CPU_BLOCK_FLOPS / flops_per_update)))
        weight_count = sum(math.prod(shape) for _, shape, _ in self.weight_layout())
        self._has_large_weights = weight_count * np.float32().itemsize > LARGE_WEIGHTS_BYTES
        self.initial_result()  # compiles the update
        self.compile_time_s = time.perf_counter() - began

    def initial_result(self) -> LearnerResult:
        """Returns the weights as they are now, by training on a block of no updates."""
        return self.train(self._empty_request)

    def set_learning_rates(self, rates: Rates) -> None:
        """Replaces all the learning rates. Call it only between blocks.

        The first call compiles the update again, with the rates as inputs, and later ones compile nothing.
        """
        is_first = self._rates is None
        self._rates = {key: rate if isinstance(rate, list) else [(0, rate)] for key, rate in rates.items()}
        if is_first:
            began = time.perf_counter()
            self.initial_result()
            self.compile_time_s += time.perf_counter() - began

    def train(self, request: TrainRequest) -> LearnerResult:
        """Runs a request's updates, and waits for their result."""
        return self._read_result(self._finish(self.start(self.stage(request))))

    def serve(self, requests: Iterable[TrainRequest], send: Callable[[LearnerResult], None]) -> None:
        """Trains until the requests end, without letting the device wait for the host.

        Each step has a thread. A GPU's call returns only when the block is done, so one thread could neither send a
        result during the next block, nor start that block while it sends.
        """
        staged = ReadAhead(map(self.stage, requests))
        started = ReadAhead(map(self.start, staged), depth=1)
        finished = ReadAhead(map(self._finish, started), depth=MAX_UNSENT_RESULTS)
        with finished, started, staged:  # closes them from the source on, so that none waits for the one before it
            for update in finished:
                send(self._read_result(update))

    def stage(self, request: TrainRequest) -> DeviceBlock:
        """Pads a request's block to the compiled shape, and moves it to the device."""
        assert request.block is not None
        # On a CPU the transfer queues behind the running update, and that wait should not count as its work.
        clock = time.thread_time if self._on_cpu else time.perf_counter
        began = clock()
        block = padded(for_device(request.block, self._specs), math.prod(self._block_shape))
        block = jax.tree.map(lambda array: array.reshape(*self._block_shape, *array.shape[1:]), block)
        if self.placement.pinned:
            block = jax.device_put(block, self.placement.pinned)
        # On a CPU this may make no copy, which is safe because no one else writes to the block.
        block = jax.block_until_ready(jax.device_put(block, self.placement.blocks))
        bounds = bounds_of(request.block.reward, request.block.discount, self._gamma) if request.updates else None
        info = BlockInfo(
            ids=request.block.id.copy(),  # a view would keep the whole block in the object store
            updates=request.updates,
            env_steps=request.env_steps,
            normaliser=request.normaliser,
            wants_weights=request.wants_weights,
            transfer_s=clock() - began,
            transferred_at=time.time(),
            return_bounds=bounds,
            return_stats=request.return_stats or ReturnStats(),
        )
        return DeviceBlock(block, info)

    def start(self, device_block: DeviceBlock) -> PendingUpdate:
        """Dispatches a block's updates and the copy of their output to the host. On a GPU this waits for them."""
        info = device_block.info
        started_at = time.perf_counter()
        inputs = Inputs(device_block.block, np.float32(info.env_steps), info.normaliser)
        if self._settings.scale_rewards:
            scale = info.return_stats.reward_scale(self._settings.max_scaled_return)
            inputs = inputs._replace(reward_scale=np.float32(scale))
        if self._rates is not None:
            rates = {key: np.float32(value_at(info.env_steps, schedule)) for key, schedule in self._rates.items()}
            inputs = inputs._replace(rates=rates)
        self.state, output = self._fused.run(self.state, inputs, info.updates)
        if not info.wants_weights:
            output = output._replace(weights=None)
        with jax.transfer_guard_device_to_host("allow"):
            jax.copy_to_host_async(output)
        return PendingUpdate(output, info, started_at)

    def wait(self) -> None:
        """Returns once the device has finished its work, whether that succeeded or not."""
        with suppress(RuntimeError):
            jax.block_until_ready(self.state)

    def snapshot(self) -> dict[str, dict[str, np.ndarray]]:
        """Returns copies of the whole state and of the policy's weights. Call it only between blocks."""
        return {"learner": to_arrays(self.state), "policy": to_arrays(self.algorithm.weights(self.state.algorithm))}

    def restore(self, arrays: dict[str, np.ndarray]) -> None:
        """Replaces the state by the `learner` part of a snapshot."""
        restored = jax.device_put(from_arrays(self.state, self._with_own_metrics(arrays)), self.placement.state)
        # On a CPU the arrays still share NumPy's memory, which cannot be donated to an update, so they are copied.
        self.state = jax.tree.map(jax.numpy.copy, restored)
        self.updates = int(self.state.updates)

    def weight_layout(self) -> WeightLayout:
        """Returns the name, shape and dtype of each array in the flat vector of weights that runners get."""
        return layout_of(self.algorithm.weights(self.state.algorithm))

    def _with_own_metrics(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Adds or removes a delayed actor's last metrics, so that a resumed run may change `policy_delay`."""
        state = self.state.algorithm
        prefix = f"algorithm/{POLICY_METRICS}/"
        if hasattr(state, POLICY_METRICS):
            return to_arrays({"algorithm": {POLICY_METRICS: getattr(state, POLICY_METRICS)}}) | arrays
        names = {name for name, _, _ in layout_of(self.state)}
        return {name: array for name, array in arrays.items() if name in names or not name.startswith(prefix)}

    def _finish(self, pending: PendingUpdate) -> FinishedUpdate:
        """Waits for a block's updates, and times them."""
        jax.block_until_ready(pending.output)
        now = time.perf_counter()
        busy_s = 0.0
        waited_s = 0.0
        if pending.info.updates:
            busy_s = now - max(pending.started_at, self._finished_at)
            if self._finished_at:  # the time before the first block is warm-up, and not a wait for data
                waited_s = max(0.0, pending.started_at - self._finished_at)
            self._finished_at = now
        return FinishedUpdate(pending.output, pending.info, busy_s, waited_s, ended_at=time.time())

    def _read_result(self, finished: FinishedUpdate) -> LearnerResult:
        """Returns a block's weights, priorities, mean metrics and timing, as arrays and numbers on the host."""
        output = jax.device_get(finished.output)
        info = finished.info
        metrics: dict[str, float | None] = dict.fromkeys(output.metrics)
        if info.updates:
            metrics = {name: float(total) / info.updates for name, total in output.metrics.items()}
        self.updates += info.updates
        self._check_finite(metrics, output.weights)
        return LearnerResult(
            weights=Weights(self.updates, output.weights),
            ids=info.ids if self._prioritized else None,
            priorities=output.priorities[: len(info.ids)] if self._prioritized else None,
            metrics=metrics,
            busy_s=finished.busy_s,
            waited_s=finished.waited_s,
            compilations=self._fused.compilations,
            transfer_s=info.transfer_s,
            transferred_at=info.transferred_at,
            ended_at=finished.ended_at,
            max_block_updates=self._max_block_updates,
            has_large_weights=self._has_large_weights,
            return_bounds=info.return_bounds,
        )

    def _check_finite(self, metrics: dict[str, float | None], weights: np.ndarray | None) -> None:
        diverged = [name for name, value in metrics.items() if value is not None and not math.isfinite(value)]
        if not diverged and weights is not None and not np.isfinite(weights).all():
            diverged = ["weights"]
        if diverged:
            raise RunError(
                f"the learner's {' and '.join(diverged)} became NaN or infinite by update {self.updates}. "
                "Lower the learning rate, set grad_clip, or scale the env's observations and rewards."
            )
