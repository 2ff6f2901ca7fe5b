"""Runs a sweep: several trials on Ray Tune, each as an ordinary run in a directory of its own.

Tune only schedules the trials. Their logs, checkpoints and signals are handled as in any other run.
"""

import json
import logging
import math
import os
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from headrace.actors.envs.simulators import keeping_simulators
from headrace.checkpoint.store import checkpoints_in, read_from
from headrace.cluster import gpu_probe, gpu_sharing, machine, runner_gpus
from headrace.cluster.job_signals import spare_child_processes
from headrace.cluster.joining import joined_ray
from headrace.cluster.local import local_ray, ray_is_running
from headrace.cluster.ray_internals import LOCAL_ENVIRONMENT, overridden
from headrace.cluster.variables import storage_variables
from headrace.configs.loading.experiment import Experiment
from headrace.configs.loading.trials import folder_name
from headrace.core.paths import replace_contents, to_path
from headrace.errors import HeadraceError, InputError, RunError, Terminated, needs_extra
from headrace.run.gpu_use import dedicate_to_trial, learner_gpus
from headrace.run.interrupts import Interrupts
from headrace.run.launch import prepare_and_check, run_trial
from headrace.run.preparation.demonstrations import open_demonstrations
from headrace.run.preparation.prepared import Prepared
from headrace.run.preparation.shortages import PROCESS_BYTES
from headrace.run.reporting.progress import messages_on_stderr
from headrace.run.reporting.results import Result, nested
from headrace.run.reporting.sweep_summary import estimated_return, final_return, format_table, summarise
from headrace.run.saving.directory import SUMMARY, check_not_foreign, check_usable, holds_a_run
from headrace.run.saving.initial_networks import check_init_from

if TYPE_CHECKING:
    from headrace.cluster.shipping import WorkerSetup

_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # Headrace's own handler lets every trial write its checkpoint
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}

log = logging.getLogger("headrace")


def run_sweep(
    experiments: list[Experiment], path: Path, resume: bool, address: str | None, interrupts: Interrupts
) -> Result:
    """Runs each experiment as a trial, writes the summary, and returns the best trial's result with all the others.

    A trial that fails does not stop the others. `RunError` is raised for it at the end.
    """
    path = path.absolute()
    trial_paths = _trial_paths(experiments, path)
    _check_output(path, trial_paths, resume)
    _import_tune(experiments, address)

    trials, errors = _prepare_trials(experiments, resume, address)
    if trials:
        at_once = _trials_at_once(list(trials.values()))
        with _ray_for(list(trials.values()), at_once, address):
            max_concurrent = len(trials) if address else at_once  # on a cluster, its resources set the limit
            errors |= _run_on_tune(trials, trial_paths, resume, max_concurrent, interrupts)

    for number in sorted(errors):
        log.warning(f"{experiments[number].name} failed: {errors[number]}")
    results = [None if number in errors else _last_result(trial) for number, trial in enumerate(trial_paths)]
    summaries = summarise(experiments, results)
    replace_contents(path / SUMMARY, json.dumps(summaries, indent=2).encode())
    log.info(f"{format_table(summaries)}\nTrials: {path}")

    if errors and not interrupts.received:
        raise RunError(f"{len(errors)} of {len(trial_paths)} trials failed. --resume tries them again.")
    finished = tuple(result for result in results if result)
    if not finished:
        interrupts.leave()
    best = max(finished, key=_rank)
    return Result(path, best.checkpoint, best.metrics, finished)


def _trial_paths(experiments: list[Experiment], sweep: Path) -> list[Path]:
    """Returns each trial's run directory. They are numbered if their names alone would collide."""
    names = [folder_name(experiment.name) for experiment in experiments]
    if len(set(names)) < len(names):
        names = [f"{number}_{name}" for number, name in enumerate(names)]
    return [sweep / name for name in names]


def _check_output(sweep: Path, trial_paths: list[Path], resume: bool) -> None:
    """Raises `InputError` if the sweep would overwrite, or be mixed up with, what its directory holds."""
    if holds_a_run(sweep):
        raise InputError(f"--output: {sweep} holds a single run, and this is a sweep. Choose another directory.")
    check_not_foreign(sweep, [SUMMARY])
    for path in trial_paths:
        check_usable(path, resume)
    if sweep.is_dir() and not resume:
        for path in sweep.iterdir():
            if path.is_dir():
                check_usable(path, resume)


