"""Reads the interval between evaluations or between checkpoints, which counts iterations, env steps or seconds."""

import math
import re
from typing import Annotated, Literal, NamedTuple

from pydantic import AfterValidator

from headrace.configs.schema.values import Count, described

_AMOUNT_AND_UNIT = re.compile(r"(\d[\d_.]*(?:e\d+)?) *(steps?|s|min|h)")
_SECONDS_IN = {"s": 1, "min": 60, "h": 3600}


class Interval(NamedTuple):
    """The length of an interval, and what it counts."""

    length: float
    unit: Literal["iterations", "env_steps", "seconds"]


def parse_interval(value: int | str) -> Interval:
    """Returns the interval that a config's value stands for. Raises `ValueError` for text that names none."""
    if isinstance(value, int):
        return Interval(value, "iterations")
    match = _AMOUNT_AND_UNIT.fullmatch(value)
    if not match or not 0 < float(match[1]) < math.inf:
        raise ValueError(f"{value!r} is not an amount above 0 with a unit")
    amount = float(match[1])
    if match[2] in _SECONDS_IN:
        return Interval(amount * _SECONDS_IN[match[2]], "seconds")
    if not amount.is_integer():
        raise ValueError(f"{value!r} is not a whole number of steps")
    return Interval(int(amount), "env_steps")


def _names_an_interval(text: str) -> str:
    parse_interval(text)
    return text


# The text is kept as it was written, so that `params.json` reads back as the same config.
IntervalValue = Annotated[
    Count | Annotated[str, AfterValidator(_names_an_interval)],
    described("a number of iterations, or an amount above 0 with its unit, as in 5000 steps, 30 s, 10 min or 2 h"),
]
