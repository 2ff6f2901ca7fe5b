"""What the two env runners share: `EnvRunner` for Python envs, and `ScanRunner` for JAX envs."""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import numpy as np

from headrace.actors.envs.failures import blaming_env
from headrace.actors.envs.seeding import seed_global_generators
from headrace.actors.episode_callbacks import EpisodeCallbacks
from headrace.actors.episode_metrics import EpisodeMetrics
from headrace.actors.hindsight.goal_functions import GoalFunctions, LocalGoalFunctions, in_subprocesses
from headrace.actors.hindsight.relabeller import Relabeller
from headrace.actors.initial_priorities import InitialPriorities
from headrace.actors.record_checks import check_records, clip_rewards
from headrace.actors.recorder import Recording
from headrace.configs.schema.common import Settings
from headrace.core.messages import Fragment, RolloutRequest
from headrace.core.return_stats import RunningReturns
from headrace.core.running_stats import RunningMeanStd
from headrace.core.specs import Specs
from headrace.errors import EnvError, RunError


class BaseRunner(ABC):
    """Seeds an env runner, names its env in errors, and makes fragments of what it records."""

    def __init__(
        self,
        settings: Settings,
        specs: Specs,
        index: int,
        seed: list[int] | int,
        evaluates: bool = False,
        worker_index: int | None = None,
    ) -> None:
        if worker_index is None:
            worker_index = index + 1 if settings.num_env_runners else 0
        self.index = index
        self.weights_version = -1
        self._settings = settings
        self._evaluates = evaluates
        self._worker_index = worker_index
        # The records get hindsight's field only once their episodes have ended.
        self._record_specs = replace(specs, extras=() if evaluates else specs.extras, relabelled_shape=())
        self._env_name = _env_name(worker_index, evaluates)
        self._error_advice: str | None = None
        self._initial_priorities: InitialPriorities | None = None
        self._relabeller: Relabeller | None = None
        self._has_env_failed = False
        self._returns = RunningReturns(settings.gamma) if settings.scale_rewards and not evaluates else None

        self._rng = np.random.default_rng(seed)
        # Each env adds its index to the env seed, and the sum must still fit in 31 bits.
        seeds = self._rng.integers(2**31 - settings.num_envs_per_env_runner, size=2).tolist()
        self._env_seed, self._policy_seed = seeds
        if evaluates or settings.seed is not None:
            seed_global_generators(self._env_seed)

    @abstractmethod
    def collect(
        self, request: RolloutRequest, time_limit_s: float = math.inf, stop: Callable[[], bool] | None = None
    ) -> Fragment:
        """Steps every env `request.vector_steps` times, or until `time_limit_s` has passed or `stop()` is true."""

    @abstractmethod
    def fragment(self) -> Fragment:
        """Returns all that has been recorded since the last fragment, also after an env has raised."""

    @abstractmethod
    def close(self) -> None:
        """Closes the envs."""

    def _check_spaces(self, env_specs: Specs) -> None:
        if env_specs != replace(self._record_specs, extras=()):
            raise EnvError(
                f"{self._env_name} has other spaces than the first env that was built. Give every env of a run "
                "the same observation and action spaces."
            )

    def _make_metrics(self, num_envs: int, env: object) -> EpisodeMetrics:
        """Returns what computes the episodes' metrics, with the user's callbacks, which get `env` as an argument."""
        settings = self._settings
        with self._blame_env("making the callbacks for"):
            callbacks = EpisodeCallbacks.of(settings, self._record_specs, self._worker_index, self._evaluates, env)
        # Only the first runner warns, to avoid repeats.
        return EpisodeMetrics(settings, num_envs, callbacks, warns=self._worker_index <= 1 and not self._evaluates)

    def _set_up_hindsight(self, env: object, num_envs: int, specs: Specs, is_jax_env: bool = False) -> bool:
        """Returns whether this runner relabels goals. If so, `env` computes the rewards for all of its envs."""
        settings = self._settings
        if self._evaluates or not settings.hindsight:
            return False
        functions: GoalFunctions
        if is_jax_env:
            from headrace.actors.hindsight.jax_goal_functions import JaxGoalFunctions

            functions = JaxGoalFunctions(env)
        elif settings.gym_env_vectorize_mode == "ASYNC":
            functions = in_subprocesses(env)
        else:
            functions = LocalGoalFunctions(env)
        self._relabeller = Relabeller(settings, specs, num_envs, functions, self._rng, warns=self._worker_index <= 1)
        return True

    def _fragment_of(self, recording: Recording, episode_metrics: Sequence[dict[str, float]]) -> Fragment:
        """Checks the records, clips their rewards, and adds their initial priorities and their statistics.

        With hindsight, the fragment counts the steps that were just made, and has the records of the episodes that
        they ended.
        """
        records = recording.records
        env_indices = recording.env_indices
        check_records(records, env_indices, self._record_specs, self._env_name)
        obs_stats = self._observation_statistics(records)
        if self._relabeller:
            records, env_indices = self._relabelled(self._relabeller, recording)
        clip_rewards(records, self._settings.clip_rewards)
        priorities = self._compute_priorities(records, env_indices)
        return Fragment(
            runner=self.index,
            records=records,
            envs=env_indices,
            steps=recording.steps,
            agent_steps=recording.agent_steps,
            weights_version=self.weights_version,
            episodes=recording.episodes,
            priorities=priorities,
            obs_stats=obs_stats,
            return_stats=self._returns.add(records, env_indices) if self._returns else None,
            ended_at=time.time(),
            episode_metrics=episode_metrics,
            steps_held=self._relabeller.steps_held if self._relabeller else 0,
        )

    def _observation_statistics(self, records: np.ndarray) -> RunningMeanStd | None:
        if self._settings.observation_filter != "MeanStdFilter" or self._evaluates:
            return None
        if self._relabeller:
            return self._relabeller.observation_statistics(records)
        return RunningMeanStd.of(records, self._record_specs)

    def _relabelled(self, relabeller: Relabeller, recording: Recording) -> tuple[np.ndarray, np.ndarray]:
        """Returns the records that hindsight releases, and the env of each."""
        had_failed = self._has_env_failed
        try:
            with self._blame_env("relabelling goals with"):
                return relabeller.release(recording.records, recording.env_indices, recording.infos)
        except EnvError:
            if not had_failed:
                raise
        # An env that has failed may compute no rewards any more. Its first error is the one to report.
        return relabeller.no_records()

    def _compute_priorities(self, records: np.ndarray, env_indices: np.ndarray) -> np.ndarray | None:
        """Returns a priority for each transition that the records complete, or None if the replay is to choose."""
        if self._initial_priorities is None:
            return None
        priorities = self._initial_priorities.compute(records, env_indices)
        if not np.isfinite(priorities).all():
            raise RunError(
                f"an initial priority for {self._env_name} is NaN or infinite. Scale its observations and rewards."
            )
        return priorities

    @contextmanager
    def _blame_env(self, doing: str) -> Iterator[None]:
        """Returns a context in which any exception becomes an `EnvError` that names this runner's env."""
        try:
            with blaming_env(f"{doing} {self._env_name}", self._error_advice):
                yield
        except EnvError:
            self._has_env_failed = True
            raise


def _env_name(worker_index: int, evaluates: bool) -> str:
    """Returns what error messages call a runner's env."""
    if evaluates:
        return "the evaluation env"
    return f"the env of runner {worker_index}" if worker_index else "the env"
