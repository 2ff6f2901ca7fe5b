"""Sends a run's results to Weights & Biases."""

import logging
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from headrace.configs import result_keys
from headrace.configs.loading.experiment import Experiment
from headrace.core import imports
from headrace.core.paths import is_remote, replace_contents
from headrace.errors import InputError
from headrace.run.pipeline.base import Pipeline
from headrace.run.reporting.results import FlatResult

RUN_ID_FILE = "wandb_id"  # It lets a resumed run continue as the same run in Weights & Biases.

log = logging.getLogger("headrace")


def check_installed(experiment: Experiment) -> Any:
    """Returns the `wandb` module, or raises an error that says how to install it."""
    return imports.import_extra("wandb", experiment.about("wandb.project", "this"), "wandb")


class Tracking:
    """Logs each result to a run in Weights & Biases. Once that has started, no failure there ends training."""

    def __init__(self, experiment: Experiment, run: Path) -> None:
        self._experiment = experiment
        self._path = run
        self._has_warned = False

    def __enter__(self) -> Self:
        experiment = self._experiment
        wandb = check_installed(experiment)
        options = experiment.options.wandb
        id_file = self._path / RUN_ID_FILE
        resuming = id_file.exists()
        run_id = id_file.read_bytes().decode().strip() if resuming else secrets.token_hex(8)
        try:
            self._run = wandb.init(
                **options.model_dump() | {"group": options.group or experiment.setting},
                id=run_id,
                resume="allow" if resuming else None,
                name=self._path.name,
                dir=None if is_remote(self._path) else self._path,
                config={"run": experiment.settings.run, **experiment.config_json()},
                reinit="create_new",
                # Its capture of the console would take the terminal from the progress line.
                settings=wandb.Settings(console="off", quiet=True),
            )
        except wandb.Error as error:
            remedy = "Run `wandb login`, or set wandb.mode: offline."
            raise InputError(experiment.about("wandb.project", f"Weights & Biases says: {error}\n{remedy}")) from None
        with self._tolerating_errors():
            replace_contents(id_file, run_id.encode())
        # Env steps are a metric, since wandb's own step may never decrease, and ours do on a return to a checkpoint.
        step_metric = result_keys.UPDATES if experiment.settings.is_offline else result_keys.STEPS
        self._run.define_metric("*", step_metric=step_metric)
        return self

    def note(self, result: FlatResult, pipeline: Pipeline) -> None:
        """Logs the keys of a result that have a value."""
        with self._tolerating_errors():
            self._run.log({key: value for key, value in result.items() if value is not None})

    def __exit__(self, error_type: object, *_: object) -> None:
        exit_code = 0 if error_type is None else 1
        with self._tolerating_errors():
            self._run.finish(exit_code)

    @contextmanager
    def _tolerating_errors(self) -> Iterator[None]:
        """Suppresses any error in the block, with a warning for the first."""
        try:
            yield
        except Exception as error:
            if not self._has_warned:
                log.warning(f"Weights & Biases failed, and the run goes on: {error}")
            self._has_warned = True
