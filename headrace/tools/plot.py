"""Implements `headrace plot`: draws learning curves against env steps and against time.

Runs that differ only in their seed form one group, which is drawn as its mean and its range.
"""

import json
import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from headrace.checkpoint.store import read_from
from headrace.configs import result_keys
from headrace.core import imports
from headrace.core.paths import Location, output_file, to_path
from headrace.errors import InputError, suggestion
from headrace.run.reporting import logs
from headrace.run.reporting.results import FlatResult, flat
from headrace.run.saving.directory import PARAMS, SUMMARY
from headrace.run.saving.saved_results import logged_results

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.lines import Line2D

X_AXES = {result_keys.STEPS: "env steps", result_keys.TIME: "seconds of training"}
OFFLINE_X_AXES = {result_keys.UPDATES: "updates", result_keys.TIME: "seconds of training"}
# Offline runs have no training return. In its place, the first of these that they have is drawn.
OFFLINE_METRICS = (
    result_keys.EVALUATION_RETURN,
    result_keys.HELD_OUT_DISTANCE,
    "learners/critic_loss",
    "learners/loss",
)
GRID_POINTS = 300  # at which the curves of a group are averaged
MAX_KEYS_IN_LABEL = 3
_SEED_AMONG_KEYS = re.compile(r"[-_ .]*seed[-_= ]*\d+")  # as in "lr=0.1-seed=2"
_SEED_AT_END = re.compile(r"[-_ .]*(seed)?[-_ ]*\d+$")  # as in "sac-2" or "sac_seed2"

log = logging.getLogger("headrace")


class Run(NamedTuple):
    """Holds what a plot needs of one run directory."""

    name: str
    config: dict[str, Any]  # flat, and without the seed
    results: list[FlatResult]


def plot(locations: Sequence[Location], output: Location, metric: str = result_keys.RETURN) -> None:
    """Plots a metric of the runs or sweeps in `locations`, and writes the picture to `output`."""
    runs = [_read(path) for path in _run_directories(locations)]
    figure = draw(runs, result_keys.newest_name(metric))
    with output_file(output, "--output", (".png", ".svg", ".pdf")) as draft:
        figure.savefig(draft, dpi=120)


def draw(runs: list[Run], metric: str) -> "Figure":
    """Returns a figure with one panel for each of `X_AXES`, and in each a curve for each group of runs."""
    matplotlib = imports.import_extra("matplotlib", "headrace plot", "plot")
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter

    if metric == result_keys.RETURN and all(map(_is_offline, runs)):
        metric = next((key for key in OFFLINE_METRICS if any(_has_metric(run, key) for run in runs)), metric)
    runs = _runs_with_metric(runs, metric)
    x_axes = OFFLINE_X_AXES if any(map(_is_offline, runs)) else X_AXES
    groups = _group_by_config(runs)
    legend_rows = len(groups) // 2
    with matplotlib.rc_context({"text.parse_math": False, "axes.spines.top": False, "axes.spines.right": False}):
        figure = Figure(figsize=(10, 3.6 + 0.2 * legend_rows), layout="constrained")
        panels = figure.subplots(1, 2, sharey=True)
        for panel, (x_key, title) in zip(panels, x_axes.items(), strict=True):
            lines = [_draw_group(panel, group, x_key, metric, f"C{index}") for index, group in enumerate(groups)]
            panel.set_xlabel(title)
            panel.set_xlim(left=0)
            panel.grid(alpha=0.25)
        panels[0].xaxis.set_major_formatter(EngFormatter(sep=""))
        panels[0].set_ylabel("mean episode return" if metric == result_keys.RETURN else metric)
        figure.legend(lines, _labels(groups), loc="outside upper center", ncols=2, frameon=False)
    return figure


def _draw_group(panel: "Axes", group: list[Run], x_key: str, metric: str, colour: str) -> "Line2D":
    """Draws each seed's curve, and their mean and range over the interval that all cover. Returns the main line."""
    curves = [_curve(run, x_key, metric) for run in group]
    if len(curves) == 1:
        x, y = curves[0]
        return panel.plot(x, y, color=colour, marker="o" if len(x) == 1 else None)[0]
    for x, y in curves:
        panel.plot(x, y, color=colour, linewidth=0.6, alpha=0.5, marker="." if len(x) == 1 else None)
    first = max(x[0] for x, _ in curves)
    last = min(x[-1] for x, _ in curves)
    grid = np.linspace(first, last, GRID_POINTS if first < last else 0)
    values = np.array([np.interp(grid, x, y) for x, y in curves])
    panel.fill_between(grid, values.min(axis=0), values.max(axis=0), color=colour, alpha=0.2, linewidth=0)
    return panel.plot(grid, values.mean(axis=0), color=colour, linewidth=2)[0]


