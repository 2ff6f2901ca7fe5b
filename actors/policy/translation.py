"""Translates a small JAX function into a `NumpyPolicy`, with one NumPy call for each operation.

The translation is made from the function's own trace (its jaxpr), so there is no second implementation to keep in step.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import accumulate, pairwise
from operator import itemgetter, methodcaller
from typing import Any, cast

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from headrace.actors.policy.numpy_policy import (
    NumpyPolicy,
    broadcast,
    concatenate,
    fill,
    inverse_root,
    logistic,
    select,
)

_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "div": np.divide,
    "eq": np.equal,
    "exp": np.exp,
    "logistic": logistic,
    "max": np.maximum,
    "min": np.minimum,
    "mul": np.multiply,
    "ne": np.not_equal,
    "not": np.logical_not,
    "or": np.logical_or,
    "random_wrap": np.asarray,
    "rsqrt": inverse_root,
    "sqrt": np.sqrt,
    "square": np.square,
    "stop_gradient": np.asarray,
    "sub": np.subtract,
    "tanh": np.tanh,
}
# The primitives that call another jaxpr, each with the parameter that holds it.
_CALLS = {"jit": "jaxpr", "pjit": "jaxpr", "custom_jvp_call": "call_jaxpr"}
_QUICK_TO_COMPILE = {"xla_backend_optimization_level": 0}
TOLERANCE = 1e-3  # relative and absolute
# On arrays up to this size, NumPy spends longer on setting up a broadcast than on the arithmetic.
MAX_FILLED_ELEMENTS = 4096


class UnsupportedInNumpy(Exception):
    """The function uses an operation that is not listed here, or NumPy gives another result for it."""


def translate(
    function: Callable[..., Any], fixed: Sequence[np.ndarray], changing: Sequence[np.ndarray], samples: bool = False
) -> NumpyPolicy:
    """Traces `function(fixed, changing)` on these example inputs, and translates it or raises `UnsupportedInNumpy`.

    With `samples`, the function also gets a key, with which it may call `jax.random.normal` once.
    """
    keys = [np.zeros(2, np.uint32)] if samples else []
    traced = jax.make_jaxpr(function)(fixed, changing, *keys)
    return _Translator(NumpyPolicy(len(fixed), len(changing))).translate(traced, keys)


def check_translation(
    policy: NumpyPolicy,
    function: Callable[..., Any],
    samples: bool,
    trials: Iterable[tuple[list[np.ndarray], list[np.ndarray]]],
    device: Any,
) -> None:
    """Raises `UnsupportedInNumpy` unless NumPy agrees with XLA on each pair of fixed and changing inputs."""
    noise_shape = policy.noise_shape

    def reference(fixed: list[jax.Array], changing: list[jax.Array], key: jax.Array) -> tuple[jax.Array, Any]:
        if not samples:
            return function(fixed, changing), None
        noise = None if noise_shape is None else jax.random.normal(key, noise_shape)
        return function(fixed, changing, key), noise

    compiled = jax.jit(reference, compiler_options=_QUICK_TO_COMPILE)
    for number, (fixed, changing) in enumerate(trials):
        key = np.array([0, number], np.uint32)
        inputs = jax.device_put((fixed, changing, key), device)
        expected, noise = jax.device_get(compiled(*inputs))
        try:
            with np.errstate(all="ignore"):
                policy.fix(fixed)
                actual = policy(changing, noise)
        except Exception as error:
            raise UnsupportedInNumpy(f"NumPy raised {error!r}") from error
        if actual.shape != expected.shape or not _is_close(actual, expected):
            raise UnsupportedInNumpy("NumPy's result is not XLA's")


class _Translator:
    """Adds the registers and the steps of a jaxpr to an empty `NumpyPolicy`."""

    def __init__(self, policy: NumpyPolicy) -> None:
        self._policy = policy
        self._inputs = range(len(policy.registers))
        self._varying = set(self._inputs[policy.changing_inputs])  # the registers that change with each call
        self._keys: set[int] = set()  # the registers that hold the caller's key

    def translate(self, traced: ClosedJaxpr, keys: Sequence[np.ndarray]) -> NumpyPolicy:
        key_registers = [self._hold(key) for key in keys]
        self._keys.update(key_registers)
        (self._policy.output,) = self._add(traced, [*self._inputs, *key_registers])
        return self._policy

    def _add(self, closed: ClosedJaxpr, arguments: Sequence[int]) -> list[int]:
        """Adds the steps of a jaxpr whose inputs are in the registers `arguments`, and returns its output registers."""
        jaxpr = closed.jaxpr
        constants = [self._hold(value) for value in closed.consts]
        registers = dict(zip([*jaxpr.invars, *jaxpr.constvars], [*arguments, *constants], strict=True))

        def register_of(atom: Var | Literal) -> int:
            if isinstance(atom, Literal):
                return self._hold(np.asarray(atom.val, cast(Any, atom.aval).dtype))
            return registers[atom]

        for equation in _needed(jaxpr):
            name = equation.primitive.name
            sources = [register_of(atom) for atom in equation.invars]
            if name in _CALLS and equation.params.get("name") == "_normal":
                if not self._keys.issuperset(sources):
                    raise UnsupportedInNumpy("noise from a key of the function's own")
                targets = [self._add_noise(equation.outvars[0].aval)]
            elif name in _CALLS:
                targets = self._add(equation.params[_CALLS[name]], sources)
            else:
                varies = not self._varying.isdisjoint(sources)
                if varies and name in _ELEMENTWISE:
                    sources = self._without_broadcasts(equation, sources)
                functions = _split_in_numpy(equation) if name == "split" else [_in_numpy(equation)]
                targets = [self._add_step(function, sources, varies) for function in functions]
                if name == "random_wrap" and self._keys.issuperset(sources):
                    self._keys.update(targets)
            registers |= zip(equation.outvars, targets, strict=True)
        return [register_of(atom) for atom in jaxpr.outvars]

    def _add_step(self, function: Callable[..., Any], sources: list[int], varies: bool) -> int:
        """Adds a step, which runs on every call if it `varies`, and returns the register that it writes."""
        target = self._hold(0)
        step = (function, sources, target)
        if varies:
            self._policy.each_call.append(step)
            self._varying.add(target)
        else:
            self._policy.once.append(step)
        return target

    def _add_noise(self, like: Any) -> int:
        """Returns the register that stands in for the result of `jax.random.normal`."""
        if self._policy.noise is not None or like.dtype != np.float32:
            raise UnsupportedInNumpy("a second sample of noise, which might be from the same key")
        register = self._hold(np.zeros(like.shape, np.float32))
        self._policy.noise = register
        self._varying.add(register)
        return register

    def _without_broadcasts(self, equation: JaxprEqn, sources: list[int]) -> list[int]:
        """Returns an elementwise step's sources, of which the fixed ones, such as a bias, have the result's shape."""
        shape = cast(Any, equation.outvars[0].aval).shape
        if math.prod(shape) > MAX_FILLED_ELEMENTS:
            return sources
        fill_result = partial(fill, shape)
        return [
            source if source in self._varying else self._add_step(fill_result, [source], varies=False)
            for source in sources
        ]

    def _hold(self, value: Any) -> int:
        """Puts a value into a new register, and returns the register's index."""
        if hasattr(value, "dtype") and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
            raise UnsupportedInNumpy("a key of the function's own")
        self._policy.registers.append(np.asarray(value))
        return len(self._policy.registers) - 1


