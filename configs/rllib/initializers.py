"""Reads RLlib's keys for initialisers, such as `fcnet_kernel_initializer` and its `_kwargs`, as `initializers`."""

import re

from headrace.configs.loading.entries import Entries
from headrace.configs.schema.initializers import STACKS, checked_initializer
from headrace.core.nested import KeyPath

# RLlib once wrote `weights` for `kernel`, `_config` for `_kwargs`, and `post_fcnet` for `head_fcnet`.
_KEY = re.compile(rf"({'|'.join(STACKS)}|head_fcnet)_(kernel|weights|bias)_initializer(_kwargs|_config)?")


def path_within_section(key: object) -> KeyPath | None:
    """Returns where in a network's section one of RLlib's keys for initialisers goes, or None for any other key."""
    match = _KEY.fullmatch(str(key))
    if not match:
        return None
    stack, array, arguments = match.groups()
    target = f"{stack.replace('head', 'post')}_{array.replace('weights', 'kernel')}"
    return ("initializers", target) if arguments else ("initializers", target, "name")


def check_initializers(entries: Entries) -> None:
    """Reports each bad initialiser under the key that the user wrote for it, and takes it out of the entries."""
    paths_by_target: dict[KeyPath, list[KeyPath]] = {}
    for path in entries.by_path:
        if len(path) > 2 and path[1] == "initializers" and "model" in path[0]:
            paths_by_target.setdefault(path[:3], []).append(path)
    for target_path, paths in paths_by_target.items():
        whole = entries.by_path.get(target_path)  # Only what is no mapping is stored there.
        initializer = whole.value if whole else {path[3]: entries.by_path[path].value for path in paths}
        origin = whole.origin if whole else entries.origins.get((*target_path, "name"), entries.origins[paths[0]])
        entries.origins.setdefault(target_path[:2], origin)
        try:
            checked_initializer(target_path[2], initializer)
        except ValueError as error:
            entries.diagnostics.problem(origin, str(error))
            for path in paths:
                del entries.by_path[path]
