"""Computes an iteration's result from the run's totals at its start and at its end."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from pathlib import Path
from statistics import fmean, mean
from typing import Any

from headrace.configs import result_keys
from headrace.configs.result_keys import PASSES_LEFT
from headrace.core.messages import Evaluation, RunStats
from headrace.core.nested import flatten, unflatten

# One iteration's result. A "/" in a key stands for a level of nesting in result.json.
FlatResult = dict[str, Any]
# RLlib's results give the growth of these totals during the iteration.
_PER_ITERATION_KEYS = {"time_this_iter_s": result_keys.TIME, "episodes_this_iter": "env_runners/num_episodes_lifetime"}


@dataclass(frozen=True)
class Result:
    """What `train` returns. For a sweep, `checkpoint` and `metrics` are those of the trial with the best return."""

    path: Path  # The run directory.
    checkpoint: Path  # The final checkpoint.
    metrics: dict[str, Any]  # The last result in result.json.
    trials: tuple["Result", ...] = ()  # For a sweep, each trial's own.


def training_result(
    before: RunStats, after: RunStats, seconds: float, batch_size: int, trained_lifetime: int | None = None
) -> FlatResult:
    """Returns the training keys of an iteration that took `seconds`.

    `trained_lifetime` is the number of transitions trained on so far, for a run whose batch size has changed.
    """
    if trained_lifetime is None:
        trained_lifetime = after.updates * batch_size
    env_steps = after.env_steps - before.env_steps
    learner_waited_s = after.waited_s - before.waited_s
    learner_busy_s = after.seconds["update"] - before.seconds["update"]
    trained_since_warm_up = after.updates_since_warm_up * batch_size
    return {
        result_keys.STEPS: after.env_steps,
        **({result_keys.AGENT_STEPS: after.agent_steps} if after.agent_steps else {}),
        "num_env_steps_per_s": _ratio(env_steps, seconds),
        **_summarize_episodes(after.recent_episodes),
        **_summarize_metrics(after.recent_metrics),
        "env_runners/num_episodes_lifetime": after.episodes,
        "env_runners/policy_lag_mean": _ratio(after.lag_sum - before.lag_sum, env_steps),
        "env_runners/policy_lag_max": after.lag_max,
        "learners/num_updates_lifetime": after.updates,
        "learners/num_updates_per_s": _ratio(after.updates - before.updates, seconds),
        "learners/num_env_steps_trained_lifetime": trained_lifetime,
        "learners/num_compilations": after.compilations,
        "learners/wait_fraction": _ratio(learner_waited_s, learner_waited_s + learner_busy_s),
        **{f"learners/{name}": value for name, value in after.metrics.items()},
        **{f"replay/{name}": value for name, value in after.replay.items()},
        "replay/ratio": _ratio(trained_since_warm_up, after.steps_since_warm_up) if trained_since_warm_up else None,
    }


def evaluation_result(evaluation: Evaluation | None) -> FlatResult:
    """Returns the `evaluation/` keys of a result. Without an evaluation, their values are None."""
    episodes = evaluation.episodes if evaluation else []
    result = {
        **_summarize_episodes(episodes),
        "env_runners/num_episodes": len(episodes) if evaluation else None,
        "num_updates_lifetime": evaluation.updates if evaluation else None,
        **_summarize_metrics(evaluation.metrics if evaluation else ()),
    }
    return {f"evaluation/{key}": value for key, value in result.items()}


def reached(result: FlatResult, stop: dict[str, float]) -> str | None:
    """Returns the key of the first stop condition that this result meets, if it meets any."""
    for key, threshold in stop.items():
        if key.startswith("evaluation/") and result.get(PASSES_LEFT):
            continue
        if result.get(key) is not None and result[key] >= threshold:
            return key
    return None


def nested(result: FlatResult) -> dict[str, Any]:
    """Returns a flat result in the nested form that result.json and the user's code get."""
    return unflatten(result, "/")


def flat(result: dict[str, Any]) -> FlatResult:
    """Returns a nested result in the flat form."""
    return flatten(result, "/")


def with_older_names(result: FlatResult) -> dict[str, Any]:
    """Returns the result nested, and under RLlib's older names too, for scripts written against any RLlib.

    As in RLlib, a figure about episodes is NaN until the first one has ended.
    """
    result = {key: math.nan if value is None and "episode_" in key else value for key, value in result.items()}
    has_agents = result_keys.AGENT_STEPS in result
    for old, new in result_keys.OLDER_NAMES.items():
        if has_agents and "agent_" in old:
            new = result_keys.AGENT_STEPS
        # Over time, RLlib has had its figures about episodes in three groups.
        groups = ("", "sampler_results/", "env_runners/") if old.startswith("episode_") else ("",)
        for prefix in ("", "evaluation/"):
            if prefix + new in result:
                result |= {prefix + group + old: result[prefix + new] for group in groups}
    for key in result_keys.LEARNING_RATES.values():
        if key in result:
            result[key.replace("learners/", "learners/default_policy/")] = result[key]
    if result_keys.LEARNING_RATES["lr"] in result:
        result["info/learner/default_policy/learner_stats/cur_lr"] = result[result_keys.LEARNING_RATES["lr"]]
    for key in [key for key in result if key.startswith(result_keys.EPISODE_GROUPS)]:
        result.setdefault(key.replace("env_runners/", "", 1), result[key])
    return {"custom_metrics": {}} | nested(result)


def growth(result: FlatResult, previous: FlatResult) -> FlatResult:
    """Returns RLlib's keys for what has happened since the previous result."""
    return {name: result[key] - previous.get(key, 0) for name, key in _PER_ITERATION_KEYS.items()}


def _summarize_episodes(episodes: list[tuple[float, int]]) -> FlatResult:
    """Returns the keys about episodes' returns and lengths."""
    returns = [episode_return for episode_return, _ in episodes]
    return {
        result_keys.RETURN: fmean(returns) if returns else None,
        "env_runners/episode_return_min": min(returns, default=None),
        "env_runners/episode_return_max": max(returns, default=None),
        "env_runners/episode_len_mean": fmean(length for _, length in episodes) if episodes else None,
    }


def _summarize_metrics(episodes: Sequence[dict[str, float]]) -> FlatResult:
    """Returns the mean, minimum and maximum of each of the user's metrics, over the episodes that have it.

    One from `metrics_logger` is named `NAME/REDUCTION/WINDOW`. It also gets RLlib's key, with that reduction.
    """
    by_name: dict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        for name, value in episode.items():
            by_name[name].append(value)
    result = {}
    for full_name, values in by_name.items():
        name, *how = full_name.split("/")
        if how and not result_keys.is_built_in(f"env_runners/{name}"):
            reduction, window = how
            reduce: Any = {"mean": _mean, "min": min, "max": max, "sum": sum, "item": itemgetter(-1)}[reduction]
            result[f"env_runners/{name}"] = reduce(values[-int(window) :])
        key = f"{result_keys.EPISODE_METRICS}{name}"
        result[f"{key}_mean"] = _mean(values)
        result[f"{key}_min"] = min(values)
        result[f"{key}_max"] = max(values)
    return result


def _mean(values: list[float]) -> float:
    try:
        return fmean(values)
    except OverflowError:  # Their sum is too large for a float. The slower `mean` is exact.
        return mean(values)


def _ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if denominator else None
