"""Says in a few lines what a recipe has come to, once the user's own keys have been laid over it."""

from collections.abc import Mapping
from typing import NamedTuple

from headrace.configs import result_keys
from headrace.configs.recipes.facts import Measurements
from headrace.configs.schema.algorithms.categorical_sac import FlashSACSettings
from headrace.configs.schema.common import Settings

ORIGIN = "the recipe"  # What messages name in place of a file and a line.


class Choice(NamedTuple):
    """The recipe that an experiment was completed with, and what it was chosen by."""

    name: str
    measured: Measurements
    adds_horizon: bool


def summary(choice: Choice, settings: Settings, stop: Mapping[str, float]) -> list[str]:
    """Returns a heading and a line for each part of the run."""
    measured = choice.measured
    cost = f"an env step of {1000 * measured.step_s:.2g} ms and " if measured.step_s else ""
    runners = settings.num_env_runners
    where = f"in each of {runners} Ray runners" if runners > 1 else "in a Ray runner" if runners else "in this process"
    parts = {
        "learning": f"{settings.run} with {_network(settings)}, {_pace(settings)}",
        "envs": f"{settings.num_envs_per_env_runner} {where}",
        "evaluation": _evaluation(settings),
        "stop": " or ".join(_condition(key, value, settings) for key, value in stop.items()) or "when interrupted",
    }
    if choice.adds_horizon:
        parts["time limit"] = f"{settings.horizon:,} steps, since the env shows none. `--set horizon=N` changes it"
    heading = f"Chose the {choice.name} recipe, for {cost}{measured.cores} {'cores' if measured.cores > 1 else 'core'}:"
    return [heading, *(f"  {name:<12}{text}" for name, text in parts.items())]


def _network(settings: Settings) -> str:
    if settings.custom_models:
        return "your own network"
    for section in ("q_model_config", "model"):
        network = getattr(settings, section, None)
        if network and "fcnet_hiddens" in network.model_fields_set:
            kind = "residual blocks" if isinstance(settings, FlashSACSettings) else "dense layers"
            return f"{kind} of {network.fcnet_hiddens}" if network.fcnet_hiddens else "no hidden layer"
    widths = getattr(settings, "critic_hiddens", None)
    return f"dense layers of {widths}" if widths else "the default network for its observations"


def _pace(settings: Settings) -> str:
    updates = settings.updates_per_env_step
    batch = f"of {settings.train_batch_size} transitions"
    if settings.is_recurrent:
        batch = f"of {settings.rows_per_batch} sequences of {settings.sequence_length} steps"
    if updates >= 1:
        return f"{float(updates):.3g} {'updates' if updates > 1 else 'update'} {batch} for each env step"
    return f"an update {batch} every {float(1 / updates):.3g} env steps"


def _evaluation(settings: Settings) -> str:
    interval = settings.evaluation_interval
    if not interval:
        return "none"
    every = interval if isinstance(interval, str) else f"{interval} iterations"
    manner = "exploring" if settings.evaluation_config.explore else "greedy"
    duration = f"{settings.evaluation_duration} {manner} {settings.evaluation_duration_unit}"
    return f"{duration} every {every}, and the best policy is kept"


def _condition(key: str, threshold: float, settings: Settings) -> str:
    if key == result_keys.STEPS:
        return f"after {threshold:,} env steps"
    if key == result_keys.TIME:
        return f"after {threshold:g} s"
    if key == result_keys.EVALUATION_RETURN:
        passes = settings.evaluation_passes_to_stop
        evaluations = f"{passes} evaluations in a row reach" if passes > 1 else "an evaluation reaches"
        return f"when {evaluations} a return of {threshold:g}"
    return f"when {key} reaches {threshold:g}"
