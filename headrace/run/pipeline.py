"""What the driver needs of the roles, wherever they run."""

from pathlib import Path
from typing import Any, Protocol

import numpy as np

from headrace.checked_files import Listing
from headrace.messages import Status


class Pipeline(Protocol):
    compile_time_s: float
    device: str

    @property
    def restarts(self) -> int: ...

    def advance(self, until_steps: int | None) -> Status:
        """Train for a moment, returning early once the run has made this many env steps."""

    def settle(self, hurry: bool) -> Status:
        """Come to rest, with every step stored and trained on. In a hurry, a slow runner is not waited for."""

    def snapshot(self) -> dict[str, dict[str, np.ndarray]]:
        """The learner's arrays, by file. Only at rest."""

    def save_replay(self, directory: Path) -> tuple[dict[str, Any], Listing]:
        """Only at rest."""
