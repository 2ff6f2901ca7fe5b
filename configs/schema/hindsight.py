"""Defines the keys of hindsight experience replay (HER), and the keys that it cannot be combined with."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator

from headrace.configs.schema.rules import Conflict
from headrace.configs.schema.sections import Section
from headrace.configs.schema.values import PositiveCount

if TYPE_CHECKING:
    from headrace.configs.schema.common import Settings

Strategy = Literal["future", "final", "episode"]


class HindsightSettings(Section):
    """The keys of `hindsight`. Their defaults are those of Stable-Baselines3."""

    strategy: Strategy = "future"
    """Which step's achieved goal becomes a step's new goal: this or a later one (`future`), the last (`final`), or any
    of its episode (`episode`)."""
    n_sampled_goal: PositiveCount = 4
    """The number of relabelled goals that are stored with each step, and sampled as often as its real goal each."""


def _section_or_none(value: object) -> object:
    """Reads true as the section with its defaults, and false as no section."""
    if isinstance(value, bool):
        return {} if value else None
    if not isinstance(value, dict | HindsightSettings | None):
        raise ValueError("must be true, false, or a mapping such as {strategy: future, n_sampled_goal: 4}")
    return value


Hindsight = Annotated[HindsightSettings | None, BeforeValidator(_section_or_none)]


def hindsight_conflicts(settings: "Settings") -> Iterator[Conflict]:
    """Yields the keys that contradict `hindsight`."""
    if not settings.hindsight:
        return
    if settings.is_offline:
        yield Conflict(
            "hindsight",
            "relabels goals in the env runners, and an offline run has none. Remove it, or set input: sampler.",
        )
    shortest, longest = settings.n_steps
    if shortest < longest:
        yield Conflict("n_step", "cannot be a range with hindsight, which relabels windows of one length. Give one n.")
