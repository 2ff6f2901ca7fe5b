"""Converts a multi-agent config that counts agent steps, as RLlib's may, to one that counts env steps."""

import math
from dataclasses import replace
from typing import Any

from headrace.configs import result_keys
from headrace.configs.diagnostics import origin_of
from headrace.configs.recipes.summary import ORIGIN as RECIPE
from headrace.errors import InputError
from headrace.run.preparation.prepared import Prepared

_COUNTS = ("num_steps_sampled_before_learning_starts", "min_sample_timesteps_per_iteration")


def in_env_steps(prepared: Prepared) -> Prepared:
    """Returns the run with `count_steps_by: env_steps`, and a notice of each value that this has changed.

    An env step is taken for one step of every possible agent. Raises `InputError` for a stop condition on agent steps.
    """
    experiment = prepared.experiment
    settings = experiment.settings
    agents = prepared.plan.specs.streams_per_env
    if agents == 1 or settings.is_offline:
        return prepared
    if origin := experiment.agent_steps_stop:
        problem = f"counts agent steps, and this env has {agents} agents. Stop on {result_keys.STEPS}, which counts"
        raise InputError(origin.says(f"{problem} steps of the whole env."))
    if settings.count_steps_by == "env_steps":
        return prepared

    counts = [*_COUNTS]
    if not settings.ape_x:  # Its period is in trained transitions.
        counts.append("target_network_update_freq")
    if settings.evaluation_duration_unit == "timesteps":
        counts.append("evaluation_duration")
    changes: dict[str, Any] = {key: math.ceil(getattr(settings, key) / agents) for key in counts}
    changes["training_intensity"] = settings.replay_ratio * agents
    # A recipe's values are in env steps already.
    changes = {key: value for key, value in changes.items() if origin_of((key,), experiment.origins).where != RECIPE}
    values = "".join(f", {key}: {value:.10g}" for key, value in changes.items())
    notice = experiment.about("count_steps_by", f"with {agents} agents is read as count_steps_by: env_steps{values}.")
    prepared = replace(prepared, experiment=replace(experiment, notices=[*experiment.notices, notice]))
    return prepared.with_settings(count_steps_by="env_steps", **changes)
