"""Completes a trial that has `recipe: auto`: it surveys the env, and lays a recipe's keys under the user's own."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from headrace.configs import result_keys
from headrace.configs.diagnostics import Diagnostics, Origin
from headrace.configs.loading.experiment import Experiment, Written, algorithm_of, own_settings, resolve
from headrace.configs.loading.stopping import stop_conditions
from headrace.configs.recipes import sizing
from headrace.configs.recipes.catalog import recipe_for
from headrace.configs.recipes.facts import EnvFacts, Measurements
from headrace.configs.recipes.keys import config_keys
from headrace.configs.recipes.memory import for_memory
from headrace.configs.recipes.summary import Choice
from headrace.configs.rllib import known_keys
from headrace.configs.schema.algorithms import QSettings
from headrace.configs.schema.common import Settings
from headrace.configs.schema.offline import OfflineKeys
from headrace.core.nested import unflatten

# Builds an experiment's env and returns its facts. Given a resumed run's measurements, it takes no new ones.
Survey = Callable[[Experiment, Measurements | None], EnvFacts]

# These keys of `config` decide which env is built, and how its spaces are read.
ENV_KEYS = (
    "env_config",
    "env_wrappers",
    "horizon",
    "gym_env_vectorize_mode",
    "preprocessor_pref",
    "action_mask_key",
    "observe_agent_id",
    "action_bound",
    "image_channels",
    "num_env_runners",
    "num_envs_per_env_runner",
)


def asks_for_recipe(written: Written) -> bool:
    """Returns whether the file, or the last `--set` of the key, says `recipe: auto`."""
    values = [layer["recipe"] for layer in (written.spec, *written.sets) if "recipe" in layer]
    return bool(values) and values[-1] == "auto"


def with_recipe(name: str, written: Written, survey: Survey | None, diagnostics: Diagnostics) -> Written | None:
    """Returns the trial with an algorithm, a recipe's keys and stop conditions, or None after reporting a problem."""
    named = algorithm_of(written, Diagnostics())
    if named and issubclass(named, OfflineKeys):
        notice = f"has no effect, since there is none for {named.run}. Its own defaults apply."
        diagnostics.notice(Origin(written.where(("recipe",)), "recipe"), notice)
        return written
    if survey is None:
        problem = "chooses the config from the env, so it cannot be checked without building that."
        diagnostics.problem(Origin(written.where(("recipe",)), "recipe"), problem)
        return None
    env_diagnostics = Diagnostics()  # Its notices come up again with the whole trial.
    env_alone = resolve(name, _env_part(written), env_diagnostics)
    diagnostics.problems += env_diagnostics.problems
    if env_alone is None:
        return None
    facts = survey(env_alone, written.resumed_measurements)

    if not (written.run or written.spec.get("run")):
        written = replace(written, spec=written.spec | {"run": "DQN" if facts.specs.action.discrete else "SAC"})
    settings_type = algorithm_of(written, diagnostics)
    if settings_type is None:
        return None
    # Any problem with the user's own keys is reported when the whole trial is resolved.
    own = own_settings(written, settings_type) or settings_type.model_construct()
    recipe = recipe_for(facts.specs, _may_be_table(own), has_hindsight=bool(own.hindsight))
    if own.is_recurrent:
        recipe = for_memory(recipe, facts)
    recipe = sizing.for_step_cost(recipe, facts.measured)
    steps = _own_step_limit(written) or recipe.steps
    keys = config_keys(recipe, facts, own, steps)

    stop: dict[str, float] = {result_keys.STEPS: steps}
    evaluates = own.evaluation_interval or "evaluation_interval" not in own.model_fields_set
    if facts.reward_threshold is not None and not _stops_on_own_score(written):
        stop = {result_keys.EVALUATION_RETURN if evaluates else result_keys.RETURN: facts.reward_threshold} | stop
    adds_horizon = "horizon" in keys and "horizon" not in own.model_fields_set
    choice = Choice(recipe.name, facts.measured, adds_horizon)
    return replace(written, recipe_keys=unflatten(keys, "."), recipe_stop=stop, recipe=choice)


def _env_part(written: Written) -> Written:
    """Returns the trial with only the keys that its env is built from, since its algorithm may not be known yet."""

    def env_keys(values: Any) -> dict[str, Any]:
        if not isinstance(values, dict):
            return {}
        kept = {key: value for key, value in values.items() if known_keys.ALIASES.get(key, key) in ("env", *ENV_KEYS)}
        if isinstance(values.get("model"), dict) and "dim" in values["model"]:
            kept["model"] = {"dim": values["model"]["dim"]}
        return kept

    if written.bare:
        spec = env_keys(written.spec)
    else:
        spec = {"env": written.spec.get("env"), "config": env_keys(written.spec.get("config"))}
    return replace(written, spec=spec, sets=[env_keys(values) for values in written.sets], stops=[], run="DQN")


def _may_be_table(own: Settings) -> bool:
    """Returns whether the run is Q-learning, and the user has asked for no hidden layer of any kind."""
    if not isinstance(own, QSettings) or own.is_recurrent:
        return False
    layers = [getattr(own.model, key) for key in own.model.model_fields_set if key.endswith("hiddens")]
    if "hiddens" in own.model_fields_set:
        layers.append(own.model_dump()["hiddens"])
    return not any(layers) and not own.own_code


def _own_step_limit(written: Written) -> int | None:
    """Returns the user's stop condition on env steps, over which the recipe's schedules are stretched."""
    in_file = written.spec.get("stop")
    stop = stop_conditions(
        in_file if isinstance(in_file, dict) else {}, written.origin, written.stops, None, Diagnostics()
    )
    return max(1, math.ceil(stop[result_keys.STEPS])) if result_keys.STEPS in stop else None


def _stops_on_own_score(written: Written) -> bool:
    """Returns whether the user sets or removes a stop condition on a return or a metric, in place of the env's."""
    return any("episode_return" in key or "custom_metrics" in key for key in written.own_stop_keys)
