"""Sorts a log's rows into episodes and turns them into steps, however they are interleaved or split over batches.

- A **stream** is all the rows with one episode id. It holds several episodes if the id is used again after an end.
- A **segment** is an unbroken run of an episode's rows. A new one begins after a gap: where the step's number or the
  time skips, or where a row's observation is not the next observation of the row before. No transition joins two.

Episodes and segments are numbered in the order in which they begin, so each pass over a log gives the same numbers.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from headrace.data.columns import Roles

# A longer time between two rows, as a multiple of the usual one, is nearer to that of a missing row.
MAX_INTERVALS = 1.5


class Stitched(NamedTuple):
    """Holds what one batch of rows has added."""

    steps: np.ndarray  # the rows that are now known to be transitions, each with its next observation
    ends: np.ndarray  # the rows that are marked as terminated or truncated


class Stitcher:
    """Remembers the last row of each stream, and so continues its episode when more of its rows come."""

    def __init__(self, dtype: np.dtype, obs_fields: Sequence[str], time_limit: int | None) -> None:
        self.episodes = 0
        self.segments = 0
        self._obs_fields = obs_fields
        self._time_limit = time_limit
        self._usual_interval: float | None = None  # the median in the first batch in which any stream's time rises
        self._streams: dict[Hashable, int] = {}
        self._last_rows = np.zeros(0, dtype)  # by stream

    def has_ended(self, key: Hashable) -> bool:
        """Returns whether the last row of a stream is marked as terminated or truncated."""
        row = self._last_rows[self._streams[key]]
        return bool(row["terminated"] or row["truncated"])

    def add(
        self, rows: np.ndarray, keys: Sequence[Hashable], key_of_row: np.ndarray, roles: Roles, doubted_batches: int
    ) -> Stitched:
        """Takes the next rows. `keys` names the distinct streams among them, and `key_of_row` indexes it.

        The first `doubted_batches` batches are of files whose ids may have stood for other episodes.
        """
        known_streams = len(self._streams)
        streams = np.array([self._streams.setdefault(key, len(self._streams)) for key in keys])
        rows["stream"] = streams[key_of_row]
        earlier_rows = self._last_rows.take(streams[streams < known_streams])

        # After this, each stream's rows lie together and in order, behind its last row from an earlier batch.
        rows = _concatenated(earlier_rows, rows)
        arrival = np.argsort(rows["stream"], kind="stable")
        rows = rows.take(arrival)
        is_earlier = arrival < len(earlier_rows)
        begins_stream = np.append(True, rows["stream"][1:] != rows["stream"][:-1])
        begins_episode, begins_segment = self._breaks(rows, begins_stream, roles, doubted_batches)
        self.episodes = _number(rows, "episode", begins_episode, is_earlier, arrival, self.episodes)
        self.segments = _number(rows, "segment", begins_segment, is_earlier, arrival, self.segments)
        if self._time_limit:
            is_cut_off = rows["terminated"] & (rows["index_in_episode"] + 1 >= self._time_limit)
            rows["terminated"] &= ~is_cut_off
            rows["truncated"] |= is_cut_off
        self._remember(rows.compress(np.append(begins_stream[1:], True)))

        is_step = ~is_earlier
        if not roles.next_obs:
            has_successor = np.append(~begins_segment[1:], False)
            # Nothing is bootstrapped from a terminal state, so the row's own observation can stand in for it.
            is_step = has_successor | (rows["terminated"] & ~is_earlier)
            successors = np.arange(len(rows)) + has_successor
            for field in self._obs_fields:
                rows[f"next_{field}"] = rows[field][successors]
        return Stitched(
            steps=rows.compress(is_step),
            ends=rows.compress((rows["terminated"] | rows["truncated"]) & ~is_earlier),
        )

    def _breaks(
        self, rows: np.ndarray, begins_stream: np.ndarray, roles: Roles, doubted_batches: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns whether each row is the first of its episode among these rows, and whether it is of its segment."""
        before = rows[:-1]
        after = rows[1:]
        is_new_episode = before["terminated"] | before["truncated"]
        is_gap = np.zeros(len(after), bool)
        if roles.next_obs:
            for field in self._obs_fields:
                differs = before[f"next_{field}"] != after[field]
                is_gap |= differs.any(axis=tuple(range(1, differs.ndim)))
        if roles.time:
            intervals = after["time"] - before["time"]
            is_new_episode |= intervals <= 0
            is_gap |= self._are_too_long(intervals, ~begins_stream[1:] & ~is_new_episode)
        if roles.step:
            is_new_episode |= after["counter"] <= before["counter"]
            is_gap |= after["counter"] > before["counter"] + 1
        elif roles.episode:
            is_new_episode |= is_gap & (before["batch"] < doubted_batches)
        else:
            is_new_episode |= is_gap
        begins_episode = begins_stream | np.append(True, is_new_episode)
        return begins_episode, begins_episode | np.append(True, is_gap)

    def _are_too_long(self, intervals: np.ndarray, is_within_episode: np.ndarray) -> np.ndarray:
        if self._usual_interval is None and is_within_episode.any():
            self._usual_interval = float(np.median(intervals[is_within_episode]))
        return intervals > MAX_INTERVALS * (self._usual_interval or 0)

    def _remember(self, last_rows: np.ndarray) -> None:
        self._last_rows = grown(self._last_rows, len(self._streams))
        self._last_rows[last_rows["stream"]] = last_rows


def grown(array: np.ndarray, length: int) -> np.ndarray:
    """Returns the array if it has this length, and otherwise a copy with zeros added that leaves room for more."""
    if len(array) >= length:
        return array
    larger = np.zeros(max(length, 2 * len(array)), array.dtype)
    larger[: len(array)] = array
    return larger


def _concatenated(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Joins two arrays of rows as bytes, which keeps their layout and is faster than field by field."""
    return np.concatenate([first.view(np.uint8), second.view(np.uint8)]).view(second.dtype)


def _number(
    rows: np.ndarray, field: str, is_first: np.ndarray, is_earlier: np.ndarray, arrival: np.ndarray, count: int
) -> int:
    """Gives each row the number of its episode or segment, and its index in that. Returns how many there now are.

    A run of rows that begins with an earlier row goes on from that row's number and index.
    """
    new_firsts = np.flatnonzero(is_first & ~is_earlier)
    rows[field][new_firsts[np.argsort(arrival[new_firsts])]] = count + np.arange(len(new_firsts))
    positions = np.arange(len(rows))
    firsts = np.maximum.accumulate(np.where(is_first, positions, 0))
    rows[field] = rows[field][firsts]
    rows[f"index_in_{field}"] = rows[f"index_in_{field}"][firsts] + positions - firsts
    return count + len(new_firsts)
