"""Provides `Algorithm`, a run that the user's program advances one iteration at a time, as in RLlib."""

import atexit
import logging
import os
import secrets
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, TypeVar, cast

from headrace.checkpoint.store import MANIFEST, open_checkpoint, replace_saved_keys
from headrace.cluster.joining import cluster_address
from headrace.configs import result_keys
from headrace.configs.loading.read_only import refuse_change
from headrace.configs.loading.sources import ConfigSource, frozen_source
from headrace.configs.loading.trials import Overrides
from headrace.core.imports import sparing_the_gpu
from headrace.core.messages import PolicySnapshot
from headrace.core.paths import Location, is_remote, to_path
from headrace.errors import InputError
from headrace.run.driver import Driver
from headrace.run.gpu_use import sharing_gpus
from headrace.run.interrupts import Interrupts
from headrace.run.launch import prepare_and_check
from headrace.run.learning_rates import LearningRates
from headrace.run.preparation.loading import load_trials
from headrace.run.reporting.progress import messages_on_stderr
from headrace.run.reporting.results import FlatResult, evaluation_result, growth, nested, with_older_names
from headrace.run.saving import resume
from headrace.run.saving.directory import check_usable, default_output, holds_a_run
from headrace.run.training import Training

if TYPE_CHECKING:
    from headrace.policy import Policy
    from headrace.run.offline.driver import OfflineDriver

T = TypeVar("T")
log = logging.getLogger("headrace")


class SavedPath(str):
    """A checkpoint's path that also has `.checkpoint.path`.

    Older RLlib returns a path from `save`, and newer RLlib a result object. Scripts written for either can use this.
    """

    @property
    def checkpoint(self) -> SimpleNamespace:
        return SimpleNamespace(path=str(self))


