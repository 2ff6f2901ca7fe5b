"""Keeps the garbage collector from walking the modules of JAX and Ray again and again."""

import atexit
import gc


def collect_garbage_rarely():
    """Garbage in cycles then lives longer than in a user's process. A test that needs it gone calls `gc.collect`."""
    gc.set_threshold(100_000, 10, 10)
    atexit.register(gc.freeze)  # The interpreter's shutdown would walk every object several times.
