"""Loads a config's trials for a run, which unlike a bare reading may build the env to choose a recipe."""

from collections.abc import Sequence
from typing import Any

from headrace.configs.loading.experiment import Experiment
from headrace.configs.loading.recipe import ENV_KEYS
from headrace.configs.loading.sources import ConfigSource
from headrace.configs.loading.trials import Overrides, load_experiments
from headrace.configs.recipes.facts import EnvFacts, Measurements

_NAMING_KEYS = ("env", "env_config", "env_wrappers")


def load_trials(
    source: ConfigSource | None,
    overrides: Overrides | None = None,
    resumed_trials: Sequence[tuple[dict[str, Any], Measurements]] = (),
) -> list[Experiment]:
    """Returns every trial of a config. Trials with the same env share one survey, and so get the same recipe.

    `resumed_trials` has the configs and measurements of a sweep that is being resumed, whose envs are not timed again.
    """
    surveys: dict[str, EnvFacts] = {}

    def survey(experiment: Experiment, measured: Measurements | None) -> EnvFacts:
        from headrace.run.preparation.survey import survey_env  # It loads Gymnasium.

        settings = experiment.settings
        built_from = [getattr(settings, key) for key in ENV_KEYS if not key.startswith("num_")]
        identity = repr((experiment.env, settings.model.dim, built_from))
        if identity not in surveys:
            config = experiment.config_json()
            earlier = (
                saved for params, saved in resumed_trials if all(params.get(key) == config[key] for key in _NAMING_KEYS)
            )
            surveys[identity] = survey_env(experiment, measured or next(earlier, None))
        return surveys[identity]

    return load_experiments(source, overrides, survey)
