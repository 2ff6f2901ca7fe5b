"""Turns an experiment's settings and its env's spaces into a plan, from which each role is built."""

import math
import secrets
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from headrace.actors.policy.numpy_policy import MAX_NUMPY_PRODUCTS, NumpyInference
from headrace.buffer.layout import Layout
from headrace.buffer.limiter import ERROR_BUFFER_ROUNDS, RateLimiterConfig
from headrace.buffer.plan import ReplayPlan
from headrace.buffer.sampler import BatchSource
from headrace.configs import result_keys
from headrace.configs.networks.sizes import count_networks
from headrace.configs.schema.common import Settings
from headrace.configs.schema.memory import with_memory
from headrace.core.specs import Specs

if TYPE_CHECKING:
    from headrace.actors.base_runner import BaseRunner
    from headrace.actors.envs.factory import EnvFactory
    from headrace.actors.evaluator import Evaluator
    from headrace.buffer.episodes import Episodes
    from headrace.learner.learner import Learner

# A fragment may have this many env steps, or with many envs this many steps of each.
MAX_FRAGMENT_STEPS = 2048
MAX_FRAGMENT_VECTOR_STEPS = 64
# For the second limit, the replay must hold this many rounds, so that none overwrites rows that were never sampled.
MIN_ROUNDS_IN_REPLAY = 8
MAX_FRAGMENT_BYTES = 4 << 20
MAX_BLOCK_UPDATES = 512
MAX_BLOCK_BYTES = 16 << 20
# Two blocks are on the device, two are prefetched, and one is being sampled.
MAX_BLOCKS_IN_FLIGHT = 5
# Messages and large weights cost up to 30 ms a round, so longer rounds than this would only add policy lag.
MAX_ROUND_S = 0.4
# A slow env's fragments end after this long, which keeps its weights fresh and the run quick to stop.
MAX_FRAGMENT_S = 0.5
# With hundreds of runners both times grow, so that the coordinator gets no more fragments a second than this.
MAX_FRAGMENTS_PER_S = 250
# In one process there are no messages to pay for, so rounds need only be long enough to fuse the updates.
MAX_LAG_IN_PROCESS = 64
# With hindsight and discrete actions, fresher weights save env steps: about a quarter of them on bit flipping.
MAX_LAG_IN_PROCESS_WITH_GOALS = 16
# The multiplications for one batch in the widest layer, up to which one thread is the fastest.
MAX_ONE_THREAD_PRODUCTS = 1 << 20
# The count of an algorithm's weights may cover two critics beside the policy.
MOST_NETWORKS_COUNTED = 3


