"""Describes what a resumed run supplies to a config that is a `params.json`, and so holds only the keys of `config`."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import ValidationError

from headrace.configs.diagnostics import Diagnostics
from headrace.configs.loading.entries import Layer
from headrace.configs.recipes.facts import Measurements
from headrace.configs.rllib.legacy import KEYS_OF_OUR_DUMP
from headrace.core import imports

# These options hold for as long as a run does. The others say how it was started, or when it is to stop.
# `init_from` is needed again by a run that was interrupted before its first checkpoint.
LASTING_OPTIONS = {"checkpoint_config", "init_from", "max_failures", "wandb"}
MEASUREMENTS = "recipe_measurements"  # It is stored beside those options, by a run that has a recipe.


class ResumedRun(NamedTuple):
    """What the run that is being resumed has on record beside its config. None stands for what it has not."""

    run: str | None  # The algorithm.
    source_directory: Path | None  # Where the user's modules were.
    options: dict[str, Any] | None  # Those of `LASTING_OPTIONS` that were set.
    options_file: str  # What messages call the source of `options`.

    def option_layer(self, diagnostics: Diagnostics) -> Layer:
        """Returns the run's options as a layer. If it has no record of them, that is empty, and there is a notice."""
        if self.options is None:
            diagnostics.notices.append(
                f"{self.options_file} is missing or damaged, so the run's checkpoint_config, max_failures and wandb "
                "are not known. If it had any, give them with --set."
            )
        options = {key: value for key, value in (self.options or {}).items() if key != MEASUREMENTS}
        return Layer(options, lambda _: self.options_file)

    def measurements(self) -> Measurements | None:
        """Returns what the run's recipe was chosen by, or None if it had none or the record is damaged."""
        try:
            return Measurements.model_validate((self.options or {}).get(MEASUREMENTS))
        except ValidationError:
            return None

    def find_modules(self, config_directory: Path | None) -> Path | None:
        """Lets the run's modules be imported, and returns the directory that stands in for the config file's.

        The run's directory of modules is searched last, since the user may have moved on to a copy of it.
        """
        if not self.source_directory:
            return config_directory
        imports.look_in(config_directory)
        if str(self.source_directory) not in sys.path:
            sys.path.append(str(self.source_directory))
        return self.source_directory


def is_params(config: Any) -> bool:
    """Returns whether a config is one that a run wrote as its `params.json`, perhaps edited since."""
    return isinstance(config, dict) and config.keys() >= KEYS_OF_OUR_DUMP
