"""From a config to a finished run."""

import logging
import math
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from headrace.cluster import machine
from headrace.cluster.local import local_ray, ray_is_running
from headrace.configs.experiment import ConfigSource, Overrides, load_experiments
from headrace.errors import InputError, RunError
from headrace.run.check import gpu_shortages, notices_of
from headrace.run.directory import RunDirectory, check_unused, default_output
from headrace.run.driver import Driver, Result
from headrace.run.interrupts import Interrupts
from headrace.run.pipeline import Pipeline
from headrace.run.preflight import Prepared, memory_shortages, prepare

log = logging.getLogger("headrace")


def train(config: ConfigSource, output: str | os.PathLike[str] | None = None) -> Result:
    """Run an experiment to its stop condition. `config` is a path, a shipped name or a dict.

    Raises `InputError` before anything has started, and `RunError` if the run fails.
    """
    return launch(config, output, Overrides())


def launch(config: ConfigSource, output: str | os.PathLike[str] | None, overrides: Overrides) -> Result:
    experiment, *others = load_experiments(config, overrides)
    if others:
        names = ", ".join(each.name for each in (experiment, *others))
        raise InputError(f"{experiment.label}: holds several experiments: {names}. Choose one with --experiment.")
    if "://" in str(output):
        raise InputError(f"--output: {output} is a URI. Give a directory on this machine.")
    path = default_output(experiment.name) if output is None else Path(os.path.expanduser(output))
    check_unused(path)
    prepared = prepare(experiment)
    if shortages := gpu_shortages(experiment) + memory_shortages(prepared):
        raise InputError("\n".join(shortages))

    with _messages_on_stderr(), Interrupts() as interrupts:
        with RunDirectory(path, experiment.config_json()) as directory:
            for notice in notices_of(experiment):
                log.warning(f"Notice: {notice}")
            log.info(_headline(prepared, path))
            with _pipeline(prepared) as pipeline:
                log.info(f"The learner is on {pipeline.device}, ready in {pipeline.compile_time_s:.1f} s.")
                interrupts.training = True
                try:
                    result = Driver(experiment, prepared.plan, pipeline, directory, interrupts).run()
                except OSError as error:
                    raise RunError(f"{path} could not be written: {error}") from error
        if interrupts.received:
            interrupts.leave()
    return result


@contextmanager
def _pipeline(prepared: Prepared) -> Iterator[Pipeline]:
    plan, settings = prepared.plan, prepared.plan.settings
    if not settings.num_env_runners:
        from headrace.run.in_process import InProcessPipeline

        with InProcessPipeline(plan, prepared.maker) as here:
            yield here
        return
    gpus = settings.num_gpus
    if gpus is None:
        gpus = min(
            1, sys.modules["ray"].cluster_resources().get("GPU", 0) if ray_is_running() else machine.usable_gpus()
        )
    # Ray's CPUs are only a count. It starts a worker for each, so one per role has them all warm up together.
    with local_ray(settings.num_env_runners + 2, prepared.store_bytes, math.ceil(gpus)):
        from headrace.run.on_ray import RayPipeline

        with RayPipeline(plan, prepared.maker, gpus) as remote:
            yield remote


def _headline(prepared: Prepared, path: Path) -> str:
    settings = prepared.plan.settings
    envs, runners = settings.num_envs_per_env_runner, settings.num_env_runners
    where = f"{runners} x {envs} envs on Ray" if runners else f"{envs} env{'s' * (envs > 1)} in this process"
    ratio = float(settings.updates_per_env_step * settings.train_batch_size)
    what = f"{settings.run} on {prepared.experiment.env_name}"
    return f"{what}: {where}, replay ratio {ratio:.4g}, seed {prepared.plan.seed}. Writing to {path}"


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, because the live display puts a stream of its own there.
        print(record.getMessage(), file=sys.stderr, flush=True)


@contextmanager
def _messages_on_stderr() -> Iterator[None]:
    handler, level, propagate = _StderrHandler(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(level or logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate
