"""Manages the life cycle of one run: its directory, its Ray instance, its pipeline, and recovery from failures.

A run goes through these stages:

1. Entering a `Training` locks the run directory, and finds the checkpoint to resume from, if there is one.
2. The first `with_driver` starts the pipeline, in this process or as Ray actors, and gives it to a `Driver`.
3. Each `with_driver` does one piece of work, usually an iteration. If a role is lost, a new pipeline is started from
   the last checkpoint. Any other error ends the work, once the run's state has been saved.
4. Leaving saves what is not yet saved, and shuts down the pipeline and Ray.
"""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from typing import Self, TypeVar

from headrace.checkpoint.store import MAX_READ_ATTEMPTS, Checkpoint, checkpoints_in, is_rolling
from headrace.cluster.joining import joined_ray
from headrace.cluster.local import local_ray, ray_is_running
from headrace.configs import result_keys
from headrace.core.checked_files import Damaged
from headrace.core.paths import Location
from headrace.core.schedules import Rates
from headrace.errors import HeadraceError, InputError, RoleFailed, RoleLost, RunError, RunnersStalled
from headrace.run.driver import RESTORES, Driver, Observer
from headrace.run.evaluations import POLL_S
from headrace.run.gpu_use import learner_gpus
from headrace.run.interrupts import Interrupts
from headrace.run.pipeline.base import Pipeline
from headrace.run.preparation.demonstrations import Demonstrations, demonstrations_for
from headrace.run.preparation.prepared import Prepared
from headrace.run.reporting.device_choice import log_device
from headrace.run.reporting.results import FlatResult, Result, nested, reached
from headrace.run.reporting.trace import Trace
from headrace.run.reporting.tracking import Tracking
from headrace.run.saving import resume
from headrace.run.saving.directory import RunDirectory
from headrace.run.saving.initial_networks import InitialNetworks

T = TypeVar("T")
log = logging.getLogger("headrace")


