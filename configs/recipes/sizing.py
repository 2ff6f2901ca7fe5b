"""Fits a recipe to an env's cost and to the machine: the budget, the envs and runners, and the evaluations."""

import math
from dataclasses import replace
from typing import Any

from headrace.configs.recipes.catalog import Recipe
from headrace.configs.recipes.facts import EnvFacts, Measurements

_SLOW_STEP_IN_UPDATES = 4  # An env is slow if one step takes as long as this many updates.
_MAX_STEPPING_S = 3600
_MIN_STEPS = 10_000
_MIN_STEPPING_S_FOR_RAY = 60  # Below this, Ray's start takes too much of what its runners would save.
_MAX_RUNNERS = 16
_VECTORIZED_ENVS = 16

_EVALUATIONS = 30
_RESULTS_PER_EVALUATION = 4
_MIN_EPISODES = 5
_MAX_EPISODES = 30
_PASSES_TO_STOP = 5
_USUAL_EPISODE_STEPS = 1000
_LONG_HORIZON = 10_000
_DEFAULT_TIMEOUT_S = 180


def for_step_cost(recipe: Recipe, measured: Measurements) -> Recipe:
    """Returns the recipe as it is, or for a slow env one that learns more from each of fewer steps."""
    if measured.step_s < _SLOW_STEP_IN_UPDATES * recipe.update_s:
        return recipe
    affordable_steps = max(_MIN_STEPS, _round_down(_MAX_STEPPING_S / measured.step_s))
    steps = min(recipe.steps // recipe.steps_per_update, affordable_steps)
    return replace(recipe, steps=steps, steps_per_update=1, num_envs=1)


def sampling_keys(recipe: Recipe, facts: EnvFacts, needs_ray: bool) -> dict[str, Any]:
    """Returns the numbers of runners and envs. They change how fast a run goes, and not what it learns."""
    runners = _runners(recipe, facts.measured)
    if needs_ray or facts.is_exclusive:  # Such a simulator can be evaluated only in another process.
        runners = max(1, runners)
    num_envs = facts.batch_size or (_VECTORIZED_ENVS if facts.is_vectorized else recipe.num_envs)
    return {"num_env_runners": runners, "num_envs_per_env_runner": num_envs}


def horizon_for(facts: EnvFacts) -> int | None:
    """Returns a time limit for an env that shows none, without which a greedy episode might never end."""
    measured = facts.measured
    if not measured.may_never_end:
        return None
    has_image = any(leaf.image_axes for leaf in facts.specs.leaves)
    has_short_episodes = measured.episodes and measured.longest_episode <= _USUAL_EPISODE_STEPS // 10
    is_continuing = not measured.episodes and measured.longest_episode > _LONG_HORIZON
    if (has_short_episodes or is_continuing) and not has_image:
        return _USUAL_EPISODE_STEPS
    return max(_LONG_HORIZON, measured.longest_episode)


def evaluation_keys(steps: int, facts: EnvFacts, counts_steps: bool) -> dict[str, Any]:
    """Returns the keys for greedy evaluations that take about as many env steps as the training between them.

    With `counts_steps`, the user has chosen env steps as the unit of an evaluation's duration.
    """
    measured = facts.measured
    episode_steps = measured.time_limit or _USUAL_EPISODE_STEPS
    if measured.longest_episode > episode_steps:
        episode_steps = horizon_for(facts) or measured.longest_episode
    interval = max(1, _round_down(steps / _EVALUATIONS))
    episodes = min(max(interval // episode_steps, _MIN_EPISODES), _MAX_EPISODES)
    interval = max(interval, min(episodes * episode_steps, steps // _MIN_EPISODES))
    episodes = min(episodes, max(2, math.ceil(interval / episode_steps)))  # Fewer, if the budget is a few episodes.
    keys = {
        "evaluation_interval": f"{interval} steps",
        "evaluation_duration": episodes * episode_steps if counts_steps else episodes,
        "evaluation_config.explore": False,
        "evaluation_passes_to_stop": _PASSES_TO_STOP,
        "min_sample_timesteps_per_iteration": math.ceil(interval / _RESULTS_PER_EVALUATION),
        "min_time_s_per_iteration": 0,
        "metrics_num_episodes_for_smoothing": 20,
    }
    generous_s = 3 * episodes * episode_steps * measured.step_s
    if generous_s > _DEFAULT_TIMEOUT_S:
        keys["evaluation_sample_timeout_s"] = _round_down(2 * generous_s)
    return keys


def _runners(recipe: Recipe, measured: Measurements) -> int:
    """Returns as many runners as keep the learner busy and fit the machine, or 0 where Ray would gain little."""
    runners_per_learner = measured.step_s * recipe.steps_per_update / recipe.update_s
    fitting = round(measured.cores / max(measured.cpu_share, 1 / _MAX_RUNNERS))  # An env that waits needs no core.
    is_worthwhile = runners_per_learner >= 0.5 and measured.step_s * recipe.steps >= _MIN_STEPPING_S_FOR_RAY
    if not is_worthwhile or fitting < 2:
        return 0
    return min(math.ceil(runners_per_learner), fitting, _MAX_RUNNERS)


def _round_down(number: float) -> int:
    """Returns a number with only its first digit, such as 6,000 for 6,667."""
    whole = max(1, int(number))
    unit = 10 ** (len(str(whole)) - 1)
    return whole // unit * unit
