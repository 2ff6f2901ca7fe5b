"""Summarises a sweep: for each setting, how its trials did on average."""

from collections import defaultdict
from statistics import fmean, stdev
from typing import NotRequired, TypedDict

from rich.console import Console
from rich.table import Table
from rich.text import Text

from headrace.configs import result_keys
from headrace.configs.loading.experiment import Experiment
from headrace.run.reporting.results import Result, flat, reached

_UNLIMITED_WIDTH = 100_000  # the table goes into a log message, and must not be wrapped


class SettingSummary(TypedDict):
    """One entry of `summary.json`. A setting is one point of the grid, and its trials differ only in their seeds."""

    setting: str
    trials: int
    finished: int
    return_mean: float | None
    return_std: float | None
    env_steps_mean: float | None
    fqe_discounted_return_mean: NotRequired[float]  # only if offline trials have estimated their return


def final_return(result: Result) -> float | None:
    """Returns a trial's last evaluation return, or its training return if it was not evaluated."""
    metrics = flat(result.metrics)
    evaluation_return = metrics.get(result_keys.EVALUATION_RETURN)
    return metrics[result_keys.RETURN] if evaluation_return is None else evaluation_return


def estimated_return(result: Result) -> float | None:
    """Returns what fitted Q evaluation made of an offline trial's last policy, if it ran."""
    return flat(result.metrics).get(result_keys.FQE_RETURN)


def summarise(experiments: list[Experiment], results: list[Result | None]) -> list[SettingSummary]:
    """Groups the trials by setting. `results` has None for each trial that failed or never started.

    A trial that a signal ended short of its stop conditions does not count either.
    """
    by_setting: dict[str, list[Result | None]] = defaultdict(list)
    for experiment, result in zip(experiments, results, strict=True):
        is_cut_short = result and experiment.stop and not reached(flat(result.metrics), experiment.stop)
        by_setting[experiment.setting].append(None if is_cut_short else result)
    return [_summarise_setting(setting, trials) for setting, trials in by_setting.items()]


def format_table(summaries: list[SettingSummary]) -> str:
    """Returns the summaries as a plain-text table."""
    table = Table("setting", box=None, pad_edge=False)
    for heading in ("finished", "mean return", "std", "mean steps"):
        table.add_column(heading, justify="right")
    estimates = [summary.get("fqe_discounted_return_mean") for summary in summaries]
    has_estimates = any(estimate is not None for estimate in estimates)
    if has_estimates:
        table.add_column("estimated discounted return", justify="right")
    for summary, estimate in zip(summaries, estimates, strict=True):
        table.add_row(
            Text(summary["setting"]),  # as a str, its square brackets would be read as markup
            f"{summary['finished']} of {summary['trials']}",
            _format_number(summary["return_mean"], decimals=2),
            _format_number(summary["return_std"], decimals=2),
            _format_number(summary["env_steps_mean"], decimals=0),
            *([_format_number(estimate, decimals=2)] if has_estimates else []),
        )
    console = Console(width=_UNLIMITED_WIDTH, color_system=None, force_terminal=False, force_jupyter=False)
    with console.capture() as capture:
        console.print(table)
    return capture.get().rstrip("\n")


def _summarise_setting(setting: str, trials: list[Result | None]) -> SettingSummary:
    finished = [result for result in trials if result]
    returns = [value for value in map(final_return, finished) if value is not None]
    env_steps = [result.metrics[result_keys.STEPS] for result in finished]
    summary = SettingSummary(
        setting=setting,
        trials=len(trials),
        finished=len(finished),
        return_mean=fmean(returns) if returns else None,
        return_std=stdev(returns) if len(returns) > 1 else None,
        env_steps_mean=fmean(env_steps) if env_steps else None,
    )
    if estimates := [value for value in map(estimated_return, finished) if value is not None]:
        summary["fqe_discounted_return_mean"] = fmean(estimates)
    return summary


def _format_number(value: float | None, decimals: int) -> str:
    return "-" if value is None else f"{value:,.{decimals}f}"
