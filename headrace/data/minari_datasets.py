"""Reads a Minari dataset that is on this machine, as the arrays of an `.npz` file of episodes."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from headrace.buffer import episodes
from headrace.buffer.episodes import Arrays, Mismatch
from headrace.core import imports, nested
from headrace.core.specs import Specs
from headrace.data import limits
from headrace.data.sources import MINARI, Source
from headrace.errors import InputError, needs_extra


def minari_specs(source: Source) -> Specs | None:
    """Returns the spaces that the dataset states, or None if no run could have them, as with unbounded actions."""
    from headrace.actors.envs.spaces import SpaceError, specs_of

    dataset = _open(source)
    try:
        return specs_of(dataset.observation_space, dataset.action_space, mask_key=None)
    except SpaceError:
        return None


def minari_pieces(source: Source, extras: Iterable[str]) -> Iterator[Arrays]:
    """Yields the arrays of a few episodes at a time. Each of `extras` is taken from the episodes' infos."""
    dataset = _open(source)
    columns: dict[str, list[np.ndarray]] = {}
    size = 0
    with _explaining_errors(source):
        for number, episode in enumerate(dataset, 1):
            for field, values in _fields(episode, extras):
                columns.setdefault(field, []).append(np.asarray(values))
                size += columns[field][-1].nbytes
            if columns and (size >= limits.PIECE_BYTES or number == len(dataset)):
                yield {field: np.concatenate(parts) for field, parts in columns.items()}
                columns = {}
                size = 0


def _open(source: Source) -> Any:
    """Opens the dataset in the source's folder, or else the local one with its id. Nothing is downloaded."""
    minari = imports.import_extra("minari", source.name, "minari")
    with _explaining_errors(source):
        if source.path:
            return minari.MinariDataset(source.path)
        return minari.load_dataset(source.name.removeprefix(MINARI), download=False)


@contextmanager
def _explaining_errors(source: Source) -> Iterator[None]:
    try:
        yield
    except ImportError:
        raise InputError(needs_extra(source.name, "minari")) from None
    except Exception as error:
        if isinstance(error, FileNotFoundError) and not source.path:
            dataset_id = source.name.removeprefix(MINARI)
            raise Mismatch(f"is not on this machine. Fetch it with `minari download {dataset_id}`") from None
        raise Mismatch(f"Minari says {error!r}") from None


def _fields(episode: Any, extras: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Yields one episode's arrays under the names that they have in an `.npz` file, unless it has no steps."""
    steps = len(episode.rewards)
    if not steps:
        return
    yield from _flatten(episodes.OBSERVATIONS, episode.observations)
    yield from _flatten("actions", episode.actions)
    infos = episode.infos or {}
    for key in extras:
        if key in infos:
            yield f"{episodes.EXTRAS}/{key}", infos[key][-steps:]  # the infos may begin with that of the reset
    yield "rewards", episode.rewards
    yield "episode_lengths", [steps]
    yield "terminated", episode.terminations[-1:]


def _flatten(name: str, values: Any) -> Iterator[tuple[str, Any]]:
    """Yields each array of a Dict or Tuple space's values, named by its path below `name`."""
    by_path = nested.flatten({name: values}, "/", is_branch=lambda _, value: isinstance(value, Mapping | tuple))
    yield from by_path.items()
