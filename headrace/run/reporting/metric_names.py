"""Limits how many names the user's metrics may have over a run. Each new name is a column, and rewrites the CSV."""

import logging
from collections.abc import Iterable

from headrace.configs import result_keys
from headrace.run.reporting.results import FlatResult

MAX_EPISODE_METRICS = 64  # Training and evaluation may each have this many.
MAX_CALLBACK_KEYS = 256
_CALLBACK_GROUP = "on_train_result"

log = logging.getLogger("headrace")


class MetricNames:
    """Admits metric names as they first appear, up to a limit, and leaves the later ones out of every result."""

    def __init__(self, earlier: dict[str, list[str]], keep: Iterable[str | None] = ()) -> None:
        """Starts from `earlier`, which `to_json` gave before a resume. The keys in `keep` are never left out."""
        groups = (*result_keys.EPISODE_GROUPS, _CALLBACK_GROUP)
        self._admitted = {group: set(earlier.get(group, ())) for group in groups}
        self._keep = set(keep)
        self._has_warned = False

    def of_episodes(self, result: FlatResult) -> FlatResult:
        """Returns the result without the episode metrics that are over the limit."""
        kept = {}
        for key, value in result.items():
            group = next(filter(key.startswith, result_keys.EPISODE_GROUPS), None)
            name = key.rpartition("_")[0]  # A metric's _mean, _min and _max count as one name.
            if group is None or key in self._keep or self._admit(group, name, MAX_EPISODE_METRICS):
                kept[key] = value
        # What `metrics_logger` got has a second key, outside `custom_metrics`, which goes with the first.
        for key in result.keys() - kept.keys():
            second_key = key.rpartition("_")[0].replace("custom_metrics/", "", 1)
            if not result_keys.is_built_in(second_key):
                kept.pop(second_key, None)
        return kept

    def of_callback(self, added: FlatResult) -> FlatResult:
        """Returns what `on_train_result` added, without the keys that are over the limit."""
        return {
            key: value
            for key, value in added.items()
            if key in self._keep or self._admit(_CALLBACK_GROUP, key, MAX_CALLBACK_KEYS)
        }

    def to_json(self) -> dict[str, list[str]]:
        """Returns the admitted names by group, for a checkpoint."""
        return {group: sorted(names) for group, names in self._admitted.items()}

    def _admit(self, group: str, name: str, limit: int) -> bool:
        """Adds the name unless its group is full, and returns whether the group has it. The first refusal warns."""
        names = self._admitted[group]
        if len(names) < limit:
            names.add(name)
        if name not in names and not self._has_warned:
            self._has_warned = True
            other_remedy = "" if group == _CALLBACK_GROUP else ", or choose the keys of info with info_metrics"
            log.warning(
                f"Notice: {name} is not reported, nor is any other new name of its kind, since the run has reached "
                f"the limit of {limit}. Give metrics names that do not change{other_remedy}."
            )
        return name in names
