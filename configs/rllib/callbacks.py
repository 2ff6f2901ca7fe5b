"""Stands in for RLlib's base class of callbacks, and reads RLlib's keys for single functions into `callbacks`."""

from typing import Any

from headrace.configs.loading.entries import Entries

# These are the hooks that Headrace calls. RLlib has a key `callbacks_NAME` for each.
HOOKS = ("on_episode_start", "on_episode_step", "on_episode_end", "on_train_result")
FUNCTION_KEYS = [f"callbacks_{name}" for name in HOOKS]


class RLlibCallback:
    """A base for classes of callbacks that were written for RLlib. Its methods are there for `super()` to find."""

    def on_episode_start(self, *arguments: Any, **keywords: Any) -> None:
        """Is called after an env's reset."""

    def on_episode_step(self, *arguments: Any, **keywords: Any) -> None:
        """Is called after each step of an env, also after the last."""

    def on_episode_end(self, *arguments: Any, **keywords: Any) -> None:
        """Is called when an episode is over."""

    def on_train_result(self, *arguments: Any, **keywords: Any) -> None:
        """Is called with each iteration's result, before that is logged."""


def rewrite_functions(entries: Entries) -> None:
    """Adds the functions of keys such as `callbacks_on_episode_step` to `callbacks`, after any classes there."""
    for name, key in zip(HOOKS, FUNCTION_KEYS, strict=True):
        entry = entries.take(key)
        if not entry or not entry.value:
            continue
        entries.diagnostics.renamed(entry.origin, "is read as part of callbacks.")
        earlier = entries.get("callbacks")
        if earlier and earlier.rank > entry.rank:  # `--set callbacks=...` replaces all of the file's.
            continue
        if earlier and earlier.value:
            listed = earlier.value if isinstance(earlier.value, list | tuple) else [earlier.value]
            entries.by_path["callbacks",] = earlier._replace(value=[*listed, {name: entry.value}])
        else:
            entries.by_path.pop(("callbacks",), None)
            entries.origins.setdefault(("callbacks",), entry.origin)
            entries.put(("callbacks", name), entry)
