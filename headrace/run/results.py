"""An iteration's result, from the run's totals at its start and at its end."""

from statistics import fmean
from typing import Any

from headrace.configs import metrics
from headrace.messages import Status

Row = dict[str, Any]  # flat: "/" in a key is nesting in result.json


def result_row(before: Status, after: Status, seconds: float, batch_size: int) -> Row:
    returns = [episode_return for episode_return, _ in after.recent_episodes]
    lengths = [length for _, length in after.recent_episodes]
    steps, waited = after.env_steps - before.env_steps, after.waited_s - before.waited_s
    return {
        metrics.STEPS: after.env_steps,
        "num_env_steps_per_s": _share(steps, seconds),
        metrics.RETURN: fmean(returns) if returns else None,
        "env_runners/episode_return_min": min(returns, default=None),
        "env_runners/episode_return_max": max(returns, default=None),
        "env_runners/episode_len_mean": fmean(lengths) if lengths else None,
        "env_runners/num_episodes_lifetime": after.episodes,
        "env_runners/policy_lag_mean": _share(after.lag_sum - before.lag_sum, steps),
        "env_runners/policy_lag_max": after.lag_max,
        "learners/num_updates_lifetime": after.updates,
        "learners/num_updates_per_s": _share(after.updates - before.updates, seconds),
        "learners/num_env_steps_trained_lifetime": after.updates * batch_size,
        "learners/num_compilations": after.compilations,
        "learners/wait_fraction": _share(waited, waited + after.busy_s - before.busy_s),
        **{f"learners/{name}": value for name, value in after.metrics.items()},
        **{f"replay/{name}": value for name, value in after.replay.items()},
        "replay/ratio": _share(after.updates * batch_size, after.steps_since_warm_up) if after.updates else None,
    }


def reached(row: Row, stop: dict[str, float]) -> str | None:
    """The first stop condition that this row meets."""
    return next((key for key, threshold in stop.items() if row[key] is not None and row[key] >= threshold), None)


def nested(row: Row) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in row.items():
        *groups, name = key.split("/")
        group = result
        for each in groups:
            group = group.setdefault(each, {})
        group[name] = value
    return result


def _share(part: float, whole: float) -> float | None:
    return part / whole if whole else None
