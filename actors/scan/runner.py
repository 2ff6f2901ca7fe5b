"""The env runner for JAX envs. It calls the compiled loop of `loop.py`, and turns its columns into records."""

import math
import time
from collections.abc import Callable

import jax
import numpy as np

from headrace.actors.base_runner import BaseRunner
from headrace.actors.callbacks import Unavailable
from headrace.actors.envs.factory import EnvFactory
from headrace.actors.envs.infos import BatchInfo
from headrace.actors.envs.spaces import specs_of
from headrace.actors.exploration import Draws, Exploration
from headrace.actors.initial_priorities import InitialPriorities
from headrace.actors.memory import StoredStates
from headrace.actors.policy.frames import check_fits_dtype
from headrace.actors.policy.inference import Inference
from headrace.actors.recorder import Recording
from headrace.actors.scan.loop import Columns, ScanLoop
from headrace.actors.scan.policy import TracedPolicy
from headrace.buffer.layout import Layout
from headrace.configs.schema.common import Settings
from headrace.core.imports import sparing_the_gpu
from headrace.core.messages import Fragment, RolloutRequest, joined
from headrace.core.specs import StepType
from headrace.errors import RunError
from headrace.learner.compile_cache import keep_compiled_code
from headrace.learner.compiling import cpu_convolution_options
from headrace.learner.devices import inference_device

# Nothing can interrupt a call of the compiled loop, so each is planned to take at most this long.
MAX_CALL_S = 0.25
# Once this much of a time limit has passed, the rest is not worth the fixed cost of another call.
ENOUGH_OF_TIME_LIMIT = 0.75


