"""Holds back each env's records until its episode ends, since only then are a step's future goals known."""

from typing import NamedTuple

import numpy as np

from headrace.core.messages import joined
from headrace.core.specs import START_AFTER_LOST_STEP, StepType


class Stretch(NamedTuple):
    """Consecutive records of one env, each with the `info` of its step."""

    records: np.ndarray
    infos: np.ndarray  # of dicts


class DueEpisodes(NamedTuple):
    """Episodes that can be relabelled now, one after another. Each array has an entry for each record."""

    records: np.ndarray
    infos: np.ndarray
    envs: np.ndarray
    is_released: np.ndarray  # False for the newer part of a long episode, which offers its goals but is still held.


def is_start(records: np.ndarray) -> np.ndarray:
    """Returns which records are the first of an episode, and so are no steps."""
    return np.asarray((records["kind"] == StepType.START) | (records["kind"] == START_AFTER_LOST_STEP))


class HeldEpisodes:
    """Holds at most `max_steps` steps of each env. Of a longer episode, it releases all but the newest half of that."""

    def __init__(self, num_envs: int, max_steps: int) -> None:
        self.max_steps = max_steps
        self._held: list[list[Stretch]] = [[] for _ in range(num_envs)]
        self._num_records = np.zeros(num_envs, np.int64)

    def add(self, records: np.ndarray, envs: np.ndarray, infos: np.ndarray) -> DueEpisodes | None:
        """Takes a fragment's records, and returns the episodes that are over or too long, if there are any."""
        order = np.argsort(envs, kind="stable")
        records = records.take(order)
        infos = infos[order]
        counts = np.bincount(envs, minlength=len(self._held))
        ends = np.cumsum(counts)
        for env, (start, end) in enumerate(zip((ends - counts).tolist(), ends.tolist(), strict=True)):
            if end > start:
                self._held[env].append(Stretch(records[start:end], infos[start:end]))
        self._num_records += counts

        is_due = self._num_records > self.max_steps
        is_due[envs[order][records["kind"] != StepType.STEP]] = True
        parts = [self._release(env) for env in np.flatnonzero(is_due).tolist()]
        if not any(len(part.records) for part in parts):
            return None
        all_records, *others = zip(*parts, strict=True)
        return DueEpisodes(joined(all_records, records.dtype), *map(np.concatenate, others))

    def _release(self, env: int) -> DueEpisodes:
        """Returns what is due of one env's records, and goes on holding the rest."""
        stretches = self._held[env]
        records = joined([stretch.records for stretch in stretches], stretches[0].records.dtype)
        infos = np.concatenate([stretch.infos for stretch in stretches])
        # The open episode begins with the newest start, or after the newest end, or else was cut earlier.
        starts = is_start(records)
        boundaries = np.flatnonzero(records["kind"] != StepType.STEP)
        num_released = int(boundaries[-1] + (not starts[boundaries[-1]])) if len(boundaries) else 0
        num_due = num_released
        if np.count_nonzero(~starts[num_released:]) > self.max_steps:
            num_released = len(records) - self.max_steps // 2
            num_due = len(records)

        # The rest is copied, so that it does not keep the memory of what is released.
        rest = np.arange(num_released, len(records))
        self._held[env] = [Stretch(records.take(rest), infos[rest])]
        self._num_records[env] = len(rest)
        is_released = np.arange(num_due) < num_released
        return DueEpisodes(records[:num_due], infos[:num_due], np.full(num_due, env, np.int32), is_released)
