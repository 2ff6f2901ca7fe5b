"""Opens the data of an offline run, settles its spaces, and divides its episodes into training and held-out ones."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium import spaces

from headrace.actors.envs.spaces import SpaceError, action_spec_of, leaves_of, mask_among
from headrace.configs.loading.experiment import Experiment
from headrace.configs.schema.algorithms import ALGORITHMS
from headrace.configs.schema.offline import OfflineKeys
from headrace.core.next_action import next_action_fields
from headrace.core.specs import Specs
from headrace.data import Dataset, Spaces, open_dataset
from headrace.errors import InputError
from headrace.run.preparation.prepared import OfflineData, Prepared

# The split does not follow the run's seed, so that runs with different seeds are judged on the same episodes.
HOLD_OUT_SEED = 0


def open_input(experiment: Experiment, known: Specs | None) -> Dataset:
    """Checks all the data against the `known` specs of an env, or else against the spaces that the config gives."""
    settings = experiment.settings
    assert isinstance(settings, OfflineKeys)
    given = Spaces.of(known) if known else _spaces_in_config(experiment, settings)
    with naming_the_input(experiment):
        return open_dataset(settings.sources, settings.input_config, given, experiment.directory)


def specs_without_env(experiment: Experiment, dataset: Dataset) -> Specs:
    """Returns the data's specs with its action mask, or raises `InputError` if its actions do not suit `run`."""
    settings = experiment.settings
    specs = dataset.specs
    kind = "discrete" if specs.action.discrete else "continuous"
    if kind not in settings.action_kinds:
        suitable = [
            name for name, each in ALGORITHMS.items() if issubclass(each, OfflineKeys) and kind in each.action_kinds
        ]
        problem = (
            f"{settings.run} cannot take the data's {kind} actions. Use {', '.join(suitable)}, or set action_space."
        )
        raise InputError(experiment.about("run", problem))
    with _naming_the_space(experiment, "action_mask_key"):
        return replace(specs, mask=mask_among(specs.leaves, specs.action, settings.action_mask_key))


def with_data(prepared: Prepared, dataset: Dataset) -> Prepared:
    """Returns the run with its data divided, with a replay that fits the training episodes, and with their notices."""
    experiment = prepared.experiment
    settings = experiment.settings
    specs = prepared.plan.specs
    assert isinstance(settings, OfflineKeys)
    computed = next_action_fields(specs) if settings.needs_next_action else {}
    logged_extras = tuple((name, shape) for name, shape in specs.extras if name not in computed)
    if logged_extras:  # A user's algorithm names these only once it is built, which takes the spaces.
        dataset = open_input(experiment, replace(specs, extras=logged_extras))
    specs = replace(specs, extras=tuple(sorted([*logged_extras, *computed.items()])))

    notices = [experiment.about("input", note) for note in dataset.summary.notes]
    fraction = settings.data_evaluation.held_out_fraction(has_env=experiment.env is not None)
    training, held_out = dataset.hold_out(fraction, HOLD_OUT_SEED)
    if fraction and not held_out:
        notices.append(experiment.about("data_evaluation.held_out", "has no effect, since the data is one episode."))
    experiment = replace(experiment, notices=experiment.notices + notices)
    prepared = replace(prepared, experiment=experiment, data=OfflineData(training, held_out, dataset.summary))
    return replace(prepared, plan=prepared.plan_for(settings, specs, prepared.plan.seed))


@contextmanager
def naming_the_input(experiment: Experiment) -> Iterator[None]:
    """Puts the config's key in front of an error about the data."""
    try:
        yield
    except InputError as error:
        raise InputError(experiment.about("input", str(error))) from None


def _spaces_in_config(experiment: Experiment, settings: OfflineKeys) -> Spaces:
    given = Spaces()
    if settings.observation_space:
        with _naming_the_space(experiment, "observation_space"):
            given = given._replace(leaves=leaves_of(_built(settings.observation_space)))
    if settings.action_space:
        with _naming_the_space(experiment, "action_space"):
            given = given._replace(action=action_spec_of(_built(settings.action_space), settings.action_bound))
    return given


@contextmanager
def _naming_the_space(experiment: Experiment, key: str) -> Iterator[None]:
    try:
        yield
    except SpaceError as error:
        raise InputError(experiment.about(key, f"cannot be used: {error}")) from None
    except (AssertionError, TypeError, ValueError) as error:  # Gymnasium raises all of these for bad arguments.
        raise InputError(experiment.about(key, f"is not a valid space: {error}")) from None


def _built(plain: dict[str, Any]) -> spaces.Space[Any]:
    """Returns the Gymnasium space that a config's mapping describes."""
    if "n" in plain:
        return spaces.Discrete(**plain)
    if "nvec" in plain:
        return spaces.MultiDiscrete(**plain)
    if "spaces" in plain:
        parts = plain["spaces"]
        if isinstance(parts, dict):
            return spaces.Dict({name: _built(part) for name, part in parts.items()})
        return spaces.Tuple([_built(part) for part in parts])
    dtype = np.dtype(plain.get("dtype", "float32"))
    # JSON holds an infinite bound as text, which NumPy reads as a float.
    low, high = (np.asarray(plain[bound], float) for bound in ("low", "high"))
    shape = tuple(plain["shape"]) if "shape" in plain else np.broadcast_shapes(low.shape, high.shape, (1,))
    return spaces.Box(np.full(shape, low, dtype), np.full(shape, high, dtype), dtype=dtype.type)
