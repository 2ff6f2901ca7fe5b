"""Defines how a config describes a space without Gymnasium: as plain values, which a checkpoint can hold."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

_FORMS = "a Gymnasium space, or a mapping with low and high, with n, with nvec, or with spaces"
# For each kind of space, the keys that it needs and those that it may have.
_KEYS = [
    ({"low", "high"}, {"shape", "dtype"}),
    ({"n"}, {"start"}),
    ({"nvec"}, {"start"}),
    ({"spaces"}, set()),
]


def _as_plain_space(space: Any) -> dict[str, Any] | None:
    """Returns a space as a mapping of plain values. The keys are the arguments of Gymnasium's class for it."""
    if space is None:
        return None
    keys = dict(space) if type(space) is dict else _arguments_of(space)
    if not any(needed <= keys.keys() <= needed | optional for needed, optional in _KEYS):
        raise ValueError(f"must be {_FORMS}")
    parts = keys.get("spaces")
    if isinstance(parts, Mapping):
        return {"spaces": {name: _as_plain_space(part) for name, part in parts.items()}}
    if isinstance(parts, list | tuple):
        return {"spaces": [_as_plain_space(part) for part in parts]}
    return keys


def _arguments_of(space: Any) -> dict[str, Any]:
    """Returns the arguments that build a Gymnasium space again, or none if it is of another kind."""
    kind = type(space).__name__
    if kind == "Box":
        return {
            "low": _bound(space.low),
            "high": _bound(space.high),
            "shape": list(space.shape),
            "dtype": space.dtype.name,
        }
    if kind == "Discrete":
        return {"n": int(space.n), "start": int(space.start)}
    if kind == "MultiDiscrete":
        return {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if kind in ("Dict", "Tuple"):
        return {"spaces": space.spaces}
    return {}


def _bound(values: Any) -> Any:
    """Returns a Box's bound as nested lists, or as one number if all its elements are equal, as an image's are."""
    return values.min().item() if values.min() == values.max() else values.tolist()


PlainSpace = Annotated[dict[str, Any] | None, BeforeValidator(_as_plain_space)]
