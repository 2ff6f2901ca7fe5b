"""Gathers an episode's metrics other than its return: numbers from the env's `info`, and from the user's callbacks."""

import logging
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from headrace.actors.callbacks import as_metric, result_name
from headrace.actors.envs.atari import LIFE_LOST
from headrace.actors.envs.infos import BatchInfo, StepInfos
from headrace.actors.episode_callbacks import EpisodeCallbacks
from headrace.configs.schema.common import Settings
from headrace.errors import suggestion

MAX_METRICS = 64  # The most that one episode reports.
EPISODES_BEFORE_NOTICE = 100  # A key of `info_metrics` that has had no value in so many episodes is likely misspelt.

log = logging.getLogger("headrace")

# For each reduction that `info_metrics` offers, its value before any step and how it combines that with a new one.
_REDUCERS: dict[str, tuple[float, Callable[[Any, Any], Any]]] = {
    "last": (0.0, lambda _, new: new),
    "sum": (0.0, np.add),
    "mean": (0.0, np.add),  # The sum is divided when the episode ends.
    "min": (math.inf, np.minimum),
    "max": (-math.inf, np.maximum),
}


class _Reduction:
    """Reduces one key of `info_metrics` over each env's current episode. `envs` is an index, or selects several."""

    def __init__(self, name: str, num_envs: int) -> None:
        self._is_mean = name == "mean"
        self._initial, self._combine = _REDUCERS[name]
        self._values = np.full(num_envs, self._initial)
        self._counts = np.zeros(num_envs, np.int64)  # of the steps that had the key

    def add(self, envs: Any, values: Any) -> None:
        self._values[envs] = self._combine(self._values[envs], values)
        self._counts[envs] += 1

    def take(self, envs: Any) -> np.ndarray:
        """Returns the reduced values, with NaN where no step had the key, and starts those envs afresh."""
        counts = self._counts[envs]
        values = self._values[envs] / np.maximum(counts, 1) if self._is_mean else self._values[envs]
        taken = np.where(counts > 0, values, np.nan)
        self._values[envs] = self._initial
        self._counts[envs] = 0
        return taken


