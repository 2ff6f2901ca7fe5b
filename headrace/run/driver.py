"""The driver's loop: iterations, results, stopping and checkpoints."""

import logging
import shutil
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headrace.checkpoint import checkpoints_in, writing_checkpoint
from headrace.configs import metrics
from headrace.configs.experiment import Experiment
from headrace.messages import Status
from headrace.run.directory import RunDirectory
from headrace.run.interrupts import Interrupts
from headrace.run.pipeline import Pipeline
from headrace.run.plan import Plan
from headrace.run.progress import Progress
from headrace.run.results import Row, nested, reached, result_row

log = logging.getLogger("headrace")


@dataclass(frozen=True)
class Result:
    path: Path  # the run directory
    checkpoint: Path  # the final one
    metrics: dict[str, Any]  # the last row of result.json


class Driver:
    def __init__(
        self, experiment: Experiment, plan: Plan, pipeline: Pipeline, directory: RunDirectory, interrupts: Interrupts
    ) -> None:
        self._experiment, self._plan, self._settings = experiment, plan, plan.settings
        self._pipeline, self._directory, self._interrupts = pipeline, directory, interrupts
        self._iteration = 1
        self._began = self._iteration_began = time.monotonic()
        self._before = Status()

    def run(self) -> Result:
        stop, every = self._experiment.stop, self._experiment.checkpoints.checkpoint_frequency
        with Progress(stop, envs_run_here=not self._settings.num_env_runners) as progress:
            while True:
                status = self._iterate(progress)
                row = self._row(status)
                saving = every and self._iteration % every == 0
                last = False
                if saving or self._interrupts.received or reached(row, stop):
                    # Steps that were under way change the row, so a stop is decided on the one that is logged.
                    status = self._pipeline.settle(hurry=bool(self._interrupts.received))
                    row = self._row(status)
                    last = bool(self._interrupts.received or reached(row, stop))
                self._directory.write(row)
                self._before, self._iteration_began = status, time.monotonic()
                if saving or last:
                    self._save(row, status)
                if last:
                    progress.show(row, last=True)
                    break
                self._iteration += 1
        checkpoint = checkpoints_in(self._directory.path)[-1]
        key = reached(row, stop)
        log.info(f"{f'Reached {key} >= {stop[key]}' if key else 'Interrupted'}. Checkpoint: {checkpoint}")
        return Result(self._directory.path, checkpoint, nested(row))

    def _iterate(self, progress: Progress) -> Status:
        """Train until the iteration has its steps and its seconds, or a limit or a signal cuts it short."""
        step_limit, time_limit = self._plan.replay.pace.step_limit, self._experiment.stop.get(metrics.TIME)
        enough = self._before.env_steps + max(1, self._settings.min_sample_timesteps_per_iteration)
        enough = enough if step_limit is None else min(enough, step_limit)
        status = self._before
        while True:
            status = self._pipeline.advance(enough if status.env_steps < enough else step_limit)
            now = time.monotonic()
            if progress.due:
                progress.show(self._row(status))
            long_enough = now - self._iteration_began >= (self._settings.min_time_s_per_iteration or 0)
            if (
                (long_enough and status.env_steps >= enough)
                or (step_limit is not None and status.env_steps >= step_limit)
                or (time_limit is not None and now - self._began >= time_limit)
                or self._interrupts.received
            ):
                return status

    def _row(self, status: Status) -> Row:
        now = time.monotonic()
        return {
            metrics.ITERATION: self._iteration,
            metrics.TIME: now - self._began,
            **result_row(self._before, status, now - self._iteration_began, self._settings.train_batch_size),
            "learners/compile_time_s": self._pipeline.compile_time_s,
            "fault_tolerance/num_remote_worker_restarts": self._pipeline.restarts,
        }

    def _save(self, row: Row, status: Status) -> None:
        manifest = {
            "run": self._settings.run,
            "config": self._experiment.config_json(),
            "specs": self._plan.specs.to_json(),
            "seed": self._plan.seed,
            "result": row,
            "steps_since_warm_up": status.steps_since_warm_up,
            "recent_episodes": status.recent_episodes,
            "replay": [],
        }
        with writing_checkpoint(self._directory.path, self._iteration, manifest) as checkpoint:
            for name, arrays in self._pipeline.snapshot().items():
                checkpoint.files.write_arrays(f"{name}.safetensors", arrays)
            if self._settings.store_buffer_in_checkpoints:
                entry, listing = self._pipeline.save_replay(checkpoint.files.directory)
                checkpoint.manifest["replay"].append(entry)
                checkpoint.files.listing.update(listing)
        if keep := self._experiment.checkpoints.num_to_keep:
            for old in checkpoints_in(self._directory.path)[:-keep]:
                # Renamed first, so that a half-deleted one never looks like a checkpoint.
                shutil.rmtree(old.rename(old.with_name(f".{old.name}.old")))
