"""Shows a run's progress in a Jupyter notebook, as one line of the cell's output that is updated in place."""

import sys
from typing import Any


def is_in_notebook() -> bool:
    """Tells whether stderr goes to a cell's output."""
    return type(sys.stderr).__module__.startswith("ipykernel.")


class NotebookLine:
    """A line of output that each `update` replaces."""

    def __init__(self) -> None:
        self._handle: Any = None

    def update(self, line: str) -> None:
        from IPython.display import display  # Every kernel has it.

        content = {"text/plain": line}
        if self._handle is None:
            self._handle = display(content, raw=True, display_id=True)
        else:
            self._handle.update(content, raw=True)