def _import_tune(experiments: list[Experiment], address: str | None) -> None:
    """Imports Ray Tune, or says how to install it. Ray reads the variables for a local instance as it is imported."""
    with overridden({} if address else LOCAL_ENVIRONMENT):
        try:
            import ray.tune  # noqa: F401
        except ImportError:
            what = f"{experiments[0].label}: a sweep of {len(experiments)} trials"
            raise InputError(needs_extra(what, "tune")) from None


@keeping_simulators()
def _prepare_trials(
    experiments: list[Experiment], resume: bool, address: str | None
) -> tuple[dict[int, Prepared], dict[int, HeadraceError]]:
    """Runs the preflight checks, and returns the prepared trials and the errors of the others, by trial number."""
    logged_notices: set[str] = set()
    trials: dict[int, Prepared] = {}
    errors: dict[int, HeadraceError] = {}
    for number, experiment in enumerate(experiments):
        try:
            prepared = prepare_and_check(experiment, on_this_machine=not address, logged_notices=logged_notices)
            trials[number] = prepared
            if not resume:  # these are only checked here, since each trial reads its own
                open_demonstrations(prepared.experiment, prepared.plan, prepared.plan.settings.demonstrations.source)
                check_init_from(prepared.experiment, prepared)
        except RunError as error:  # the env has failed, perhaps only with this trial's setting
            errors[number] = error
    return trials, errors


def _trials_at_once(trials: list[Prepared]) -> int:
    """Returns how many trials this machine has the cores and the memory to run at the same time."""
    busy_processes = max(trial.plan.settings.num_env_runners + 1 for trial in trials)  # the runners and the learner
    processes = busy_processes + 2  # with the replay and the driver
    replay_bytes = max(trial.plan.replay.layout.total_bytes() for trial in trials)
    trial_bytes = replay_bytes + processes * PROCESS_BYTES
    limits = [len(trials), machine.cores() // busy_processes, machine.available_memory() // trial_bytes]
    shared_memory = machine.available_shared_memory()
    if shared_memory and busy_processes > 1:
        limits.append(shared_memory // max(trial.plan.store_bytes_needed for trial in trials))
    return max(1, min(limits))


@contextmanager
def _ray_for(trials: list[Prepared], at_once: int, address: str | None) -> Iterator[None]:
    """Joins the cluster at `address`, or starts a local Ray with room for `at_once` trials, for the block."""
    from headrace.cluster.placement import ResourceRequest

    if address:
        with joined_ray(address):
            yield
        return
    cpus_per_trial = max(ResourceRequest.of(trial.plan.settings, 0).total.get("CPU", 1) for trial in trials)
    cpus = math.ceil(round(at_once * cpus_per_trial, 3))  # rounded first, so that a float's error adds no CPU
    store_bytes = 0
    for trial in trials:
        if trial.plan.settings.num_env_runners:
            store_bytes = max(store_bytes, trial.store_bytes, at_once * trial.plan.store_bytes_needed)
    gpus = 0 if ray_is_running() else gpu_probe.usable_gpus()
    each_trials_settings = [trial.plan.settings for trial in trials]
    if not ray_is_running() and any(map(runner_gpus.gpus_for_envs, each_trials_settings)):
        gpus = max(gpus, len(runner_gpus.local_gpu_names()))  # a simulator may use a GPU that JAX cannot
    gpus_per_trial = max(
        math.ceil(learner_gpus(each) + runner_gpus.gpus_for_envs(each)) for each in each_trials_settings
    )
    with ExitStack() as stack:
        # Ray hands out the GPUs in this order.
        order = stack.enter_context(gpu_sharing.claim_gpus(min(gpus, at_once * gpus_per_trial)))
        with gpu_sharing.variables_set(gpu_sharing.visibility_variables(order)):
            stack.enter_context(local_ray(cpus, store_bytes, gpus))
        yield


def _run_on_tune(
    trials: dict[int, Prepared], paths: list[Path], resume: bool, max_concurrent: int, interrupts: Interrupts
) -> dict[int, HeadraceError]:
    """Runs the trials, and returns the errors of those that failed, by trial number."""
    from ray import tune

    from headrace.cluster.shipping import WorkerSetup, pickled_for_actors
    from headrace.cluster.trial_placement import STRATEGY, Nodes
    from headrace.run.sweep_resources import divide_resources, wait_for_trials

    wait_for_trials(list(trials.values()))
    plans = {number: prepared.plan for number, prepared in trials.items()}
    resources = divide_resources(plans, Nodes.now(), max_concurrent)
    pickled_trials = {
        number: pickled_for_actors(
            (trial, str(paths[number])), trial.env_factory.parts if trial.env_factory else dict(trial.plan.settings)
        )
        for number, trial in trials.items()
    }
    worker_setup = WorkerSetup.here(ship=False)
    worker_setup.variables.update(storage_variables(os.environ))

    def placement_group_for(config: dict[str, int]) -> tune.PlacementGroupFactory:
        return tune.PlacementGroupFactory(resources.bundles[config["trial"]], STRATEGY)

    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="headrace-tune-")))
        stack.enter_context(overridden(_TUNE_ENVIRONMENT))
        _silence_tune(stack)
        interrupts.training = True
        interrupts.forward_to = scratch / "stop"
        trainable = tune.with_parameters(
            _run_trial_in_worker,
            pickled_trials=pickled_trials,
            worker_setup=worker_setup,
            resume=resume,
            stop_file=interrupts.forward_to,
        )
        tuner = tune.Tuner(
            tune.with_resources(trainable, placement_group_for),
            param_space={"trial": tune.grid_search(list(trials))},
            tune_config=tune.TuneConfig(max_concurrent_trials=resources.max_concurrent, reuse_actors=False),
            run_config=tune.RunConfig(name="sweep", storage_path=str(scratch), verbose=0),
        )
        tune_results: Any = tuner.fit()

    errors: dict[int, HeadraceError] = {}
    for result in tune_results:
        if not result.config:  # the trial never started
            continue
        error = result.error or result.metrics.get("error")
        if error:
            errors[result.config["trial"]] = RunError(str(error))
    return errors


