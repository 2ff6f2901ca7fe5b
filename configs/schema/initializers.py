"""Defines the value of `initializers`: which function draws the first weights of which layers, with which arguments.

The names and the arguments are those of `torch.nn.init`, as in RLlib, plus Keras's names for scaled distributions.
"""

import re
from collections.abc import Mapping
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from headrace.configs.diagnostics import complaint
from headrace.configs.schema.values import NonNegative, Positive, Real
from headrace.errors import suggestion

STACKS = ("conv", "fcnet", "fusionnet", "post_fcnet")
TARGETS = tuple(f"{stack}_{array}" for stack in STACKS for array in ("kernel", "bias"))

_GAIN = {"gain": (NonNegative, 1.0)}
_KAIMING = {
    "a": (Real, 0.0),
    "mode": (Literal["fan_in", "fan_out"], "fan_in"),
    "nonlinearity": (Literal["leaky_relu", "relu", "tanh", "selu", "sigmoid", "linear", "conv2d"], "leaky_relu"),
}
# Each name maps to its arguments, and each argument to its type and its default. A default of None means required.
_FOR_ANY_ARRAY: dict[str, dict[str, tuple[Any, Any]]] = {
    "zeros": {},
    "ones": {},
    "constant": {"val": (Real, None)},
    "uniform": {"a": (Real, 0.0), "b": (Real, 1.0)},
    "normal": {"mean": (Real, 0.0), "std": (NonNegative, 1.0)},
    "trunc_normal": {"mean": (Real, 0.0), "std": (Positive, 1.0), "a": (Real, -2.0), "b": (Real, 2.0)},
}
_FOR_KERNELS: dict[str, dict[str, tuple[Any, Any]]] = {
    "orthogonal": _GAIN,
    "xavier_uniform": _GAIN,
    "xavier_normal": _GAIN,
    "kaiming_uniform": _KAIMING,
    "kaiming_normal": _KAIMING,
    **{f"{author}_{kind}": {} for author in ("glorot", "he", "lecun") for kind in ("uniform", "normal")},
}
_ARGUMENTS = _FOR_ANY_ARRAY | _FOR_KERNELS


def checked_initializers(initializers: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns `checked_initializer` of each entry, or raises a `ValueError` that names the first bad one."""
    checked = {}
    for target, initializer in initializers.items():
        try:
            checked[target] = checked_initializer(target, initializer)
        except ValueError as error:
            raise ValueError(f"must be valid, but {target} {error}".removesuffix(".")) from None
    return checked


def checked_initializer(target: str, initializer: object) -> dict[str, Any]:
    """Returns an initialiser as its plain `name` and all its arguments, or raises a `ValueError` with a sentence."""
    if target not in TARGETS:
        raise ValueError(f"is not one of {', '.join(TARGETS)}.")
    if not isinstance(initializer, Mapping):
        raise ValueError(f"must be a mapping, as in {{name: orthogonal, gain: 2}}, not {initializer!r}.")
    given = dict(initializer)
    if "name" not in given:
        raise ValueError("has arguments, but no initialiser is named for them.")
    written = given.pop("name")
    name = _plain_name(written)
    choices = _ARGUMENTS if target.endswith("kernel") else _FOR_ANY_ARRAY
    if name not in choices:
        raise ValueError(f"must be one of {', '.join(choices)}, not {written!r}.{suggestion(name, choices)}")
    checked: dict[str, Any] = {"name": name}
    for argument, (value_type, default) in choices[name].items():
        try:
            checked[argument] = TypeAdapter(value_type).validate_python(given.pop(argument, default))
        except ValidationError as errors:
            raise ValueError(f"is {name}, whose argument {argument} {complaint(errors.errors()[0])}") from None
    if given:
        takes = ", ".join(choices[name]) or "no argument"
        raise ValueError(f"is {name}, which takes {takes}, and not {', '.join(map(str, given))}.")
    if "b" in checked and checked["a"] >= checked["b"]:
        raise ValueError(f"is {name}, whose argument a must be below b.")
    return checked


def _plain_name(initializer: object) -> str:
    """Returns `xavier_uniform` for `xavier_uniform_` or for PyTorch's function, and `he_normal` for `HeNormal`."""
    if str(getattr(initializer, "__module__", "")).startswith(("torch.nn.init", "keras")):
        initializer = getattr(initializer, "__name__", initializer)
    name = re.sub(r"^<function (\w+_) at \w+>$", r"\1", initializer) if isinstance(initializer, str) else ""
    return re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower().removesuffix("_")
