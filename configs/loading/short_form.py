"""Writes experiments as a short YAML file, with the keys that were set and none that were left to their defaults."""

import io
from collections.abc import Sequence
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.comments import CommentedSeq

from headrace.configs.loading.experiment import Experiment
from headrace.configs.rllib.legacy import KEYS_OF_OUR_DUMP
from headrace.core import nested
from headrace.core.naming import Named, is_private
from headrace.errors import InputError

_LINE_WIDTH = 120


def as_yaml(experiments: Sequence[Experiment]) -> str:
    """Returns a file that runs the same trials. It names no recipe, and has the keys that one chose instead."""
    specs = {experiment.name: _spec_of(experiment) for experiment in experiments}
    yaml = YAML(pure=True)
    yaml.width = _LINE_WIDTH
    yaml.version = (1, 1)  # Files are read as RLlib reads them, where a text such as `on` needs quotes.
    stream = io.StringIO()
    yaml.dump(_for_writing(specs if len(specs) > 1 else specs[experiments[0].name]), stream)
    return stream.getvalue().removeprefix("%YAML 1.1\n---\n")


def _spec_of(experiment: Experiment) -> dict[str, Any]:
    settings = experiment.settings
    if experiment.recipe and settings.count_steps_by == "agent_steps":
        problem = "would apply to the recipe's values too, once they are in a file. They count env steps, so remove it."
        raise InputError(experiment.about("count_steps_by", problem))
    is_dump = settings.model_fields_set >= KEYS_OF_OUR_DUMP  # A run's `params.json` sets every key.
    config = settings.model_dump(exclude_unset=True, exclude_defaults=is_dump)
    if is_dump:
        config["frame_stack"] = settings.frame_stack  # Atari has another default.
    if config.get("hindsight") == {}:  # That is on, and would look as if it were off.
        config["hindsight"] = True
    options = experiment.options.model_dump(exclude_defaults=True, exclude={"recipe", "num_samples"})
    for key, value in nested.flatten({"env": experiment.env, "run": settings.run, **config}, ".").items():
        if not _is_plain(value):
            raise InputError(experiment.about(key, f"is {value!r}, which a YAML file cannot hold."))
    return {"env": experiment.env, "run": settings.run, "stop": experiment.stop, **options, "config": config}


def _is_plain(value: Any) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    if isinstance(value, Named):
        return not is_private(value)
    return value is None or type(value) in (str, int, float, bool)


def _for_writing(value: Any) -> Any:
    """Returns the data with import paths for objects, and each list marked to be written on one line."""
    if isinstance(value, dict):
        return {_for_writing(key): _for_writing(item) for key, item in value.items()}
    if isinstance(value, Named):
        return str(value)
    if not isinstance(value, list | tuple):
        return value
    inline = CommentedSeq(map(_for_writing, value))
    inline.fa.set_flow_style()
    return inline
