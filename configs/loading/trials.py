"""Expands a config and the command line's options into trials: one for each experiment, grid point and sample."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from headrace.configs.diagnostics import Diagnostics, Origin, dotted
from headrace.configs.loading import grids, recipe, zoo
from headrace.configs.loading.experiment import Experiment, Written, algorithm_of, resolve
from headrace.configs.loading.files import Document, KeyPath, parse
from headrace.configs.loading.resumed import ResumedRun, is_params
from headrace.configs.loading.sources import ConfigSource, experiments_in, open_source, recipe_document
from headrace.core.imports import sparing_the_gpu
from headrace.core.naming import without_addresses
from headrace.errors import InputError

MAX_TRIALS = 1000
# The seeds of a grid point's samples are this far apart, so that they do not collide under a grid of seeds.
SEED_STRIDE = 1_000_000
MAX_FOLDER_NAME_BYTES = 120

GridValues = dict[str, Any]  # The value that each grid gave, by dotted key.


@dataclass(frozen=True)
class Overrides:
    """The command line's options that change a config."""

    sets: Sequence[str] = ()  # Each `--set KEY=VALUE`.
    stops: Sequence[str] = ()  # Each `--stop KEY=VALUE`.
    env: str | None = None
    run: str | None = None
    experiment: str | None = None  # The one experiment to take from a file that has several.
    imports_code: bool = True  # Whether a user's algorithm may be imported to learn its keys.
    resumed: ResumedRun | None = None  # With `--resume`, the run in `--output`. It completes a `params.json`.


class _Grid(NamedTuple):
    """An experiment's grid points. They are made on demand, so that too large a grid is refused first."""

    size: int
    points: Iterator[tuple[Written, GridValues]]


class _GridPoint(NamedTuple):
    """A validated experiment, and the grid values that gave it."""

    experiment: Experiment
    grid_values: GridValues


@sparing_the_gpu()
def load_experiments(
    source: ConfigSource | None, overrides: Overrides | None = None, survey: recipe.Survey | None = None
) -> list[Experiment]:
    """Returns every trial of a config, or raises one `InputError` that lists all its problems.

    Without a source, the config is the recipe for `--env`. A recipe needs `survey`, which builds the env.
    """
    overrides = overrides or Overrides()
    if source is not None:
        document, path = open_source(source)
    elif overrides.env:
        document, path = recipe_document(overrides.env, label="--env"), None
    else:
        raise InputError("Give a config, such as one from `headrace list`, or an env, as in --env CartPole-v1.")
    zoo_entry = None
    if zoo.is_zoo_file(document):
        zoo_entry = zoo.choose_entry(document, path, overrides.env, overrides.run, overrides.experiment)
        key_paths: dict[str, KeyPath] = {f"{zoo_entry.env}-{zoo_entry.run.lower()}": (zoo_entry.name,)}
    else:
        key_paths = _chosen_experiments(document, path, overrides.experiment)

    directory = path.resolve().parent if path else None
    diagnostics = Diagnostics()
    grid_by_name = {name: _grid_of(document, at, directory, overrides, diagnostics) for name, at in key_paths.items()}
    _check_count(sum(grid.size for grid in grid_by_name.values()), document)

    algorithm_diagnostics = Diagnostics()  # An unsupported algorithm is reported before all other problems.
    trials: list[Experiment] = []
    for name, grid in grid_by_name.items():
        points: list[_GridPoint] = []
        for written, grid_values in grid.points:
            point_diagnostics = Diagnostics()
            trial = zoo.as_experiment(zoo_entry, written, point_diagnostics) if zoo_entry else written
            if trial and recipe.asks_for_recipe(trial):
                trial = recipe.with_recipe(name, trial, survey, point_diagnostics)
            if trial:
                algorithm_of(trial, algorithm_diagnostics)
                if experiment := resolve(name, trial, point_diagnostics):
                    points.append(_GridPoint(experiment, grid_values))
            diagnostics.problems += point_diagnostics.problems
        points = _without_duplicates(points)
        _check_count(len(trials) + sum(point.experiment.options.num_samples for point in points), document)
        trials += _trials_of(points)
    diagnostics.problems[:0] = algorithm_diagnostics.problems
    diagnostics.raise_problems()
    return trials


def folder_name(name: str) -> str:
    """Returns a trial's name in a form that is safe and short enough for a directory."""
    safe = re.sub(r"[^\w=.+-]+", "-", name).strip("-.")
    return safe.encode()[:MAX_FOLDER_NAME_BYTES].decode(errors="ignore") or "run"


def _chosen_experiments(document: Document, path: Path | None, name: str | None) -> dict[str, KeyPath]:
    """Returns the key path of each of the document's experiments by its name, or only that of the one named."""
    key_paths = experiments_in(document, default_name=path.stem if path else "experiment")
    if name is None:
        return key_paths
    if name not in key_paths:
        raise InputError(f"{document.label}: has no experiment {name}, only {', '.join(key_paths)}.")
    return {name: key_paths[name]}