class ScanRunner(BaseRunner):
    """Steps copies of one JAX env with the policy, and returns what happened as fragments, as `EnvRunner` does."""

    @sparing_the_gpu()
    def __init__(self, env_factory: EnvFactory, layout: Layout, index: int, seed: list[int]) -> None:
        """Builds the env and the policy, and compiles the loop. `index` counts the run's env runners from 0."""
        super().__init__(env_factory.settings, layout.specs, index, seed)
        settings = self._settings
        specs = layout.specs
        keep_compiled_code()
        self._device = _simulator_device(settings)
        self._num_envs = settings.num_envs_per_env_runner
        self._step_s = math.inf  # What one step of all envs took in the last call.
        self._records: list[np.ndarray] = []
        self._env_indices: list[np.ndarray] = []
        self._steps = 0
        self._episodes: list[tuple[float, int]] = []
        self._episode_metrics: list[dict[str, float]] = []
        self._stored_states = StoredStates(specs.memory, self._num_envs) if specs.memory and layout.state_size else None

        self._exploration = Exploration(settings, specs, runner=index, envs=self._num_envs, rng=self._rng)
        self._metrics = self._make_metrics(self._num_envs, Unavailable("env", "a JAX env has no state of its own"))
        self._has_callback = self._metrics.callbacks is not None
        with jax.default_device(self._device):
            with self._blame_env("building"):
                self._env = env_factory.make(self._worker_index, 0).unwrapped
                spaces = self._env.observation_space, self._env.action_space
                env_specs = specs_of(*spaces, settings.action_mask_key, settings.action_bound)
            self._check_spaces(env_specs)
            self._set_up_hindsight(self._env, self._num_envs, specs, is_jax_env=True)
            policy = TracedPolicy(settings, specs, self._exploration.samples_policy)
            self._policy_inputs = policy.blank_inputs
            with self._blame_env("compiling"):
                self._compile(policy)

        self._inference: Inference | None = None  # Only the initial priorities need it.
        if settings.replay_buffer_config.worker_side_prioritization:
            self._inference = Inference(settings, specs)
            self._initial_priorities = InitialPriorities(layout, self._num_envs, self._inference)

    def collect(
        self, request: RolloutRequest, time_limit_s: float = math.inf, stop: Callable[[], bool] | None = None
    ) -> Fragment:
        """Steps every env `request.vector_steps` times, and returns the experience as a fragment.

        It ends early, after a call of the compiled loop, when `time_limit_s` is nearly up or `stop()` is true. The
        steps do not depend on how they are divided into calls, so a seeded run repeats.
        """
        started_at = time.perf_counter()
        self._load_policy(request)
        draws = self._exploration.plan(request.env_steps, request.vector_steps)
        first_key = self._rng.integers(2**32, size=2, dtype=np.uint32)
        made = 0
        elapsed_s = 0.0
        while made < request.vector_steps:
            affordable = max(1, int(min(time_limit_s - elapsed_s, MAX_CALL_S) / self._step_s))
            steps = min(request.vector_steps - made, self._loop.max_steps, affordable)
            key = first_key + np.array([0, made], np.uint32)
            with self._blame_env("stepping"):
                self._record(self._run(self._part_of(draws, made, steps), key, steps), steps)
            made += steps
            elapsed_s = time.perf_counter() - started_at
            if (stop is not None and stop()) or elapsed_s >= ENOUGH_OF_TIME_LIMIT * time_limit_s:
                break

        # The envs and the policy are one program, so all of its time counts as the env's.
        stepped_at = time.perf_counter()
        fragment = self.fragment()
        return fragment._replace(env_s=stepped_at - started_at, inference_s=time.perf_counter() - stepped_at)

    def fragment(self) -> Fragment:
        """Returns all that has been recorded since the last fragment, checked and with its rewards clipped."""
        records = joined(self._records, self._record_specs.record)
        recording = Recording(records, joined(self._env_indices, np.dtype(np.int32)), self._steps, self._episodes)
        episode_metrics = self._episode_metrics
        self._records = []
        self._env_indices = []
        self._steps = 0
        self._episodes = []
        self._episode_metrics = []
        states = self._stored_states.take() if self._stored_states else None
        return self._fragment_of(recording, episode_metrics)._replace(states=states)

    def close(self) -> None:
        with self._blame_env("closing"):
            self._env.close()

    def _compile(self, policy: TracedPolicy) -> None:
        specs = self._record_specs
        self._loop = ScanLoop(self._env.jax_env, policy, self._exploration, self._settings, specs, self._has_callback)
        # The loop runs on the device of its carry. Its other arguments are NumPy arrays, which each call takes there.
        self._carry = jax.device_put(self._loop.first_carry(), self._device)
        convolves_on_cpu = self._device.platform == "cpu" and any(leaf.image_axes for leaf in specs.leaves)
        options = cpu_convolution_options() if convolves_on_cpu else None
        # The loop takes the draws in arrays of one size. These are filled anew for each call.
        self._padded_draws = jax.tree.map(self._padded_like, self._exploration.plan(0, 0))
        arguments = (self._carry, self._policy_inputs, self._padded_draws, np.zeros(2, np.uint32), np.int32(0))
        self._compiled = jax.jit(self._loop.run, donate_argnums=0).lower(*arguments).compile(options)

    def _padded_like(self, draws: np.ndarray) -> np.ndarray:
        return np.zeros((self._loop.max_steps, *draws.shape[1:]), jax.dtypes.canonicalize_dtype(draws.dtype))

    def _part_of(self, draws: Draws, start: int, steps: int) -> Draws:
        """Returns the draws of some of a fragment's steps, in arrays of the size that the loop was compiled for."""
        for padded, values in zip(self._padded_draws, draws, strict=True):
            if values is not None:
                padded[:steps] = values[start : start + steps]
        return self._padded_draws

    def _load_policy(self, request: RolloutRequest) -> None:
        """Loads the weights and the observation normaliser, if the request brings new ones."""
        if request.weights is not None:
            self._policy_inputs = self._policy_inputs._replace(weights=request.weights.vector)
            self.weights_version = request.weights.version
            if self._inference:
                self._inference.load_vector(request.weights.vector)
        if request.normaliser is not None:
            self._policy_inputs = self._policy_inputs._replace(normaliser=request.normaliser)
            if self._inference:
                self._inference.load_normaliser(request.normaliser)

    def _run(self, draws: Draws, first_key: np.ndarray, steps: int) -> Columns:
        """Calls the compiled loop, and returns its new records. On a CPU they are views, valid until the next call."""
        started_at = time.perf_counter()
        self._carry = self._compiled(self._carry, self._policy_inputs, draws, first_key, np.int32(steps))
        num_records = int(self._carry.num_records)
        self._step_s = (time.perf_counter() - started_at) / steps
        return jax.tree.map(lambda column: np.asarray(column)[:num_records], self._carry.columns)

    def _record(self, columns: Columns, steps: int) -> None:
        """Copies the columns into records, and reports the episodes that have ended."""
        specs = self._record_specs
        records = np.zeros(len(columns.kind), specs.record)
        for field, leaf, values in zip(specs.obs_fields, specs.leaves, columns.obs, strict=True):
            check_fits_dtype(leaf, values)
            records[field] = values
        records["kind"] = columns.kind
        starts = np.flatnonzero(columns.kind == StepType.START)
        step_fields = ["action", "reward", *specs.extra_fields.values()]
        for field, values in zip(step_fields, [columns.action, columns.reward, *columns.extras], strict=True):
            records[field] = values
            records[field][starts] = 0  # The loop has left older values there.
        self._records.append(records)
        self._env_indices.append(columns.env.copy())
        if self._stored_states:
            self._stored_states.add(columns.kind, columns.env, columns.state)
        self._steps += steps * self._num_envs
        self._end_episodes(columns, np.flatnonzero(columns.kind > StepType.STEP))

    def _end_episodes(self, columns: Columns, ends: np.ndarray) -> None:
        """Reports the episodes whose last records are at `ends`.

        The loop has reduced each episode's infos already, and any reduction of a single value gives that value. So
        to the metrics, an episode is one step of an env, and they take as many at once as there are envs.
        """
        batch = self._num_envs if columns.info_metrics else max(1, len(ends))
        for start in range(0, len(ends), batch):
            some = ends[start : start + batch]
            returns, lengths = columns.episode_return[some].tolist(), columns.episode_length[some].tolist()
            episodes = list(zip(returns, lengths, strict=True))
            infos = BatchInfo({key: column[some] for key, column in columns.info.items()}, len(some))
            if self._has_callback:
                self._end_one_by_one(columns, some, episodes, infos)
                continue
            if columns.info_metrics:
                reduced = {key: np.resize(column[some], batch) for key, column in columns.info_metrics.items()}
                self._metrics.read_steps(BatchInfo(reduced, batch), skipped=np.arange(len(some), batch))
            self._episode_metrics += self._metrics.end_episodes(np.arange(len(some)), episodes, infos)
            self._episodes += episodes

    def _end_one_by_one(
        self, columns: Columns, ends: np.ndarray, episodes: list[tuple[float, int]], infos: BatchInfo
    ) -> None:
        """Reports episodes through the user's callback, which is told the env of each."""
        for row, (end, episode) in enumerate(zip(ends, episodes, strict=True)):
            env = int(columns.env[end])
            self._metrics.read_step(env, {key: column[end] for key, column in columns.info_metrics.items()})
            if metrics := self._metrics.end_episode(env, *episode, infos.of(row)):
                self._episode_metrics.append(metrics)
            self._episodes.append(episode)


def _simulator_device(settings: Settings) -> jax.Device:
    """Returns the runner's own GPU if it has one, and otherwise the CPU."""
    if not (settings.num_env_runners and settings.num_gpus_per_env_runner):
        return inference_device()
    try:
        return jax.local_devices(backend="gpu")[0]
    except (RuntimeError, AssertionError) as error:
        raise RunError(
            f"num_gpus_per_env_runner is {settings.num_gpus_per_env_runner:g}, but JAX cannot use a GPU for the env: "
            f"{error}\n`headrace doctor` on the runner's machine says why. To use the CPU, remove the key."
        ) from error
