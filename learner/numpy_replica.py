"""A small JAX function, replayed operation by operation in NumPy.

A call into XLA costs about 60 us whatever it computes, which is several times what a small network takes. The
replica is made from the function's own trace, so there is no second implementation to keep in step.
"""

from collections.abc import Callable, Sequence
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import Literal

Step = tuple[Callable[..., Any], list[int], int]  # a function, and the registers that it reads and writes

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "div": np.divide,
    "eq": np.equal,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "not": np.logical_not,
    "or": np.logical_or,
    "stop_gradient": np.asarray,
    "sub": np.subtract,
    "tanh": np.tanh,
}
_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr"}


class NoReplica(Exception):
    """The function uses an operation that is not listed here."""


class Replica:
    """Of `function(fixed, changing)`, both lists of arrays. What follows from `fixed` alone is computed once."""

    def __init__(self, function: Callable[..., Any], fixed: Sequence[Any], changing: Sequence[Any]) -> None:
        self._registers: list[Any] = [None] * (len(fixed) + len(changing))
        self._inputs = slice(len(fixed), len(self._registers))
        self._varying = set(range(len(self._registers))[self._inputs])
        self._once: list[Step] = []
        self._each_call: list[Step] = []
        (self._output,) = self._add(jax.make_jaxpr(function)(fixed, changing), range(len(self._registers)))

    def fix(self, fixed: Sequence[np.ndarray]) -> None:
        self._registers[: len(fixed)] = fixed
        self._run(self._once)

    def __call__(self, changing: Sequence[np.ndarray]) -> np.ndarray:
        self._registers[self._inputs] = changing
        self._run(self._each_call)
        return self._registers[self._output]

    def _run(self, steps: list[Step]) -> None:
        registers = self._registers
        for function, sources, target in steps:
            # Most have one or two, and building a list of arguments costs as much as a small sum.
            if len(sources) == 2:
                registers[target] = function(registers[sources[0]], registers[sources[1]])
            elif len(sources) == 1:
                registers[target] = function(registers[sources[0]])
            else:
                registers[target] = function(*[registers[source] for source in sources])

    def _add(self, closed: Any, arguments: Sequence[int]) -> list[int]:
        jaxpr = closed.jaxpr
        homes = dict(zip([*jaxpr.invars, *jaxpr.constvars], [*arguments, *map(self._hold, closed.consts)], strict=True))

        def home(atom: Any) -> int:
            return (
                self._hold(np.asarray(atom.val, cast(Any, atom.aval).dtype))
                if isinstance(atom, Literal)
                else homes[atom]
            )

        for equation in jaxpr.eqns:
            name, sources = equation.primitive.name, list(map(home, equation.invars))
            if name in _CALLS:
                homes |= zip(equation.outvars, self._add(equation.params[_CALLS[name]], sources), strict=True)
                continue
            function, varies = _in_numpy(equation), not self._varying.isdisjoint(sources)
            homes[equation.outvars[0]] = target = self._hold(0)
            (self._each_call if varies else self._once).append((function, sources, target))
            if varies:
                self._varying.add(target)
        return list(map(home, jaxpr.outvars))

    def _hold(self, value: Any) -> int:
        self._registers.append(np.asarray(value))
        return len(self._registers) - 1


def _in_numpy(equation: Any) -> Callable[..., Any]:
    name, params, result = equation.primitive.name, equation.params, equation.outvars[0].aval
    shape, dtype = result.shape, result.dtype
    if (
        name in _ELEMENTWISE
        and (name not in ("not", "or") or dtype.kind == "b")
        and (name != "div" or dtype.kind == "f")
    ):
        return _ELEMENTWISE[name]
    if name == "dot_general" and params["dimension_numbers"] == (((1,), (0,)), ((), ())) and len(shape) == 2:
        return np.dot
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return lambda x: x.reshape(shape)
    if name == "broadcast_in_dim":
        lengths = dict(zip(params["broadcast_dimensions"], equation.invars[0].aval.shape, strict=True))
        lined_up = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
        return (
            (lambda x: x.reshape(shape)) if lined_up == shape else lambda x: np.broadcast_to(x.reshape(lined_up), shape)
        )
    if name == "slice":
        index = tuple(
            map(slice, params["start_indices"], params["limit_indices"], params["strides"] or [1] * len(shape))
        )
        return lambda x: x[index]
    simple: dict[str, Any] = {
        "argmax": lambda x: x.argmax(params["axes"][0]),
        "concatenate": lambda *parts: np.concatenate(parts, params["dimension"]),
        "convert_element_type": lambda x: x.astype(dtype),
        "reduce_or": lambda x: x.any(params["axes"]),
        "reduce_sum": lambda x: np.add.reduce(x, params["axes"], dtype),
    }
    if name == "select_n" and len(equation.invars) == 3:
        return lambda which, if_false, if_true: np.where(which, if_true, if_false)
    if name not in simple:
        raise NoReplica(name)
    return simple[name]