class Algorithm:
    """Trains one iteration for each call of `train`, and nothing in between. A builder's `.build()` returns one."""

    def __init__(
        self, config: ConfigSource, output: Location | None = None, overrides: Overrides | None = None
    ) -> None:
        experiment, *others = load_trials(config, overrides)
        if others:
            raise InputError(f"{experiment.label}: has {len(others) + 1} trials. Give a sweep to headrace.train.")
        self._address = cluster_address(None)
        self._storage_path = experiment.options.storage_path
        self._output = None if output is None else to_path(output)
        if self._output:
            check_usable(self._output, resume=False)
        on_cluster = self._address and experiment.settings.num_env_runners
        with messages_on_stderr(), sharing_gpus(experiment.settings):
            self._prepared = prepare_and_check(experiment, on_this_machine=not on_cluster)
        self._rates = LearningRates(self._prepared.plan)
        self._config = frozen_source(config, self._rates)
        self._has_unsaved_rates = False  # they have changed since the last iteration, which may have a checkpoint
        self._interrupts = Interrupts()
        self._restore: Location | None = None
        self._training: Training | None = None
        self._last_result: FlatResult = {}  # stands in while there is no `_training`: after `stop` or `restore`
        self._policy: Policy | None = None
        self._policy_iteration = -1  # the iteration whose weights `_policy` has

    @property
    def config(self) -> ConfigSource:
        """The config that the run was built from. Its learning rates can be set, and all else is read-only."""
        return self._config

    @config.setter
    def config(self, _: ConfigSource) -> None:
        refuse_change("config")

    @property
    def iteration(self) -> int:
        """The number of iterations that the run has completed."""
        result = self._training.last_result if self._training else self._last_result
        return result.get(result_keys.ITERATION, 0)

    @property
    def logdir(self) -> str:
        """The run directory."""
        return str(self._open_training().directory.path)

    def train(self) -> dict[str, Any]:
        """Trains for one iteration, and returns its result under today's keys and RLlib's older ones."""
        training = self._open_training()
        previous = training.last_result

        def step(driver: Driver) -> FlatResult:
            training.send_learning_rates()
            self._has_unsaved_rates = False
            return driver.step(show=lambda _: None, then_pause=True)

        result = self._with_driver(step)
        return with_older_names(result) | growth(result, previous) | {"done": False}

    def evaluate(self) -> dict[str, Any]:
        """Plays `evaluation_duration` episodes, or steps, in this process, and returns their metrics.

        An offline run without an env returns the `offline/` keys of a result, with fitted Q evaluation's estimate.
        """
        training = self._open_training()
        prepared = self._prepared.as_trained(training.start)
        if not prepared.env_factory:
            return nested(self._with_driver(lambda driver: cast("OfflineDriver", driver).assess()))
        # The evaluator's seed derives from its index, so only a seeded run repeats its evaluations.
        evaluator_index = secrets.randbits(31) if prepared.plan.settings.seed is None else self.iteration
        policy = self._policy_snapshot()
        env_steps = training.last_result.get(result_keys.STEPS, 0)
        with (
            self._saving_on_a_signal(),
            sparing_the_gpu(),
            closing(prepared.plan.make_evaluator(prepared.env_factory, evaluator_index)) as evaluator,
        ):
            evaluation = evaluator.play_as_configured(policy, env_steps, stop=lambda: bool(self._interrupts.received))
            if evaluation.cut_short:
                cause = "a signal" if self._interrupts.received else "evaluation_sample_timeout_s"
                log.warning(f"An evaluation was cut short by {cause}.")
        metrics = with_older_names(evaluation_result(evaluation))["evaluation"]
        return {**metrics, "evaluation": metrics}  # RLlib's versions differ in whether they nest the metrics

    def compute_single_action(
        self,
        observation: Any,
        explore: bool | None = None,
        policy_id: Any = None,
        *,
        prev_action: Any = None,
        prev_reward: float | None = None,
    ) -> Any:
        """Returns what `get_policy().act` does. With a frame stack or memory, reset that policy for each episode."""
        return self.get_policy().act(observation, bool(explore), prev_action=prev_action, prev_reward=prev_reward)

    compute_action = compute_single_action

    def get_policy(self, policy_id: Any = None) -> "Policy":
        """Returns the current policy, as `headrace.load_policy` would load it from a checkpoint."""
        from headrace.actors.policy.queries import PolicyQueries
        from headrace.policy import Policy

        if not self._policy:
            plan = self._prepared.as_trained(self._open_training().start).plan
            with sharing_gpus(plan.settings):
                self._queries = PolicyQueries(plan.settings, plan.specs)
            self._policy = Policy(self._queries)
        if self._policy_iteration != self.iteration:
            training = self._open_training()
            snapshot = self._with_driver(lambda _: training.pipeline.snapshot(with_replay=False, at_rest=True))
            arrays = snapshot.arrays
            self._queries.load(arrays["policy"], snapshot.policy.normaliser, lambda: arrays["learner"])
            self._policy_iteration = self.iteration
        return self._policy

    def save(self, checkpoint_dir: Location | None = None) -> SavedPath:
        """Writes a checkpoint in the run directory, copies it to `checkpoint_dir` if given, and returns the path."""
        if not self.iteration:
            raise InputError("there is nothing to save before the first train().")
        path = self._with_driver(lambda driver: driver.save(at_rest=True))
        if self._has_unsaved_rates:
            replace_saved_keys(path, self._rates.values)
        if checkpoint_dir is not None:
            path = _copy_checkpoint(path, Path(os.path.expanduser(checkpoint_dir)))
        return SavedPath(path)

    save_to_path = save

    def restore(self, checkpoint_path: Any) -> None:
        """Resumes from a checkpoint. If this run has trained already, it ends, and a new run directory begins."""
        start = resume.verified(self._prepared, location_of(checkpoint_path))
        self.stop()
        self._restore = start.path
        self._last_result = start.manifest.result
        self._policy_iteration = -1
        self._policy = None

    restore_from_path = restore

    def stop(self, save: bool = True) -> None:
        """Writes the final checkpoint and ends the actors. Both also happen when the program exits."""
        if not self._training:
            return
        try:
            if save and self._training.has_stepped:
                self._restore = self.save()
        finally:
            self._training.saves_at_exit = False
            self._last_result = self._training.last_result
            self._training = None
            atexit.unregister(self._close)
            self._close()

    def _open_training(self) -> Training:
        """Returns the run's `Training`, and opens one if there is none yet, or none since `stop`.

        The run also takes over any learning rate that the program has set in `config`.
        """
        if changes := self._rates.take_changes():
            self._prepared = self._prepared.with_settings(**changes)
            self._has_unsaved_rates = True
            if self._training:
                self._training.change_learning_rates(changes)
        if not self._training:
            self._output = self._unused_output()
            stack = ExitStack()
            with messages_on_stderr():
                training = Training(
                    self._prepared, self._output, self._interrupts, address=self._address, restore=self._restore
                )
                self._training = stack.enter_context(training)
            self._close = weakref.finalize(self, stack.close)
        return self._training

    def _unused_output(self) -> Path:
        """Returns the directory that the user asked for, or a new one beside it if that holds a run already."""
        if not self._output:
            return default_output(self._prepared.plan.settings.run, self._storage_path)
        if holds_a_run(self._output):
            return default_output(self._output.name, str(self._output.parent))
        return self._output

    def _policy_snapshot(self) -> PolicySnapshot:
        training = self._open_training()
        return self._with_driver(lambda _: training.pipeline.policy_snapshot())

    def _with_driver(self, work: Callable[[Driver], T]) -> T:
        with self._saving_on_a_signal():
            return self._open_training().with_driver(work)

    @contextmanager
    def _saving_on_a_signal(self) -> Iterator[None]:
        """Saves the run if a signal arrives within the block, and then passes it to the program's own handler."""
        training = self._open_training()
        try:
            with messages_on_stderr(), sharing_gpus(self._prepared.plan.settings), self._interrupts:
                yield
        finally:
            if self._interrupts.received:
                with messages_on_stderr(), self._interrupts:
                    training.save_last_state()
            # Python calls the newest exit function first, and the run must end before Ray and JAX do.
            atexit.unregister(self._close)
            atexit.register(self._close)
            self._interrupts.pass_on()


