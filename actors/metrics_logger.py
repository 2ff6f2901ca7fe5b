"""The `metrics_logger` that callbacks get, with the two methods of RLlib's that log numbers."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from headrace.actors.callbacks import as_metric, is_number, result_name
from headrace.core.nested import leaves

# Each of RLlib's reductions maps to the one that is used for it.
_REDUCTIONS = {"mean": "mean", "ema": "mean", "min": "min", "max": "max", "sum": "sum", "item": "item"}

log = logging.getLogger("headrace")


@dataclass
class LoggedValue:
    """Reduces the numbers that are logged under one name."""

    reduce: str
    window: int  # The number of latest episodes that a result reduces in turn. With 0, that is all that it has.
    total: float
    count: int = 1

    def add(self, number: float) -> None:
        self.count += 1
        if self.reduce in ("mean", "sum"):
            self.total += number
        elif self.reduce == "item":
            self.total = number
        else:
            self.total = min(self.total, number) if self.reduce == "min" else max(self.total, number)

    @property
    def value(self) -> float:
        return self.total / self.count if self.reduce == "mean" else self.total


class MetricsLogger:
    """Logs numbers into `values`, which the caller of a hook points at the current episode's or iteration's."""

    def __init__(self, warns: bool) -> None:
        self.values: dict[str, LoggedValue] = {}
        self._warns = warns

    def log_value(
        self, key: object, value: Any, *, reduce: str | None = "mean", window: float | None = None, **options: Any
    ) -> None:
        """Logs a number under a name, or under a tuple of names. The first call for a name chooses its reduction."""
        if reduce not in _REDUCTIONS:
            raise ValueError(f"metrics_logger reduces by {', '.join(_REDUCTIONS)}, and not by {reduce!r}.")
        if not is_number(value):
            raise TypeError(f"metrics_logger got a {type(value).__name__} for {key!r}, and logs only numbers.")
        number = as_metric(value)
        if number is None:
            return
        name = result_name("_".join(map(str, key)) if isinstance(key, tuple) else key)
        if name in self.values:
            self.values[name].add(number)
            return
        episodes = max(1, int(window)) if window and math.isfinite(window) else 0
        self.values[name] = LoggedValue(_REDUCTIONS[str(reduce)], episodes, number)
        if self._warns and (any(options.values()) or reduce == "ema" or (reduce == "sum" and not episodes)):
            self._warns = False
            log.warning(
                f"Notice: metrics_logger: {name} is reduced over the latest episodes, or over one call of "
                "on_train_result. No total or moving average is kept, and only reduce and window are read."
            )

    def log_dict(self, value_dict: Mapping[Any, Any], *, key: object = None, **options: Any) -> None:
        """Logs each number of nested dicts under its path, after `key` if there is one."""
        prefix = () if key is None else key if isinstance(key, tuple) else (key,)
        for path, value in leaves(value_dict):
            self.log_value((*prefix, *path), value, **options)
