"""Takes a config to a finished run or sweep. Both `headrace train` and `headrace.train` start here."""

import logging
from dataclasses import replace
from pathlib import Path

from headrace.cluster import machine
from headrace.cluster.joining import cluster_address
from headrace.cluster.local import is_started_for_runs, ray_is_running
from headrace.configs.loading.experiment import Experiment
from headrace.configs.loading.sources import ConfigSource
from headrace.configs.loading.trials import Overrides
from headrace.core.paths import Location, to_path
from headrace.errors import InputError
from headrace.run import gpu_use
from headrace.run.interrupts import Interrupts
from headrace.run.preparation.check import NO_STOP, gpu_shortages, notices_of
from headrace.run.preparation.loading import load_trials
from headrace.run.preparation.preflight import prepare
from headrace.run.preparation.prepared import Prepared
from headrace.run.preparation.shortages import memory_shortages, store_notices
from headrace.run.reporting.progress import Progress, messages_on_stderr
from headrace.run.reporting.progress_line import estimate_line
from headrace.run.reporting.results import Result, reached
from headrace.run.saving.directory import BEST, best_policies_in, check_usable, default_output
from headrace.run.saving.resume import resumed_run, resumed_trials
from headrace.run.training import Training

log = logging.getLogger("headrace")


def train(
    config: ConfigSource, output: Location | None = None, resume: bool = False, address: str | None = None
) -> Result:
    """Runs an experiment to its stop condition. `config` is a path, a shipped name, an env id, a dict or a builder.

    Raises `InputError` before anything has started, and `RunError` if the run fails.
    """
    return launch(config, output, resume, address, Overrides())


def launch(
    config: ConfigSource | None,
    output: Location | None,
    resume: bool,
    address: str | None,
    overrides: Overrides,
    interrupts: Interrupts | None = None,
    owns_process: bool = False,
) -> Result:
    """Runs an experiment or a sweep. `interrupts` is for a caller that handles signals already.

    With `owns_process`, the process has no other work, so JAX in it is kept off every GPU that it does not learn on.
    """
    if interrupts is None:
        with Interrupts() as entered:
            return launch(config, output, resume, address, overrides, entered, owns_process)
    earlier_trials = []
    if resume:
        if output is None:
            raise InputError("--resume needs --output, the directory of the run to continue.")
        overrides = replace(overrides, resumed=resumed_run(to_path(output)))
        earlier_trials = [] if overrides.resumed else resumed_trials(to_path(output))
    experiments = load_trials(config, overrides, earlier_trials)
    address = cluster_address(address)
    first = experiments[0]
    if output is None:
        name = first.setting.split(" ")[0]  # without the values of a sweep's grid
        path = default_output(name, first.options.storage_path)
    else:
        path = to_path(output)

    with messages_on_stderr():
        interrupts.leave_if_received()
        if len(experiments) > 1:
            from headrace.run.sweep import run_sweep

            if owns_process:
                gpu_use.keep_jax_on_cpu()
            result = run_sweep(experiments, path, resume, address, interrupts)
        else:
            check_usable(path, resume)
            on_cluster = address and first.settings.num_env_runners
            if owns_process:
                gpu_use.dedicate_to_run(first.settings)
            with gpu_use.sharing_gpus(first.settings):
                prepared = prepare_and_check(first, on_this_machine=not on_cluster)
                result = run_trial(prepared, path, resume, address, interrupts)
        interrupts.leave_if_received()
    return result


def prepare_and_check(
    experiment: Experiment, on_this_machine: bool, logged_notices: set[str] | None = None
) -> Prepared:
    """Prepares a run, raises `InputError` if this machine lacks the GPUs or memory for it, and logs its notices.

    Notices in `logged_notices` are skipped and new ones are added to it, so that a sweep logs each only once.
    """
    if on_this_machine:
        machine.keep_to_cpu_quota()
    prepared = prepare(experiment)
    # A Ray instance that the user has started knows its own resources, and is asked when the roles start.
    uses_running_ray = ray_is_running() and not is_started_for_runs() and experiment.settings.num_env_runners
    is_local = on_this_machine and not uses_running_ray
    if is_local:
        shortages = gpu_shortages(experiment) + memory_shortages(prepared)
        if shortages:
            raise InputError("\n".join(shortages))
    if logged_notices is None:
        logged_notices = set()
    choice = "\n".join(experiment.recipe_summary())
    if choice and choice not in logged_notices:
        log.info(f"{choice}\n`headrace check --yaml`, with the same arguments, writes every key out as a file to edit.")
        logged_notices.add(choice)
    notices = notices_of(prepared.experiment, is_local)
    if is_local:
        notices += store_notices(prepared)
    for notice in notices:
        if notice not in logged_notices:
            log.warning(f"Notice: {notice}")
            logged_notices.add(notice)
    return prepared


def run_trial(prepared: Prepared, path: Path, resume: bool, address: str | None, interrupts: Interrupts) -> Result:
    """Trains one run, an iteration at a time, until it reaches a stop condition or a signal ends it."""
    stop = prepared.experiment.stop
    settings = prepared.plan.settings
    if not stop:
        log.warning(f"Notice: {prepared.experiment.about('stop', NO_STOP)}")
    with Training(prepared, path, interrupts, resuming=resume, address=address) as training:
        with Progress(settings, stop) as progress:
            while not training.finished:
                training.with_driver(lambda driver: driver.step(progress.offer))
            progress.show_last(training.last_result)

        bottleneck = training.bottleneck()
        if bottleneck:
            log.info(bottleneck)
        if estimate := estimate_line(training.last_result):
            log.info(estimate)
        if settings.evaluators and best_policies_in(training.directory.path):
            log.info(f"The policy that evaluated best: {training.directory.path / BEST}")
        result = training.result()
        stop_key = reached(training.last_result, stop)
        reason = f"Reached {stop_key} >= {stop[stop_key]}" if stop_key else "Interrupted"
        log.info(f"{reason}. Checkpoint: {result.checkpoint}")
    return result
