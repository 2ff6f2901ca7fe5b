"""Headrace is a library for fast, exact, distributed off-policy reinforcement learning.

Most names here are imported on first use, so that `import headrace` loads neither JAX nor Ray.
"""

from typing import TYPE_CHECKING

from headrace.core import installation
from headrace.core.imports import lazy_names
from headrace.errors import HeadraceError, InputError, RunError

installation.check()

if TYPE_CHECKING:
    from headrace.checkpoint.saved_replay import load_replay
    from headrace.learner.feed import Prefetcher
    from headrace.policy import Policy, load_policy
    from headrace.run.launch import train
    from headrace.run.reporting.results import Result
    from headrace.run.saving.saved_results import load_results
    from headrace.tools.evaluate import evaluate
    from headrace.tools.export import export
    from headrace.tune import register_with_tune

__all__ = [
    "HeadraceError",
    "InputError",
    "Policy",
    "Prefetcher",
    "Result",
    "RunError",
    "evaluate",
    "export",
    "load_policy",
    "load_replay",
    "load_results",
    "register_with_tune",
    "train",
]
__getattr__ = lazy_names(
    __name__,
    Policy="policy",
    Prefetcher="learner.feed",
    Result="run.reporting.results",
    evaluate="tools.evaluate",
    export="tools.export",
    load_policy="policy",
    load_replay="checkpoint.saved_replay",
    load_results="run.saving.saved_results",
    register_with_tune="tune",
    train="run.launch",
)