def _grid_of(
    document: Document, at: KeyPath, directory: Path | None, overrides: Overrides, diagnostics: Diagnostics
) -> _Grid:
    """Returns the grid of the experiment at this key path. Without `grid_search` it has one point."""
    spec = document.data[at[0]] if at else document.data
    is_bare = not at and "config" not in spec
    resumed = overrides.resumed if is_params(spec if is_bare else spec.get("config")) else None
    if resumed:
        directory = resumed.find_modules(directory)
    sets = parse_pairs("--set", overrides.sets)
    stops = parse_pairs("--stop", overrides.stops)
    # A `--set` may hold a grid too, so the search covers a list of the experiment, at index 0, and each `--set`.
    tree = [spec, *(_nested(key, value) for key, value in sets)]

    def where(path: KeyPath) -> str:
        return document.where((*at, *path)) if path else document.label

    def origin(path_in_tree: KeyPath) -> Origin:
        is_from_set = path_in_tree[0] > 0
        path = path_in_tree[1:]
        return Origin("--set" if is_from_set else where(path), dotted(path).removeprefix("config."))

    config_path = (0,) if is_bare else (0, "config")
    replaced = [(*config_path, *key.split(".")) for key, value in sets if not isinstance(value, dict)]
    earlier_problems = len(diagnostics.problems)
    axes = grids.find_axes(tree, origin, diagnostics, replaced=replaced)
    if len(diagnostics.problems) > earlier_problems:
        return _Grid(0, iter(()))

    def points() -> Iterator[tuple[Written, GridValues]]:
        for resolved, chosen in grids.combinations(tree, axes):
            written = Written(
                spec=resolved[0],
                where=where,
                bare=is_bare,
                sets=resolved[1:],
                stops=stops,
                env=overrides.env,
                run=overrides.run,
                directory=directory,
                imports_code=overrides.imports_code,
                resumed=resumed,
                resumed_measurements=overrides.resumed.measurements() if overrides.resumed else None,
            )
            yield written, {origin(path).key: value for path, value in chosen.items()}

    return _Grid(grids.size_of(axes), points())


def _check_count(count: int, document: Document) -> None:
    if count > MAX_TRIALS:
        raise InputError(f"{document.label}: has {count:,} trials, and the limit is {MAX_TRIALS:,}. Split the sweep.")


def _without_duplicates(points: list[_GridPoint]) -> list[_GridPoint]:
    """Drops the points that repeat an earlier one, as those of a grid over an ignored or overridden key do."""
    distinct: dict[str, _GridPoint] = {}
    for point in points:
        experiment = point.experiment
        identity = (experiment.env, experiment.settings.run, experiment.settings, experiment.stop, experiment.options)
        distinct.setdefault(repr(identity), point)
    kept = list(distinct.values())
    if len(kept) == len(points):
        return points

    varying = {key for key in points[0].grid_values if len({repr(point.grid_values[key]) for point in kept}) > 1}
    noun = "trials" if len(kept) > 1 else "trial"
    notice = (
        f"{points[0].experiment.label}: grid_search: {len(points)} combinations give {len(kept)} different "
        f"{noun}, and no other is run. num_samples repeats a trial."
    )
    return [
        _GridPoint(
            replace(experiment, notices=[*experiment.notices, notice]),
            {key: value for key, value in grid_values.items() if key in varying},
        )
        for experiment, grid_values in kept
    ]


def _trials_of(points: list[_GridPoint]) -> list[Experiment]:
    """Returns `num_samples` trials for each point. Where that makes several, each gets its own name and seed."""
    samples = [(point, sample) for point in points for sample in range(point.experiment.options.num_samples)]
    if len(samples) == 1:
        experiment = points[0].experiment
        return [replace(experiment, setting=experiment.name)]
    trials = []
    for number, ((experiment, grid_values), sample) in enumerate(samples):
        seed = number if experiment.settings.seed is None else experiment.settings.seed + SEED_STRIDE * sample
        labels = {key: f"{key}={_label_of(value)}" for key, value in grid_values.items()}
        labels_without_seed = [label for key, label in labels.items() if key != "seed"]
        trials.append(
            replace(
                experiment,
                name="_".join([experiment.name, str(number), *labels.values()]),
                setting=" ".join([experiment.name, *labels_without_seed]),
                settings=experiment.settings.model_copy(update={"seed": seed}),
            )
        )
    return trials


def _label_of(value: Any) -> str:
    """Returns a grid's value on one line, and the same in every process, since a resume finds its trial by it."""
    text = without_addresses(str(getattr(value, "__name__", value)))
    # A Flax module prints a heading, and then a line for each field.
    return text.replace("\n    # attributes\n    ", "").replace("\n    ", ", ").replace("\n", "")


def parse_pairs(option: str, texts: Sequence[str]) -> list[tuple[str, Any]]:
    """Splits each `KEY=VALUE` of a command-line option, and reads the value as YAML."""
    pairs = []
    for text in texts:
        key, equals, value = text.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{option} {text}: must have the form KEY=VALUE.")
        pairs.append((key.strip(), parse(value, f"{option} {key}").data))
    return pairs


def _nested(key: str, value: Any) -> dict[str, Any]:
    """Returns `{"a": {"b": value}}` for the key `a.b`."""
    first, dot, rest = key.partition(".")
    return {first: _nested(rest, value) if dot else value}
