"""Words the progress line and its legend, and fits the line to the terminal's width."""

from typing import NamedTuple

from headrace.configs import result_keys
from headrace.configs.schema.common import Settings
from headrace.run.reporting.bottleneck import busiest_part
from headrace.run.reporting.results import FlatResult

# Envs report an episode's success under one of these keys of `info`.
_SUCCESS_KEYS = ("is_success", "success")
# The parts that a narrow terminal leaves out, first to last.
_LEAST_NEEDED = ("ratio", "updates/s", "epsilon", "bottleneck", "steps/s", "left", "time")


class Status(NamedTuple):
    """What the driver knows of a run at one moment."""

    result: FlatResult
    warm_up_end: int | None = None  # the env step at which warm-up ends, while it lasts
    time_shares: dict[str, float] | None = None  # once they have been measured


class Pace(NamedTuple):
    """How fast the run has lately been going."""

    steps_per_s: float
    updates_per_s: float
    time_left: str | None


def legend(settings: Settings) -> str:
    """Returns the sentences that say which episodes the line's returns are from."""
    if settings.is_offline:
        return _offline_legend(settings)
    episodes = f"the last {settings.metrics_num_episodes_for_smoothing:,} training episodes"
    if settings.ape_x and settings.runners > 1:
        episodes += " of the runners that explore least"
    training = f'"return" is the mean of {episodes}' + (", with exploration." if settings.explore else ".")
    if not settings.evaluators:
        keys = "evaluation_interval"
        if settings.evaluation_config.explore:
            keys += " and evaluation_config.explore: false"
        return f"{training} For the greedy return, set {keys}." if settings.explore else training
    if settings.evaluation_config.explore:
        return (
            f'{training} "evaluation" is that of the latest evaluation, which explores too. For the greedy return, set '
            "evaluation_config.explore: false."
        )
    return f'{training} "greedy" is that of the latest evaluation, without exploration.'


def progress_line(status: Status, pace: Pace, settings: Settings, width: int | None = None) -> str:
    """Returns the line. If it is longer than `width`, it leaves out the parts that matter least."""
    parts = _offline_parts(status.result, pace, settings) if settings.is_offline else _parts(status, pace, settings)
    for name in _LEAST_NEEDED:
        if width is not None and len("  ".join(parts.values())) > width:
            parts.pop(name, None)
    return "  ".join(parts.values())[:width]


def estimate_line(result: FlatResult) -> str | None:
    """Returns the sentences that give an offline run's estimated return beside the data's, if it has an estimate."""
    estimate = result.get(result_keys.FQE_RETURN)
    if estimate is None:
        return None
    return (
        f"Fitted Q evaluation estimates the policy's discounted return at {_format_number(estimate)}, and the data's "
        f"own is {_format_number(result[result_keys.DATA_DISCOUNTED_RETURN])}. The estimate is not a measurement, and "
        "holds only as far as the data covers what the policy does."
    )


def format_duration(seconds: float) -> str:
    """Returns a duration as m:ss, or as h:mm:ss."""
    minutes, seconds = divmod(max(0, round(seconds)), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


def _parts(status: Status, pace: Pace, settings: Settings) -> dict[str, str]:
    """Returns the parts of the line that have something to say, by name and in their order."""
    result = status.result
    parts = {"time": format_duration(result[result_keys.TIME]), "steps": f"{result[result_keys.STEPS]:,} steps"}
    if status.warm_up_end is not None:
        parts["steps"] += f" (warm-up until {status.warm_up_end:,})"
    parts["return"] = _returns("return", result, prefix="", remarks=["exploring"] if settings.explore else [])
    if result.get(result_keys.EVALUATION_RETURN) is not None:
        label = "evaluation" if settings.evaluation_config.explore else "greedy"
        parts["evaluation"] = _returns(label, result, prefix="evaluation/", remarks=[])
    if result.get(result_keys.EPSILON):
        parts["epsilon"] = f"epsilon {result[result_keys.EPSILON]:.2g}"
    parts["steps/s"] = f"{pace.steps_per_s:,.0f} steps/s"
    if status.warm_up_end is None:
        parts["updates/s"] = f"{pace.updates_per_s:,.0f} updates/s"
        parts["ratio"] = f"ratio {_format_number(result['replay/ratio'])}"
    if status.time_shares and (busiest := busiest_part(status.time_shares, settings)):
        parts["bottleneck"] = f"bottleneck {busiest}"
    if pace.time_left:
        parts["left"] = f"{pace.time_left} left"
    return parts


def _offline_legend(settings: Settings) -> str:
    if not settings.evaluators:
        return "The run plays no episodes, so it shows no return."
    if settings.evaluation_config.explore:
        return '"evaluation" is the mean return of the latest evaluation in the env, which explores.'
    return '"greedy" is the mean return of the latest evaluation in the env, without exploration.'


def _offline_parts(result: FlatResult, pace: Pace, settings: Settings) -> dict[str, str]:
    """Returns the parts of an offline run's line. Its only return is one that an evaluation has measured."""
    parts = {"time": format_duration(result[result_keys.TIME]), "updates": f"{result[result_keys.UPDATES]:,} updates"}
    if result.get(result_keys.EVALUATION_RETURN) is not None:
        label = "evaluation" if settings.evaluation_config.explore else "greedy"
        parts["evaluation"] = _returns(label, result, prefix="evaluation/", remarks=[])
    held_out = {"TD error": result_keys.HELD_OUT_TD_ERROR, "action distance": result_keys.HELD_OUT_DISTANCE}
    figures = [f"{name} {_format_number(result[key])}" for name, key in held_out.items() if result[key] is not None]
    if figures:
        parts["held out"] = f"held out: {', '.join(figures)}"
    decimals = 1 if pace.updates_per_s < 10 else 0  # CQL's updates can take a second each.
    parts["updates/s"] = f"{pace.updates_per_s:,.{decimals}f} updates/s"
    if pace.time_left:
        parts["left"] = f"{pace.time_left} left"
    return parts


def _returns(label: str, result: FlatResult, prefix: str, remarks: list[str]) -> str:
    """Returns the mean return under this prefix of result keys, with the remarks and any success rate in brackets."""
    mean = result[prefix + result_keys.RETURN]
    rate = success_rate(result, f"{prefix}{result_keys.EPISODE_METRICS}")
    if rate is not None:
        remarks = [*remarks, f"{rate:.0%} success"]
    text = f"{label} {_format_number(mean)}"
    return f"{text} ({', '.join(remarks)})" if remarks and mean is not None else text


def success_rate(result: FlatResult, prefix: str = "") -> float | None:
    """Returns the mean of the metric of success under this prefix, unless there is none or it is not from 0 to 1."""
    for name in _SUCCESS_KEYS:
        key = f"{prefix}{name}"
        mean = result.get(f"{key}_mean")
        if mean is not None and result.get(f"{key}_min", 0) >= 0 and result.get(f"{key}_max", 1) <= 1:
            return mean
    return None


def _format_number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