class Training:
    """Owns all that one run needs while it trains, for the length of a `with` block."""

    directory: RunDirectory
    start: Checkpoint | None  # the checkpoint from which the current pipeline was, or will be, restored
    pipeline: Pipeline  # set by the first `with_driver`

    def __init__(
        self,
        prepared: Prepared,
        output: Path,
        interrupts: Interrupts,
        resuming: bool = False,
        address: str | None = None,
        restore: Location | None = None,
    ) -> None:
        """Stores the arguments, and starts nothing.

        With `resuming`, `output` may hold a run already. `address` is that of a Ray cluster to join. `restore` is a
        checkpoint to start from if `output` has none.
        """
        self._prepared = prepared
        self._output = output
        self._interrupts = interrupts
        self._resuming = resuming
        self._address = address
        self._restore = restore or prepared.experiment.options.restore
        self._run_resources = ExitStack()  # closed when the run ends
        self._pipeline_resources = ExitStack()  # closed also when a pipeline is replaced
        self._initial_networks: InitialNetworks | None = None
        self._driver: Driver | None = None
        self._failures = 0
        self._has_ray = False
        self._has_unsent_rates = False
        self.saves_at_exit = True

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            self.directory = stack.enter_context(RunDirectory(self._output, self._resuming))
            self._find_start()
            init_from = self._prepared.experiment.options.init_from
            if init_from and not self.start:
                self._initial_networks = InitialNetworks(self._prepared, init_from)
                log.info(f"Starting from the networks of {self._initial_networks.path}.")
            self._observers = [stack.enter_context(observer) for observer in self._make_observers()]
            self._run_resources = stack.pop_all()
        self._earlier_restores = self.last_result.get(RESTORES, 0)
        if self.start:
            unit = "steps" if self.last_result[result_keys.STEPS] else "updates"
            log.info(f"Resuming from {self.start.path}, at {result_keys.steps_of(self.last_result):,} {unit}.")
            for key, old, new in resume.changed_keys(self._prepared, self.start):
                log.warning(f"Notice: {key} was {old}, and is now {new}.")
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        with self._run_resources, self._pipeline_resources:
            if self._driver and self.has_stepped and error_type is None:
                self._driver.warn_if_no_update()
            if not (self.saves_at_exit and self.has_stepped and not self.directory.was_deleted):
                return
            checkpoint = self.save_last_state()
            if not checkpoint and self._has_ray and not ray_is_running():
                iteration = self.last_result[result_keys.ITERATION]
                log.warning(f"Iteration {iteration} could not be saved. Call stop() before ray.shutdown().")

    @property
    def last_result(self) -> FlatResult:
        """The run's latest result, which is empty before its first iteration."""
        if self._driver:
            return self._driver.last_result
        return self.start.manifest.result if self.start else {}

    @property
    def finished(self) -> bool:
        """Whether the run has reached a stop condition, or a signal has ended it."""
        if self._driver:
            return self._driver.finished
        # A pre-empted job is started again with the same command, even if it had just finished.
        if not self.start or self._failures or is_rolling(self.start.path):
            return False
        is_own_checkpoint = self.start.path.parent.absolute() == self.directory.path
        return is_own_checkpoint and bool(reached(self.last_result, self._prepared.experiment.stop))

    @property
    def has_stepped(self) -> bool:
        """Whether the current pipeline has completed an iteration."""
        return self._driver is not None and self._driver.has_logged

    def bottleneck(self) -> str | None:
        """Returns a line about where the run's time went, or None if nothing was trained."""
        return self._driver.bottleneck() if self._driver else None

    def result(self) -> Result:
        """Returns what `headrace.train` returns. The run must have finished."""
        checkpoint = self.start.path.absolute() if self.start else None
        if self._driver:
            checkpoint = self._driver.checkpoint
        assert checkpoint
        return Result(self.directory.path, checkpoint, nested(self.last_result))

    def with_driver(self, work: Callable[[Driver], T]) -> T:
        """Calls `work` with the driver, and starts the pipeline first if necessary.

        If the learner or the replay is lost, the run goes back to its last checkpoint and `work` is called again, up
        to `max_failures` times. Any other error is raised, after the run's last sound state has been saved.
        """
        self.saves_at_exit = False  # after a failure, the handlers below do the saving
        while True:
            try:
                returned = work(self._driver or self._start_driver())
            except RoleLost as error:
                self._recover_from(error)
            except (HeadraceError, OSError) as error:
                final_error = self._with_resume_hint(error, self.save_last_state())
                self._drop_pipeline_if_unsound()
                raise final_error from error.__cause__
            except BaseException:
                checkpoint = self.save_last_state()
                if checkpoint:
                    log.warning(f"--resume continues from {checkpoint}.")
                self._drop_pipeline_if_unsound()
                raise
            else:
                self.saves_at_exit = True
                return returned

    def change_learning_rates(self, changes: Rates) -> None:
        """Changes them in the run's config, which later checkpoints hold and later pipelines are built from."""
        self._prepared = self._prepared.with_settings(**changes)
        if self._driver:
            self._driver.change_settings(changes)
            self._has_unsent_rates = True

    def send_learning_rates(self) -> None:
        """Gives the learner the rates, if they have changed since it last got them. Call it within `with_driver`."""
        if self._has_unsent_rates:
            self.pipeline.set_learning_rates(self._prepared.plan.settings.learning_rates)
            self._has_unsent_rates = False

    def save_last_state(self) -> Path | None:
        """Saves the run as it stands, and returns the checkpoint, or None if none can be written."""
        if not self._driver or self._interrupts.received_twice:
            return None
        try:
            return self._driver.save_last_state()
        except Exception as error:  # it must not hide the error that ended the run
            log.warning(f"The run's last state could not be saved: {error}")
            return None

    def _find_start(self) -> None:
        self.start = resume.starting_point(self._prepared, self.directory.path, self._restore)

    def _make_observers(self) -> Iterator[AbstractContextManager[Observer]]:
        experiment = self._prepared.experiment
        if experiment.settings.profile:
            yield Trace(self.directory.path)
        if experiment.options.wandb.project:
            yield Tracking(experiment, self.directory.path)

    def _start_driver(self) -> Driver:
        """Starts a pipeline, at the run's beginning or after a failure, and returns its driver."""
        if self._failures:
            self._find_start()
            action = f"Restoring {self.start.path}" if self.start else "No checkpoint yet, so starting afresh"
            max_failures = self._prepared.experiment.options.max_failures
            log.warning(f"{action} (failure {self._failures}; max_failures is {max_failures}).")
        prepared = self._start_pipeline()
        # The directory is changed only now, so that a checkpoint that fails to restore leaves it as it was.
        try:
            self.directory.begin(prepared.experiment, self.start)
        except OSError as error:
            raise RunError(f"{self.directory.path} could not be written: {error}") from error
        log_device(prepared.plan.settings, self.pipeline.device, self.pipeline.compile_time_s)
        driver_class = Driver
        if prepared.data:
            from headrace.run.offline.driver import OfflineDriver  # loads JAX

            driver_class = OfflineDriver
        driver = driver_class(
            prepared=prepared,
            pipeline=self.pipeline,
            directory=self.directory,
            interrupts=self._interrupts,
            start=self.start,
            restores=self._earlier_restores + self._failures,
            observers=self._observers,
        )
        self._driver = driver
        self._has_unsent_rates = False
        self._pipeline_resources.callback(self._finish_saving, driver)
        return driver

    def _finish_saving(self, driver: Driver) -> None:
        """Waits for a background save before the pipeline is closed.

        That checkpoint predates whatever ends the pipeline, so it is worth having, and it needs the replay's chunks.
        """
        with suppress(HeadraceError):
            while not self._interrupts.received_twice and not driver.saver.is_free(POLL_S):
                continue

    def _start_pipeline(self, attempts: int = MAX_READ_ATTEMPTS) -> Prepared:
        """Starts the pipeline from `start`, and returns the prepared run as adjusted to that checkpoint."""
        prepared = self._prepared.continuing(self.start)
        demos = demonstrations_for(prepared.experiment, prepared.plan, self.start)
        if not self._failures:
            log.info(_headline(prepared, self._output))
        self._interrupts.training = False
        initial = None if self.start else self._initial_networks
        try:
            with initial.as_checkpoint() if initial else nullcontext(self.start) as start:
                self.pipeline = self._make_pipeline(prepared, start, demos)
        except Damaged:
            if not self.start or self.start.path.exists() or attempts == 1:
                raise
            # `restore` names a run that is still going, and that run has deleted the checkpoint meanwhile.
            self._find_start()
            return self._start_pipeline(attempts - 1)
        self._interrupts.training = True
        return prepared

    def _make_pipeline(self, prepared: Prepared, start: Checkpoint | None, demos: Demonstrations) -> Pipeline:
        """Builds the roles in this process or on Ray. The imports are local, since one loads JAX and the other Ray."""
        settings = prepared.plan.settings
        if prepared.data:
            from headrace.run.offline.pipeline import OfflinePipeline

            return self._pipeline_resources.enter_context(OfflinePipeline(prepared, start, self._interrupts))
        assert prepared.env_factory
        if not settings.num_env_runners:
            from headrace.run.pipeline.in_process import InProcessPipeline

            in_process = InProcessPipeline(prepared.plan, prepared.env_factory, start, demos, self._interrupts)
            return self._pipeline_resources.enter_context(in_process)

        if not self._has_ray:
            self._connect_to_ray(prepared)
        from headrace.run.pipeline.ray.pipeline import RayPipeline

        on_ray = RayPipeline(
            prepared.plan,
            prepared.env_factory,
            start,
            demos,
            gpus=learner_gpus(settings),
            joined=bool(self._address),
            recovering=self._failures > 0,
            interrupts=self._interrupts,
        )
        return self._pipeline_resources.enter_context(on_ray)

    def _connect_to_ray(self, prepared: Prepared) -> None:
        """Joins the cluster at `address`, or else starts a local Ray instance, for the rest of the run."""
        settings = prepared.plan.settings
        if self._address:
            self._run_resources.enter_context(joined_ray(self._address))
        else:
            # Ray's CPUs are only a count. It starts a worker for each, so with one per role they all start together.
            roles = settings.num_env_runners + settings.shards + settings.evaluators + 1
            whole_gpus = math.ceil(learner_gpus(settings))
            with self._interrupts.deferred():
                self._run_resources.enter_context(local_ray(roles, prepared.store_bytes, whole_gpus, for_runs=True))
        self._has_ray = True

    def _recover_from(self, error: RoleLost) -> None:
        """Closes the pipeline that has lost a role. Raises `RunError` unless the run may start another."""
        # Stalled env runners leave the learner and the replay intact, so those can still be saved.
        checkpoint = self.save_last_state() if isinstance(error, RunnersStalled) else None
        self._drop_pipeline()
        if isinstance(error, RoleFailed):  # the role raised an exception, which a retry would repeat
            raise self._with_resume_hint(RunError(error), checkpoint) from None
        max_failures = self._prepared.experiment.options.max_failures  # negative means no limit
        if 0 <= max_failures < self._failures or self._interrupts.received:
            count = f"That is failure {self._failures}, and max_failures is {max_failures}."
            raise self._with_resume_hint(RunError(f"{error}\n{count}"), checkpoint) from None
        log.warning(str(error))

    def _drop_pipeline_if_unsound(self) -> None:
        """Closes a broken pipeline, so that a script which catches the error cannot save it or train on with it."""
        if self._driver and not self.pipeline.is_sound:
            self._drop_pipeline()

    def _drop_pipeline(self) -> None:
        """Closes the pipeline and counts a failure. The next `with_driver` starts from the last checkpoint."""
        self._failures += 1
        self._driver = None
        self._pipeline_resources.close()

    def _with_resume_hint(self, error: Exception, checkpoint: Path | None) -> Exception:
        """Returns the error with which to end the run, which names the checkpoint that it can be resumed from."""
        if isinstance(error, InputError) and not self._failures:
            return error
        error_type = type(error) if isinstance(error, RunError) else RunError
        message = f"the operating system reports: {error}" if isinstance(error, OSError) else str(error)
        with suppress(Exception):  # there may be no checkpoint, or the directory may be what has failed
            message += f"\n--resume continues from {checkpoint or checkpoints_in(self.directory.path)[-1]}."
        return error_type(message).with_traceback(error.__traceback__)


def _headline(prepared: Prepared, path: Path) -> str:
    """Returns the line with which a run announces itself."""
    settings = prepared.plan.settings
    if data := prepared.data:
        summary = data.summary
        held_out = f", {data.held_out.summary.episodes:,} of them held out" if data.held_out else ""
        return (
            f"{settings.run} on {summary.transitions:,} logged transitions in {summary.episodes:,} episodes{held_out}. "
            f"The data's own mean return is {summary.mean_return:.5g}. Seed {prepared.plan.seed}. Writing to {path}"
        )
    envs = settings.num_envs_per_env_runner
    if settings.num_env_runners:
        where = f"{settings.num_env_runners} x {envs} envs on Ray"
    else:
        where = f"{envs} {'envs' if envs > 1 else 'env'} in this process"
    what = f"{settings.run} on {prepared.experiment.env_name}"
    if len(agents := prepared.plan.specs.agents) > 1:
        what += f", with one policy for {len(agents)} agents"
    return f"{what}: {where}, replay ratio {settings.replay_ratio:.4g}, seed {prepared.plan.seed}. Writing to {path}"