@dataclass(frozen=True)
class Plan:
    """Holds all that the roles need, except the env, and builds them.

    Each role is imported only when it is built, in its own process, so that the driver loads neither JAX nor Numba.
    """

    settings: Settings
    replay: ReplayPlan
    seed: int
    first_step: int = 0  # it is mixed into the seeds, so that a resumed run does not repeat its first episodes

    @property
    def specs(self) -> Specs:
        return self.replay.layout.specs

    @property
    def streams_per_runner(self) -> int:
        """The rows of a runner's policy input: one for each env, or for each possible agent of each env."""
        return self.settings.num_envs_per_env_runner * self.specs.streams_per_env

    @property
    def bytes_in_flight(self) -> int:
        """The most memory that fragments and blocks take on their way between the roles."""
        limits = self.replay.limiter_config
        fragment_steps = max(limits.max_fragment_steps, limits.envs_per_runner)
        records_per_step = 2 * self.specs.streams_per_env  # a step that ends an episode has two records for each agent
        fragment_bytes = fragment_steps * records_per_step * self.specs.record.itemsize
        block_bytes = limits.max_block_updates * self.settings.rows_per_batch * self.replay.layout.sampled_row_bytes
        return limits.runners * fragment_bytes + MAX_BLOCKS_IN_FLIGHT * block_bytes

    @property
    def store_bytes_needed(self) -> int:
        """The size of object store that the full replay and the messages need."""
        return sum(layout.chunks_bytes() for layout in self.replay.layouts) + self.bytes_in_flight

    @property
    def max_fragment_s(self) -> float:
        """The time after which a runner on Ray sends what it has."""
        return max(MAX_FRAGMENT_S, _time_to_serve_runners(self.settings))

    @property
    def has_small_updates(self) -> bool:
        """Whether updates are so small that a second XLA thread would gain nothing, and only spin as it waits."""
        settings = self.settings
        leaves = self.specs.leaves
        if settings.own_code or settings.fake_gpus or any(leaf.image_axes for leaf in leaves):
            return False
        inputs = settings.frame_stack * sum(sum(leaf.classes) or math.prod(leaf.shape) for leaf in leaves)
        widest = max(settings.configured_layer_widths, default=1)
        return settings.steps_per_batch * widest * max(widest, inputs) <= MAX_ONE_THREAD_PRODUCTS

    def make_learner(self) -> "Learner":
        from headrace.learner.learner import Learner

        return Learner(
            self.settings,
            self.specs,
            frames_per_row=self.replay.layout.frames_per_row,
            block_updates=self.replay.limiter_config.max_block_updates,
            seed=_role_seed(self.seed, "learner"),
        )

    def make_batch_source(self, replay: BatchSource, demos: "Episodes | None") -> BatchSource:
        """Returns what the learner samples: the replay, with demonstrations mixed into each batch if there are any."""
        if demos is None:
            return replay
        from headrace.buffer.mixing import DemonstrationMixer

        seed = [_role_seed(self.seed, "demonstrations"), self.first_step]
        return DemonstrationMixer(replay, self.replay, demos, self.settings.demonstrations_per_batch, seed)

    def translates_policy(self, env_factory: "EnvFactory") -> bool:
        """Returns whether the learner's process is to translate the policy to NumPy, to spare Ray's runners JAX.

        It is a forecast. If the policy cannot be translated after all, each runner builds its own a little later.
        """
        settings = self.settings
        needs_jax = settings.own_code or settings.replay_buffer_config.worker_side_prioritization
        if needs_jax or env_factory.gives_jax_env or any(leaf.image_axes for leaf in self.specs.leaves):
            return False
        policy_weights = count_networks(settings, self.specs).weights / MOST_NETWORKS_COUNTED
        return self.streams_per_runner * policy_weights <= MAX_NUMPY_PRODUCTS

    def make_numpy_policy(self) -> NumpyInference | None:
        """Returns the env runners' policy in a form that needs no JAX, or None if it has none."""
        from headrace.actors.exploration import Exploration
        from headrace.actors.policy.inference import Inference

        envs = self.streams_per_runner
        samples = Exploration(self.settings, self.specs, 0, envs, np.random.default_rng(0)).samples_policy
        return Inference(self.settings, self.specs, envs=envs, samples=samples).without_jax()

    def make_runner(
        self, env_factory: "EnvFactory", index: int, incarnation: int = 0, waits_for_policy: bool = False
    ) -> "BaseRunner":
        seed = [_role_seed(self.seed, "runner"), index, incarnation, self.first_step]
        if env_factory.gives_jax_env:
            from headrace.actors.scan.runner import ScanRunner

            return ScanRunner(env_factory, self.replay.layout, index, seed)
        from headrace.actors.runner import EnvRunner

        return EnvRunner(env_factory, self.replay.layout, index, seed, waits_for_policy=waits_for_policy)

    def make_evaluator(self, env_factory: "EnvFactory", index: int, worker_index: int = 0) -> "Evaluator":
        from headrace.actors.evaluator import Evaluator

        seed = [_role_seed(self.seed, "evaluator"), index, self.first_step]
        return Evaluator(env_factory, self.specs, seed, self.settings.evaluation_config.explore, worker_index)


def make_plan(
    settings: Settings,
    specs: Specs,
    stop: dict[str, float],
    default_seed: int | None = None,
    capacity: int | None = None,
) -> Plan:
    """Returns a run's plan. Its seed is the config's, or else `default_seed`, or else a random one.

    `capacity` replaces the config's, for an offline run, whose replay is as large as its data.
    """
    seed = settings.seed if settings.seed is not None else default_seed
    if seed is None:
        seed = secrets.randbits(31)
    layout = _replay_layout(settings, with_memory(specs, settings), capacity)
    # Ape-X reports the returns of the third of its runners that explores least.
    reporting_runners = math.ceil(settings.runners / 3) if settings.ape_x else settings.runners
    replay = ReplayPlan(
        layout,
        settings.shards,
        _limiter_config(settings, layout, stop),
        batch_size=settings.rows_per_batch - settings.demonstrations_per_batch,
        beta=settings.beta_schedule,
        filters_observations=_filters_observations(settings),
        episode_window=settings.metrics_num_episodes_for_smoothing,
        first_reporting_runner=settings.runners - reporting_runners,
        seed=_role_seed(seed, "replay"),
        traces=settings.profile,
    )
    return Plan(settings, replay, seed)


