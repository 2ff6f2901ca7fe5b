"""Defines what all the readers share: their settings, and what they report of a source."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple, Protocol

import numpy as np

from headrace.buffer.episodes import Episodes
from headrace.configs.schema.data import ReadingSettings
from headrace.core.specs import Specs


class Reading(NamedTuple):
    """Says how to read the data."""

    settings: ReadingSettings
    section: str  # the config's section that holds these settings

    def key(self, name: str) -> str:
        """Returns the whole name of one of the settings, for a message."""
        return f"{self.section}.{name}"


class Ending(IntEnum):
    """Says how a logged episode ends."""

    UNFINISHED = 0  # Its rows stop, and no flag says why. It is stored as truncated.
    TRUNCATED = 1
    TERMINATED = 2


class Census(NamedTuple):
    """Holds one entry for each episode, in each array. Every episode has at least one transition."""

    lengths: np.ndarray  # the number of transitions
    returns: np.ndarray
    endings: np.ndarray
    segments: np.ndarray  # the number of unbroken runs of steps, which is 1 unless the log has gaps
    records: np.ndarray

    @classmethod
    def joined(cls, parts: list["Census"]) -> "Census":
        return cls(*(np.concatenate(arrays) for arrays in zip(*parts, strict=True)))

    def only(self, is_chosen: np.ndarray) -> "Census":
        return Census(*(array[is_chosen] for array in self))


class Part(Protocol):
    """Some of the data's files, which have been read once to check and count their episodes."""

    files: int
    census: Census
    notes: list[str]

    def pieces(self, specs: Specs, is_chosen: np.ndarray) -> Iterator[Episodes]:
        """Reads the files again, and yields the chosen episodes in the order of the census."""
        ...
