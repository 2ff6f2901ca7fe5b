"""Compiled updates are kept on disk, so that a run with the same shapes starts sooner."""

import os
from pathlib import Path

import jax

MAX_BYTES = 1 << 30
WORTH_KEEPING_S = 0.1


def keep_compiled_code() -> None:
    """In ~/.cache/headrace, unless JAX has been given a cache already or that folder cannot be written."""
    if jax.config.values["jax_compilation_cache_dir"]:
        return
    try:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "headrace")
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return
    if os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_compilation_cache_max_size", MAX_BYTES)
        jax.config.update("jax_persistent_cache_min_compile_time_secs", WORTH_KEEPING_S)