def _replay_layout(settings: Settings, specs: Specs, capacity: int | None) -> Layout:
    buffer = settings.replay_buffer_config
    shortest, longest = settings.n_steps
    relabelled_shape = (settings.hindsight.n_sampled_goal, longest) if settings.hindsight else ()
    return Layout(
        replace(specs, relabelled_shape=relabelled_shape),
        capacity=capacity or buffer.capacity,
        n_step=longest,
        gamma=settings.gamma,
        frame_stack=settings.frame_stack,
        alpha=buffer.alpha if buffer.prioritized else 0.0,
        eps=buffer.prioritized_replay_eps,
        shortest_n_step=shortest if shortest < longest else None,
    )


def _max_policy_lag(settings: Settings, specs: Specs) -> int:
    if settings.num_env_runners > 0:
        return settings.max_policy_lag
    needs_fresh_weights = settings.hindsight and specs.action.discrete
    return min(settings.max_policy_lag, MAX_LAG_IN_PROCESS_WITH_GOALS if needs_fresh_weights else MAX_LAG_IN_PROCESS)


def _limiter_config(settings: Settings, layout: Layout, stop: dict[str, float]) -> RateLimiterConfig:
    on_ray = settings.num_env_runners > 0
    max_lag = _max_policy_lag(settings, layout.specs)

    agents = layout.specs.streams_per_env  # An env step gives up to so many transitions.
    steps_of_many_envs = min(
        MAX_FRAGMENT_VECTOR_STEPS * settings.num_envs_per_env_runner,
        layout.capacity // (MIN_ROUNDS_IN_REPLAY * settings.runners * agents),
    )
    fragment_steps = max(MAX_FRAGMENT_STEPS // agents, steps_of_many_envs)
    fragment_steps = min(fragment_steps, MAX_FRAGMENT_BYTES // (agents * layout.specs.record.itemsize))
    if settings.optimizer.max_weight_sync_delay:
        fragment_steps = min(fragment_steps, settings.optimizer.max_weight_sync_delay)
    batch_bytes = settings.rows_per_batch * layout.sampled_row_bytes
    block_updates = min(max_lag // ERROR_BUFFER_ROUNDS, MAX_BLOCK_UPDATES, MAX_BLOCK_BYTES // batch_bytes)

    step_limit = stop.get(result_keys.STEPS)
    return RateLimiterConfig(
        updates_per_step=settings.updates_per_env_step,
        learning_starts=settings.num_steps_sampled_before_learning_starts,
        runners=settings.runners,
        envs_per_runner=settings.num_envs_per_env_runner,
        max_policy_lag=max_lag,
        max_fragment_steps=fragment_steps,
        max_block_updates=max(1, block_updates),
        max_round_s=max(MAX_ROUND_S, _time_to_serve_runners(settings)) if on_ray else None,
        step_limit=None if step_limit is None else max(0, math.ceil(step_limit)),
        starts_short=_filters_observations(settings),
        steps_ahead=on_ray and not settings.optimizer.max_weight_sync_delay,  # they would exceed that limit
    )


def _time_to_serve_runners(settings: Settings) -> float:
    """Returns the seconds in which the coordinator takes a fragment from every runner without being overloaded."""
    # A runner that collects for too long is taken to have hung.
    return min(settings.runners / MAX_FRAGMENTS_PER_S, settings.env_runner_health_probe_timeout_s / 2)


def _filters_observations(settings: Settings) -> bool:
    return settings.observation_filter == "MeanStdFilter"


def _role_seed(seed: int, role: str) -> int:
    """Derives an independent seed for one role from the run's."""
    return int(np.random.SeedSequence([*role.encode(), seed]).generate_state(1)[0])
