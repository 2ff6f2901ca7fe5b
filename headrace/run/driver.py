"""Runs the training iterations of one pipeline, and decides when to evaluate, to write a checkpoint and to stop.

The pipeline does the acting and the learning. The driver lets it train until an iteration is complete, and then logs
that iteration's result. `Driver.step` is the place to start reading.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Protocol

from headrace.buffer.reshard import fits_as_it_is
from headrace.checkpoint import exact_values
from headrace.checkpoint.manifest import Manifest
from headrace.checkpoint.store import Checkpoint, checkpoint_name
from headrace.configs import result_keys
from headrace.core.messages import PolicySnapshot, RunStats
from headrace.core.outages import StorageError
from headrace.core.paths import as_remote, is_remote
from headrace.errors import EnvError, RunError
from headrace.run.evaluations import POLL_S, Evaluations
from headrace.run.interrupts import Interrupts
from headrace.run.pipeline.base import Pipeline
from headrace.run.preparation.prepared import Prepared
from headrace.run.reporting.bottleneck import TimeAccount, verdict
from headrace.run.reporting.metric_names import MetricNames
from headrace.run.reporting.progress_line import Status
from headrace.run.reporting.result_callback import ResultCallback
from headrace.run.reporting.results import FlatResult, reached, training_result
from headrace.run.reporting.run_notices import RunNotices
from headrace.run.reporting.schedules import scheduled_values
from headrace.run.saving.best import BestPolicy
from headrace.run.saving.checkpoint_score import score_function
from headrace.run.saving.directory import RunDirectory
from headrace.run.saving.saver import Saver, ScoreFunction
from headrace.run.timers import Position, Timer

RESTARTS = "fault_tolerance/num_remote_worker_restarts"
RESTORES = "fault_tolerance/num_restores"

# Shows progress within an iteration. It gets a function, so that a result is computed only when one is displayed.
ShowProgress = Callable[[Callable[[], Status]], None]


class Observer(Protocol):
    """Follows a run's results, as the profiler's trace and Weights & Biases do."""

    def note(self, result: FlatResult, pipeline: Pipeline, /) -> None:
        """Takes note of a result that has just been logged."""


class Driver:
    """Advances one pipeline an iteration at a time. `Training` makes a new driver whenever it replaces the pipeline."""

    def __init__(
        self,
        prepared: Prepared,
        pipeline: Pipeline,
        directory: RunDirectory,
        interrupts: Interrupts,
        start: Checkpoint | None,
        restores: int,
        observers: Sequence[Observer] = (),
    ) -> None:
        """Takes over a pipeline that was restored from `start`. `restores` counts the run's recoveries so far."""
        self._experiment = prepared.experiment
        self._plan = prepared.plan
        self._settings = prepared.plan.settings
        self._checkpoint_config = prepared.experiment.options.checkpoint_config
        self._pipeline = pipeline
        self._directory = directory
        self._interrupts = interrupts
        self._restores = restores
        self._observers = observers
        if is_remote(directory.path):
            as_remote(directory.path).retrier.is_urgent = lambda: bool(interrupts.received)

        self.last_result: FlatResult = start.manifest.result if start else {}
        self.has_logged = False  # whether `last_result` is this driver's, and not the checkpoint's
        self.finished = False
        self._is_ending = False  # the run was cut short, and only its checkpoint is still wanted
        self._earlier_restarts = self.last_result.get(RESTARTS, 0)
        self._updates_at_start = start.manifest.updates if start else 0
        self._has_legacy_networks = bool(start and start.manifest.has_legacy_networks)
        self._trained_at_start = _transitions_trained(start.manifest) if start else 0

        # `checkpoint` is the run's complete checkpoint of `last_result`, if there is one.
        is_own = start and start.path.parent.absolute() == directory.path
        self.checkpoint: Path | None = start.path if start and is_own else None
        # New checkpoints can link to the chunk files of `start`, unless its replay had to be resharded.
        linkable = start.files if start and fits_as_it_is(start.shards(), self._plan.replay.layouts) else None
        self.saver = Saver(directory, self._checkpoint_config, linkable, patience_s=self._settings.stall_timeout_s)

        self._last_stats = pipeline.drain(hurry=False)  # the totals from which `last_result` was computed
        self._iteration_started_at = time.monotonic()
        self._paused_at: float | None = self._iteration_started_at
        self._time_account = TimeAccount(self._last_stats, self._logged_time_s, self._settings.runners)
        self._notices = RunNotices(self._experiment, self._plan.specs)
        self._notices.at_start(self._last_stats)

        position = Position(self._current_iteration, result_keys.steps_of(self.last_result), self._logged_time_s)
        self._evaluation_timer = Timer(self._settings.evaluation_interval, position)
        self._checkpoint_timer = Timer(self._checkpoint_config.checkpoint_frequency, position)
        self._evaluations: Evaluations | None = None
        if self._settings.evaluators:
            best = BestPolicy(directory, pipeline.weight_layout)
            self._evaluations = Evaluations(prepared.experiment, pipeline, interrupts, best, self.last_result)
        self._callback = ResultCallback(self._settings, self.last_result)
        self._exact_values = exact_values.encode_arguments(self._settings)
        self._metric_names = MetricNames(
            start.manifest.metric_names if start else {},
            keep=[*self._experiment.stop, self._checkpoint_config.checkpoint_score_attribute],
        )

    def step(self, show: ShowProgress, then_pause: bool = False) -> FlatResult:
        """Trains for one iteration, evaluates and saves if that is due, and returns the result that it logged.

        With `then_pause`, nothing trains and no time is counted until the next call.
        """
        self._resume_clock()
        self._is_ending = False
        self.finished = False
        iteration = self._current_iteration

        stats = self._train_iteration(show)
        if then_pause:
            stats = self._pipeline.drain(hurry=False)
        self._evaluate(stats, due=self._evaluation_timer.is_due(self._position(stats)), wait=then_pause)
        self._end_iteration(stats)

        logged = Position(iteration, self._last_stats.steps, self._logged_time_s)
        if self.finished or self._checkpoint_timer.is_due(logged):
            self.save(at_rest=self.finished or then_pause)
            self._checkpoint_timer.restart(self._position(self._last_stats))
        self.saver.is_free(wait_s=0)  # reports a background save that has failed
        if then_pause or self.finished:
            self._paused_at = time.monotonic()
        if self._callback.failure:
            raise RunError(str(self._callback.failure))
        return self.last_result

    def save(self, at_rest: bool) -> Path:
        """Writes a checkpoint of the last iteration, unless there is one, and returns its path.

        With `at_rest`, training stays paused and the checkpoint is complete on return. Otherwise it is written in the
        background while training continues.
        """
        if self.checkpoint:
            return self.checkpoint
        self._wait_for_saver()
        path = self._directory.path / checkpoint_name(self.last_result[result_keys.ITERATION])
        if path != self.saver.last_written or not path.exists():  # a background save may have just written it
            snapshot = self._pipeline.snapshot(self._settings.store_buffer_in_checkpoints, at_rest)
            self.saver.start(self._make_manifest(self.last_result), snapshot, self._score_function(snapshot.policy))
            if not at_rest:
                return path
            self._wait_for_saver(must_have_worked=True)
        self.checkpoint = path
        return path

    def save_last_state(self) -> Path | None:
        """Ends an iteration that an error or a signal has cut short, and saves the run as it stands.

        It returns None if nothing has been trained, or if the state is not fit to be saved. If remote storage has
        failed, the checkpoint is written to the local disk.
        """
        if self.checkpoint and self._paused_at:  # nothing has happened since it was written
            return self.checkpoint
        if not self._pipeline.is_sound:
            return None
        self._resume_clock()
        self._is_ending = True
        stats = self._pipeline.drain(hurry=True)
        if stats.env_steps != self._last_stats.env_steps or stats.updates != self._last_stats.updates:
            self._log(self._make_result(stats), stats)
        self._paused_at = time.monotonic()
        if not self.last_result:
            return None
        try:
            return self.save(at_rest=True)
        except StorageError:
            return self._save_unsent()

    def change_settings(self, changes: Mapping[str, object]) -> None:
        """Takes over new values for the logs and the checkpoints. The caller tells the pipeline."""
        self._settings = self._settings.model_copy(update=changes)
        self._experiment = replace(self._experiment, settings=self._settings)
        self._directory.rewrite_config(self._experiment)

    def bottleneck(self) -> str | None:
        """Returns a line about where the time went, or None if no time has passed."""
        fractions = self._time_account.at_end(self._last_stats, self._logged_time_s)
        return verdict(fractions, self._settings) if fractions else None

    def warn_if_no_update(self) -> None:
        """Warns if the run, which is ending, has not come to its first update."""
        self._notices.at_end(self._last_stats)

    @property
    def _current_iteration(self) -> int:
        return self.last_result.get(result_keys.ITERATION, 0) + 1

    @property
    def _logged_time_s(self) -> float:
        return self.last_result.get(result_keys.TIME, 0)

    @property
    def _steps_per_iteration(self) -> int:
        return max(1, self._settings.min_sample_timesteps_per_iteration)

    @property
    def _step_limit(self) -> int | None:
        return self._plan.replay.limiter_config.step_limit

    def _position(self, stats: RunStats) -> Position:
        seconds = self._logged_time_s + time.monotonic() - self._iteration_started_at
        return Position(self._current_iteration, stats.steps, seconds)

    def _train_iteration(self, show: ShowProgress) -> RunStats:
        """Trains until the iteration has its steps, updates and seconds, or a limit, a signal or a timer ends it."""
        settings = self._settings
        step_limit = self._step_limit
        seconds_left = self._experiment.stop.get(result_keys.TIME, math.inf) - self._logged_time_s
        target_steps = self._last_stats.steps + self._steps_per_iteration

        stats = self._last_stats
        while True:
            try:
                stats = self._pipeline.advance(self._next_stop(stats, target_steps))
            except EnvError:
                # A signal may also have killed the env's simulator, and that must not cost the checkpoint.
                if not self._interrupts.received:
                    raise
            seconds = time.monotonic() - self._iteration_started_at
            self._time_account.note(stats, self._logged_time_s + seconds)
            show(partial(self._make_status, stats))

            at_limit = seconds >= seconds_left or (step_limit is not None and stats.steps >= step_limit)
            if at_limit or self._interrupts.received or self._timer_has_run_out(stats):
                return stats
            if self.saver.rolling_is_due:
                self._save_rolling(stats)
            trained = (stats.updates - self._last_stats.updates) * settings.train_batch_size
            is_complete = (
                stats.steps >= target_steps
                and seconds >= (settings.min_time_s_per_iteration or 0)
                and trained >= settings.min_train_timesteps_per_iteration
            )
            if is_complete or self._interrupts.received:
                return stats

    def _next_stop(self, stats: RunStats, target_steps: int) -> int | None:
        """Returns the next env step at which the iteration may end, or None if that does not depend on env steps."""
        step_limit = self._step_limit
        stops = (target_steps, self._evaluation_timer.due_at_step, self._checkpoint_timer.due_at_step)
        upper_end = math.inf if step_limit is None else step_limit
        return min((int(step) for step in stops if stats.steps < step < upper_end), default=step_limit)

    def _timer_has_run_out(self, stats: RunStats) -> bool:
        """Returns whether a checkpoint, or an evaluation that can start now, is due by env steps or by seconds."""
        now = self._position(stats)
        evaluates = self._evaluation_timer.has_run_out(now) and self._evaluations and not self._evaluations.is_busy
        has_advanced = stats.env_steps > self._last_stats.env_steps or stats.updates > self._last_stats.updates
        return has_advanced and bool(evaluates or self._checkpoint_timer.has_run_out(now))

    def _evaluate(self, stats: RunStats, due: bool, wait: bool) -> None:
        def make_manifest() -> Manifest:
            return self._make_manifest(self._make_result(stats))

        if self._evaluations and self._evaluations.update(stats, make_manifest, due=due, wait=wait):
            self._evaluation_timer.restart(self._position(stats))

    def _evaluate_at_end(self, stats: RunStats) -> None:
        self._evaluate(stats, due=True, wait=True)

    def _end_iteration(self, stats: RunStats) -> None:
        """Logs the iteration's result with what `on_train_result` adds to it, and sets `finished` if the run is over.

        The callback is called once for each iteration. It sees the result that is logged, unless it stops the run.
        """
        stop = self._experiment.stop
        result = self._make_result(stats)
        is_stopping = bool(self._interrupts.received or reached(result, stop))
        added = {} if is_stopping else self._callback.call(result)
        if is_stopping or self._callback.failure or reached(added, stop):
            # Steps that are still under way change the result, so the stop is decided again once they have arrived.
            stats = self._pipeline.drain(hurry=bool(self._interrupts.received))
            if not self._interrupts.received:
                self._evaluate_at_end(stats)
            result = self._make_result(stats)
            if is_stopping:
                added = self._callback.call(result)
            self.finished = bool(self._interrupts.received or self._callback.failure or reached(result | added, stop))
        self._log(result | self._metric_names.of_callback(added), stats)

    def _make_status(self, stats: RunStats) -> Status:
        result = self._make_result(stats)
        fractions = self._time_account.while_learning(stats, result[result_keys.TIME])
        return Status(result, stats.warm_up_end if stats.is_warming_up else None, fractions)

    def _make_result(self, stats: RunStats) -> FlatResult:
        """Returns the result that the current iteration would have if it ended now, with these totals."""
        seconds = time.monotonic() - self._iteration_started_at
        batch_size = self._settings.train_batch_size
        trained = self._trained_at_start + (stats.updates - self._updates_at_start) * batch_size
        result = {
            result_keys.ITERATION: self._current_iteration,
            result_keys.TIME: self._logged_time_s + seconds,
            result_keys.CLOCK: time.time(),
            **training_result(self._last_stats, stats, seconds, batch_size, trained_lifetime=trained),
            "learners/compile_time_s": self._pipeline.compile_time_s,
            RESTARTS: self._earlier_restarts + self._pipeline.restarts,
            "fault_tolerance/num_healthy_workers": self._pipeline.healthy_runners,
            RESTORES: self._restores,
            **(self._evaluations.metrics if self._evaluations else {}),
        }
        # A user's algorithm may report a learning rate itself, and then knows better.
        for key, value in scheduled_values(self._settings, stats.steps).items():
            result.setdefault(key, value)
        return self._metric_names.of_episodes(result)

    def _log(self, result: FlatResult, stats: RunStats) -> None:
        """Writes a result to the logs and starts the next iteration, which includes the time that logging takes."""
        self._iteration_started_at += result[result_keys.TIME] - self._logged_time_s
        self.last_result = result
        self.has_logged = True
        self.checkpoint = None
        self._last_stats = stats
        self._directory.write(result)
        if not self._is_ending:
            self._notices.at_result(result, stats)
            for observer in self._observers:
                observer.note(result, self._pipeline)

    def _resume_clock(self) -> None:
        """Ends a pause, and leaves its length out of the iteration's time."""
        if self._paused_at:
            self._iteration_started_at += time.monotonic() - self._paused_at
        self._paused_at = None

    def _save_rolling(self, stats: RunStats) -> None:
        """Starts a checkpoint in the middle of an iteration. Its result is logged only if a run resumes from it."""
        result = self._make_result(stats)
        path = self._directory.path / checkpoint_name(result[result_keys.ITERATION], stats.steps)
        if stats.steps > self._last_stats.steps and path != self.saver.last_written:
            snapshot = self._pipeline.snapshot(self._settings.store_buffer_in_checkpoints, at_rest=False)
            self.saver.start(self._make_manifest(result), snapshot, lambda: None, rolling_at_step=stats.steps)

    def _save_unsent(self) -> Path:
        """Writes a checkpoint of the last iteration to the local folder that stands in for the remote one."""
        snapshot = self._pipeline.snapshot(self._settings.store_buffer_in_checkpoints, at_rest=True)
        manifest = self._make_manifest(self.last_result)
        path = self.saver.start(manifest, snapshot, self._score_function(snapshot.policy), unsent=True)
        self._wait_for_saver(must_have_worked=True)
        self.checkpoint = path
        return path

    def _wait_for_saver(self, must_have_worked: bool = False) -> None:
        while not self.saver.is_free(POLL_S, must_have_worked=must_have_worked):
            self._pipeline.watch()

    def _score_function(self, policy: PolicySnapshot) -> ScoreFunction:
        def is_cut_short() -> bool:
            return bool(self._interrupts.received) or self._is_ending

        key = self._checkpoint_config.checkpoint_score_attribute or ""
        return score_function(key, self.last_result, policy, self._pipeline, is_cut_short)

    def _make_manifest(self, result: FlatResult) -> Manifest:
        return Manifest(
            iteration=result[result_keys.ITERATION],
            run=self._settings.run,
            config=self._experiment.config_json(),
            exact_values=self._exact_values,
            metric_names=self._metric_names.to_json(),
            source_directory=str(self._experiment.directory or Path.cwd()),
            specs=self._plan.specs,
            seed=self._plan.seed,
            result=result,
            has_legacy_networks=self._has_legacy_networks,
        )


def _transitions_trained(manifest: Manifest) -> int:
    """Returns how many transitions a checkpoint's updates have trained on, whatever their batch sizes were."""
    # Through Ray, the learner continues for a moment between the result and the checkpoint.
    updates_since_result = manifest.updates - manifest.result[result_keys.UPDATES]
    return manifest.result[result_keys.TRAINED] + updates_since_result * manifest.config["train_batch_size"]