def _curve(run: Run, x_key: str, metric: str) -> np.ndarray:
    """Returns x and y, as an array of shape [2, points], from the results in which the metric has a value."""
    points = [(result[x_key], result[metric]) for result in run.results if result.get(metric) is not None]
    return np.array(points).T


def _run_directories(locations: Sequence[Location]) -> list[Path]:
    """Returns each run directory once. A location may be a run, one of its checkpoints, or a folder of runs."""
    found: dict[str, Path] = {}
    for location in locations:
        path = to_path(location)
        if path.name == SUMMARY and len(locations) > 1:
            continue  # the shell has expanded `sweep/*`
        if path.name.startswith("checkpoint_") and _has_results(path.parent):
            path = path.parent
        candidates = [path] if _has_results(path) or not path.is_dir() else sorted(path.iterdir())
        runs = [candidate.absolute() for candidate in candidates if _has_results(candidate)]
        if not runs:
            raise InputError(f"{location}: holds no {logs.RESULTS}. Give run directories, or a sweep's.")
        found |= {str(run): run for run in runs}
    return list(found.values())


def _has_results(path: Path) -> bool:
    return (path / logs.RESULTS).exists()


def _read(path: Path) -> Run:
    """Reads a run's results and its config. A run without `params.json` gets a config that is like no other's."""
    try:
        results = logged_results(path)
        config = flat(json.loads((path / PARAMS).read_bytes())) if (path / PARAMS).exists() else {"path": str(path)}
    except (OSError, ValueError, AttributeError) as error:
        raise InputError(f"{path}: cannot be read: {error}") from None
    with suppress(InputError):  # params.json does not name the algorithm, so it is taken from a checkpoint, if any
        config["run"] = read_from(path, lambda checkpoint: checkpoint.manifest.run)
    return Run(path.name, {key: value for key, value in config.items() if key not in ("seed", "profile")}, results)


def _is_offline(run: Run) -> bool:
    return _has_metric(run, result_keys.DATA_RETURN)


def _has_metric(run: Run, metric: str) -> bool:
    return any(result.get(metric) is not None for result in run.results)


def _runs_with_metric(runs: list[Run], metric: str) -> list[Run]:
    """Returns the runs that have a value of the metric, and warns of the others. Raises `InputError` if none has."""
    with_metric = [run for run in runs if _has_metric(run, metric)]
    if not with_metric:
        known_keys = {key for run in runs if run.results for key in run.results[-1]}
        hint = " No episode had ended." if metric in known_keys else suggestion(metric, known_keys)
        raise InputError(f"no run has a value of {metric}.{hint}")
    for run in runs:
        if run not in with_metric:
            log.warning(f"Notice: {run.name} has no value of {metric}, and is left out.")
    return with_metric


def _group_by_config(runs: list[Run]) -> list[list[Run]]:
    by_config = defaultdict(list)
    for run in runs:
        by_config[json.dumps(run.config, sort_keys=True)].append(run)
    return list(by_config.values())


def _labels(groups: list[list[Run]]) -> list[str]:
    """Labels each group by the keys in which the groups differ, if those are few, or else by its directory's name."""
    configs = [group[0].config for group in groups]
    keys = dict.fromkeys(key for config in configs for key in config)
    differing = [key for key in keys if any(config.get(key) != configs[0].get(key) for config in configs)]
    label_by_keys = 0 < len(differing) <= MAX_KEYS_IN_LABEL and "path" not in differing
    labels = []
    for group, config in zip(groups, configs, strict=True):
        if label_by_keys:
            label = ", ".join(f"{key.replace('/', '.')}={config.get(key)}" for key in differing)
        elif len(group) > 1:
            label = _without_seed(group[0].name)
        else:
            label = group[0].name
        labels.append(f"{label} ({len(group)} seeds)" if len(group) > 1 else label)
    return labels


def _without_seed(name: str) -> str:
    pattern = _SEED_AMONG_KEYS if "=" in name else _SEED_AT_END
    return pattern.sub("", name) or name
