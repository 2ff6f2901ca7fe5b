"""Keeps the garbage collector from walking the objects that a role's process holds for all its life."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def building_for_good() -> Iterator[None]:
    """Collects nothing within the block, and leaves all that exists at its end out of later collections.

    Importing JAX or Numba makes so many objects that collections would take a tenth of a role's start.
    """
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
