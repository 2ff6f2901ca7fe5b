"""Gives the result keys of the settings that may follow a schedule: epsilon and the learning rates."""

from statistics import fmean

from headrace.actors.exploration import epsilon_schedule
from headrace.configs import result_keys
from headrace.configs.schema.algorithms import QSettings
from headrace.configs.schema.common import Settings
from headrace.core.schedules import Schedule, value_at
from headrace.run.reporting.results import FlatResult


def scheduled_values(settings: Settings, env_steps: int) -> FlatResult:
    """Returns the epsilon and the learning rates that are in force at this env step, of those that the run has."""
    return _epsilons(settings, env_steps) | _learning_rates(settings, env_steps)


def _epsilons(settings: Settings, env_steps: int) -> FlatResult:
    """Returns the env runners' mean epsilon, and the lowest and the highest if each has its own."""
    if not isinstance(settings, QSettings):
        return {}
    first = epsilon_schedule(settings, runner=0)
    if first == epsilon_schedule(settings, runner=settings.runners - 1):
        return {result_keys.EPSILON: float(value_at(env_steps, first))}
    epsilons = [float(value_at(env_steps, epsilon_schedule(settings, runner))) for runner in range(settings.runners)]
    return {
        result_keys.EPSILON: fmean(epsilons),
        f"{result_keys.EPSILON}_min": min(epsilons),
        f"{result_keys.EPSILON}_max": max(epsilons),
    }


def _learning_rates(settings: Settings, env_steps: int) -> FlatResult:
    result = {}
    for config_key, result_key in result_keys.LEARNING_RATES.items():
        schedule = _as_schedule(getattr(settings, config_key, None))
        if schedule:
            result[result_key] = float(value_at(env_steps, schedule))
    return result


def _as_schedule(rate: object) -> Schedule | None:
    """Returns a rate as a schedule, or None if it is no rate, since a user's algorithm may give the key any type."""
    if isinstance(rate, float):
        return [(0, rate)]
    if isinstance(rate, list) and all(isinstance(point, tuple) and len(point) == 2 for point in rate):
        return rate
    return None