def _is_close(actual: np.ndarray, expected: np.ndarray) -> bool:
    return np.allclose(actual, expected, rtol=TOLERANCE, atol=TOLERANCE, equal_nan=True)


def _needed(jaxpr: Jaxpr) -> list[JaxprEqn]:
    """Returns the equations that the outputs depend on, in their order."""
    wanted = set(map(id, jaxpr.outvars))
    needed = []
    for equation in reversed(jaxpr.eqns):
        if not wanted.isdisjoint(map(id, equation.outvars)):
            wanted.update(map(id, equation.invars))
            needed.append(equation)
    return needed[::-1]


def _split_in_numpy(equation: JaxprEqn) -> list[Callable[..., Any]]:
    """Returns a function for each output of a `split`."""
    leading_axes = (slice(None),) * equation.params["axis"]
    edges = accumulate(equation.params["sizes"], initial=0)
    return [itemgetter((*leading_axes, slice(start, end))) for start, end in pairwise(edges)]


def _in_numpy(equation: JaxprEqn) -> Callable[..., Any]:
    """Returns the NumPy function for an equation with one output, or raises `UnsupportedInNumpy`."""
    name = equation.primitive.name
    params = equation.params
    output: Any = equation.outvars[0].aval
    shape = output.shape
    dtype = output.dtype
    # On integers, JAX's `not` and `or` are bitwise and its `div` truncates, unlike the NumPy functions listed.
    is_bitwise = name in ("not", "or") and dtype.kind != "b"
    is_integer_division = name == "div" and dtype.kind != "f"
    if name in _ELEMENTWISE and not is_bitwise and not is_integer_division:
        return _ELEMENTWISE[name]
    if name == "dot_general" and params["dimension_numbers"] == (((1,), (0,)), ((), ())) and len(shape) == 2:
        return np.dot
    if name == "squeeze" or (name == "reshape" and params["dimensions"] is None):
        return methodcaller("reshape", shape)
    if name == "broadcast_in_dim":
        operand: Any = equation.invars[0].aval
        lengths = dict(zip(params["broadcast_dimensions"], operand.shape, strict=True))
        lined_up = tuple(lengths.get(axis, 1) for axis in range(len(shape)))
        if lined_up == shape:
            return methodcaller("reshape", shape)
        return partial(broadcast, lined_up, shape)
    if name == "slice":
        strides = params["strides"] or [1] * len(shape)
        index = tuple(map(slice, params["start_indices"], params["limit_indices"], strides))
        return itemgetter(index)
    if name == "transpose":
        return methodcaller("transpose", params["permutation"])
    if name == "argmax":
        return methodcaller("argmax", params["axes"][0])
    if name == "concatenate":
        return partial(concatenate, params["dimension"])
    if name == "convert_element_type":
        return methodcaller("astype", dtype)
    if name == "reduce_or":
        return methodcaller("any", params["axes"])
    if name == "reduce_sum":
        return methodcaller("sum", params["axes"], dtype)
    if name == "select_n" and len(equation.invars) == 3:
        return select
    raise UnsupportedInNumpy(name)