class EpisodeMetrics:
    """Computes the metrics of each episode of one runner's envs.

    If `info_metrics` is set, its keys are reduced over the episode's steps. Otherwise the metrics are all the numbers
    in the last step's `info`. The callbacks may add others, and `on_episode_end` may change them all.
    """

    def __init__(self, settings: Settings, num_envs: int, callbacks: EpisodeCallbacks | None, warns: bool) -> None:
        self.callbacks = callbacks
        self._reports_last_info = settings.info_metrics is None
        self._reductions = {key: _Reduction(name, num_envs) for key, name in (settings.info_metrics or {}).items()}
        self._keys_read_last = [key for key, name in (settings.info_metrics or {}).items() if name == "last"]
        self._may_warn = warns
        self._absent_keys = set(self._reductions) if self._may_warn else set()
        self._episodes = 0
        self.reads_every_step = bool(self._reductions)

    def read_step(self, env: int, info: object) -> None:
        """Adds one env's `info` of a step to the running values of `info_metrics`."""
        if not isinstance(info, Mapping):
            return
        for key, reduction in self._reductions.items():
            value = as_metric(info.get(key))
            if value is not None:
                reduction.add(env, value)

    def read_steps(self, infos: StepInfos, skipped: np.ndarray) -> None:
        """Adds the `info` of every env's step, but for the envs with the `skipped` indices."""
        for key, reduction in self._reductions.items():
            values = infos.numbers(key)
            has_value = ~np.isnan(values)
            has_value[skipped] = False
            reduction.add(has_value, values[has_value])

    def discard_open_episodes(self) -> None:
        for reduction in self._reductions.values():
            reduction.take(slice(None))
        if self.callbacks:
            self.callbacks.discard_open_episodes()

    def end_episodes(
        self, envs: np.ndarray, episodes: list[tuple[float, int]], infos: StepInfos
    ) -> list[dict[str, float]]:
        """Returns the metrics of those of these envs' episodes that have any. Each is a return and a length."""
        if self.callbacks or not isinstance(infos, BatchInfo):
            pairs = zip(envs.tolist(), episodes, strict=True)
            return [metrics for env, episode in pairs if (metrics := self.end_episode(env, *episode, infos.of(env)))]

        keys = [key for key in infos.keys() if key != LIFE_LOST]  # noqa: SIM118 (it is no dict)
        if self._reports_last_info and not keys:
            return []
        if self._reports_last_info:
            columns = {key: infos.numbers(key)[envs] for key in keys}
        else:
            columns = {key: reduction.take(envs) for key, reduction in self._reductions.items()}
        columns = {key: values for key, values in columns.items() if np.isfinite(values).any()}
        self._warn_of_absent_keys(columns, keys, len(envs))
        names = [result_name(key) for key in columns]
        rows = zip(*(values.tolist() for values in columns.values()), strict=True)
        metrics_of_each = (self._limited(list(zip(names, row, strict=True))) for row in rows)
        return [metrics for metrics in metrics_of_each if metrics]

    def end_episode(self, env: int, total_reward: float, length: int, info: object) -> dict[str, float]:
        """Returns the metrics of an episode that has ended, whose last step gave this `info`."""
        last_info = info if isinstance(info, Mapping) else {}
        values = self._take_info_values(env, last_info)
        self._warn_of_absent_keys(values, list(last_info), episodes=1)
        logged = {}
        if self.callbacks:
            episode = self.callbacks.end(env, total_reward, length, last_info, values)
            values = episode.custom_metrics
            logged = episode.logged
        numbers = [(result_name(key), as_metric(value)) for key, value in values.items()]
        named = [(name, number) for name, number in numbers if number is not None and name not in logged]
        # The driver reduces what `metrics_logger` got once more, over episodes, so the name says how.
        named += [(f"{name}/{each.reduce}/{each.window}", each.value) for name, each in logged.items()]
        return self._limited(named)

    def _take_info_values(self, env: int, last_info: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the values that an episode's infos gave, and clears the env's running values."""
        if self._reports_last_info:
            return {key: value for key, value in last_info.items() if key != LIFE_LOST and as_metric(value) is not None}
        values = {key: float(reduction.take(env)) for key, reduction in self._reductions.items()}
        for key in self._keys_read_last:  # A team's last info also has the agents that left before the last step.
            if (number := as_metric(last_info.get(key))) is not None:
                values[key] = number
        return {key: value for key, value in values.items() if not math.isnan(value)}

    def _warn_of_absent_keys(self, values: Mapping[str, Any], info_keys: list[Any], episodes: int) -> None:
        """Counts `episodes`, and warns once of each key of `info_metrics` that the first ones gave no number for."""
        self._absent_keys.difference_update(values)
        self._episodes += episodes
        if self._absent_keys and self._episodes >= EPISODES_BEFORE_NOTICE:
            for key in sorted(self._absent_keys):
                hint = "" if key in info_keys else suggestion(key, map(str, info_keys))
                log.warning(f"Notice: info_metrics: no info in {self._episodes} episodes had a number for {key}.{hint}")
            self._absent_keys.clear()

    def _limited(self, named_values: list[tuple[str, float]]) -> dict[str, float]:
        """Returns the last `MAX_METRICS` of an episode's finite values."""
        metrics = [(name, value) for name, value in named_values if math.isfinite(value)]
        if len(metrics) > MAX_METRICS and self._may_warn:
            self._may_warn = False
            log.warning(
                f"Notice: an episode has {len(metrics)} metrics, and only its last {MAX_METRICS} are reported. "
                "Choose the keys of info with info_metrics."
            )
        return dict(metrics[-MAX_METRICS:])