def location_of(saved: Any) -> Location:
    """Returns a checkpoint's path, also from RLlib's `Checkpoint` (`.path`) or from a result (`.checkpoint`)."""
    checkpoint = getattr(saved, "checkpoint", saved)
    if is_remote(checkpoint):  # its own `.path` lacks the scheme
        return checkpoint
    return getattr(checkpoint, "path", checkpoint)


def _copy_checkpoint(checkpoint: Path, target: Path) -> Path:
    """Copies a checkpoint to `target`, and returns the copy's path.

    An earlier checkpoint there is replaced, as scripts that save in a loop expect. If `target` holds anything else, or
    is the working directory, the copy goes into a subdirectory.
    """

    def link_or_copy(source: str, destination: str) -> None:
        try:
            os.link(source, destination)
        except OSError:
            shutil.copyfile(source, destination)

    target = Path(os.path.abspath(target))
    if not _is_replaceable(target) or target == Path.cwd():
        target = target / checkpoint.name
    if target == checkpoint:
        return target
    if not _is_replaceable(target):
        raise InputError(f"{target}: holds files that are not part of a checkpoint. Save to another directory.")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".saving-", dir=target.parent) as scratch:
        draft = shutil.copytree(checkpoint, Path(scratch, "new"), copy_function=link_or_copy)
        if target.exists():
            target.rename(Path(scratch, "old"))
        draft.rename(target)
    return target


def _is_replaceable(folder: Path) -> bool:
    """Tells whether a folder is absent, is empty, or holds a checkpoint and nothing else."""
    if folder.is_file():
        return False
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir()}
    if not files:
        return True
    try:
        return files <= {MANIFEST, *open_checkpoint(folder).files.listing}
    except InputError:
        return False
