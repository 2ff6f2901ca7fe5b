"""All that the replay role is told. Apart from the role itself, so that the driver needs no Numba."""

from dataclasses import dataclass

from headrace.buffer.layout import Layout
from headrace.buffer.limiter import Pace


@dataclass(frozen=True)
class ReplayPlan:
    layout: Layout
    pace: Pace
    batch_size: int
    beta: float
    episode_window: int
    first_reporting_runner: int  # returns of the runners before it stay out of the window
    seed: int