def _silence_tune(stack: ExitStack) -> None:
    """Until the stack closes, hides Tune's tables on stdout, and its tracebacks of errors that the sweep reports."""
    stack.enter_context(redirect_stdout(StringIO()))
    logger = logging.getLogger("ray.tune")
    stack.callback(logger.setLevel, logger.level)
    logger.setLevel(logging.CRITICAL)


def _run_trial_in_worker(
    config: dict[str, int], pickled_trials: dict[int, bytes], worker_setup: "WorkerSetup", resume: bool, stop_file: Path
) -> dict[str, str]:
    """Runs one trial in a Tune worker, and returns its error message, which is empty if there was no error."""
    import ray

    worker_setup.adopt()  # first, since unpickling the trial may import the user's modules
    spare_child_processes()
    dedicate_to_trial()
    prepared, path = ray.cloudpickle.loads(pickled_trials[config["trial"]])
    interrupts = Interrupts(stop_file=stop_file)
    if interrupts.received:
        return {"error": ""}
    with messages_on_stderr(f"{prepared.experiment.name}: "):
        try:
            run_trial(prepared, to_path(path), resume=resume, address=None, interrupts=interrupts)
        except HeadraceError as error:
            return {"error": str(error)}
        except Terminated:  # the sweep was stopped before this trial had begun to train
            pass
    return {"error": ""}


def _last_result(path: Path) -> Result | None:
    """Returns a trial's result as its newest checkpoint has it, or None if it has no checkpoint."""
    if not checkpoints_in(path):
        return None
    return read_from(path, lambda newest: Result(path, newest.path, nested(newest.manifest.result)))


def _rank(result: Result) -> tuple[bool, float, bool, float]:
    """Orders trials by their final return, and those that have none, which are lowest, by their estimated one."""
    value = final_return(result)
    estimate = estimated_return(result)
    return value is not None, value or 0, estimate is not None, estimate or 0
