"""Offers Headrace as a Ray Tune `Trainable`, for your own Tuner, schedulers and search algorithms."""

import math
import tempfile
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

from headrace.cluster.placement import ResourceRequest
from headrace.cluster.ray_internals import claim_in_tune
from headrace.configs.builders import ConfigBuilder
from headrace.configs.rllib.known_keys import ALIASES
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.core.imports import is_import_path
from headrace.errors import InputError, needs_extra
from headrace.run.algorithm_classes import class_for
from headrace.run.gpu_use import dedicate_to_trial
from headrace.run.preparation.loading import load_trials
from headrace.run.stepwise import Algorithm

try:
    from ray import tune
except ImportError as error:
    raise ImportError(needs_extra("headrace.tune", "tune")) from error

__all__ = ["Trainable", "register_with_tune"]


class Trainable(tune.Trainable):
    """Runs one Headrace experiment as a Tune trial.

    Its config is a bare one: `env`, `run` and the keys of `config`, side by side. A builder's `to_dict()` gives one.
    """

    _run: ClassVar[str | None] = None  # The algorithm, in a subclass that Tune knows under that name.

    @classmethod
    def default_resource_request(cls, config: dict[str, Any]) -> tune.PlacementGroupFactory:
        """Returns the trial's placement group. Its first bundle is for the trial's own process, the driver."""
        settings = load_trials(cls._with_run(config))[0].settings
        request = ResourceRequest.of(settings, settings.real_gpus)
        if not request.runners:  # The learner runs in the driver.
            return tune.PlacementGroupFactory([request.learner])
        return tune.PlacementGroupFactory([{}, *request.bundles])

    def setup(self, config: dict[str, Any]) -> None:
        dedicate_to_trial()
        # Tune keeps the logs and the checkpoints, so Headrace's own run directory is temporary.
        self._scratch = tempfile.TemporaryDirectory(prefix="headrace-trial-")
        checkpoints = {"num_to_keep": 1, "rolling_interval_s": None}
        config = self._with_run(config) | {"checkpoint_config": checkpoints}
        self._algorithm = Algorithm(config, Path(self._scratch.name, "run"))

    def step(self) -> dict[str, Any]:
        return _nan_for_none(self._algorithm.train())

    def save_checkpoint(self, checkpoint_dir: str) -> None:
        self._algorithm.save(checkpoint_dir)

    def load_checkpoint(self, checkpoint: Any) -> None:
        self._algorithm.stop(save=False)
        self._algorithm.restore(checkpoint)
        # Saving makes the run read the checkpoint now. Tune removes its folder once this returns.
        self._algorithm.save()

    def cleanup(self) -> None:
        self._algorithm.stop(save=False)
        self._scratch.cleanup()

    @classmethod
    def _with_run(cls, config: dict[str, Any]) -> dict[str, Any]:
        """Returns the config with this class's algorithm as its `run`, unless it names the user's own."""
        if config.get("recipe") and "num_env_runners" not in {ALIASES.get(key, key) for key in config}:
            # Tune reserves a trial's resources before it starts, so its runners must not depend on a timing.
            config = config | {"num_env_runners": 0}
        if cls._run is None:
            return config
        run = config.get("run", cls._run)
        if run != cls._run and not is_import_path(str(run)):
            raise InputError(f"Tune was asked to run {cls._run}, but the config is for {run}.")
        return config | {"run": run}


@cache
def register_with_tune() -> None:
    """Makes Tune in this process train Headrace's algorithms, and not RLlib's, under names such as "DQN".

    Tune then also takes a class such as `DQN` in place of its name, and a builder as its config.
    """
    classes: dict[type, str] = {class_for(settings_class): run for run, settings_class in ALGORITHMS.items()}
    trainables = {}
    for algorithm_class, run in classes.items():
        # Scripts get these two through Tune's `get_trainable_cls`.
        members = {name: getattr(algorithm_class, name) for name in ("get_default_config", "from_checkpoint")}
        trainables[run] = type(run, (Trainable,), {"_run": run, "__module__": __name__, **members})
    claim_in_tune(trainables, aliases=classes, config_class=ConfigBuilder)


def _nan_for_none(result: dict[str, Any]) -> dict[str, Any]:
    """Returns the result with NaN for each None. Tune's schedulers compare metrics, and know to skip a NaN."""
    converted: dict[str, Any] = {}
    for key, value in result.items():
        if isinstance(value, dict):
            converted[key] = _nan_for_none(value)
        else:
            converted[key] = math.nan if value is None else value
    return converted
