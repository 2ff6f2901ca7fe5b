"""Runs a small policy in NumPy alone, so that it acts faster and its runner need not import JAX.

A call into XLA costs about 60 us whatever it computes, which is several times what a small network takes.
`translation.py` makes a `NumpyPolicy` from the algorithm's own `act`, in a process that has JAX.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from headrace.core.vectors import split_vector

# The limit on weights times envs for a `NumpyPolicy`. Above it, XLA's faster products outweigh its cost per call.
MAX_NUMPY_PRODUCTS = 1 << 20

Step = tuple[Callable[..., Any], list[int], int]  # a function, and the registers that it reads and writes


class NumpyPolicy:
    """Computes a function of two lists of arrays: `fixed` holds the weights, and `changing` the observation.

    Every value has a register, and every operation is a step that reads some registers and writes one. The inputs
    have the first registers. It can be pickled.
    """

    def __init__(self, num_fixed: int, num_changing: int) -> None:
        self.registers: list[Any] = [None] * (num_fixed + num_changing)
        self.changing_inputs = slice(num_fixed, num_fixed + num_changing)
        self.once: list[Step] = []  # the steps that depend on `fixed` alone
        self.each_call: list[Step] = []
        self.output = 0  # the register of the result
        self.noise: int | None = None  # the register of the standard normal noise, if the policy samples any

    def fix(self, fixed: Sequence[np.ndarray]) -> None:
        """Sets the fixed inputs, and computes all that depends on them alone."""
        self.registers[: len(fixed)] = fixed
        self._run(self.once)

    @property
    def noise_shape(self) -> tuple[int, ...] | None:
        return None if self.noise is None else self.registers[self.noise].shape

    def __call__(self, changing: Sequence[np.ndarray], noise: np.ndarray | None = None) -> np.ndarray:
        self.registers[self.changing_inputs] = changing
        if self.noise is not None:
            self.registers[self.noise] = noise
        self._run(self.each_call)
        return self.registers[self.output]

    def _run(self, steps: list[Step]) -> None:
        registers = self.registers
        for function, sources, target in steps:
            # Most steps have one or two sources, and building a list of arguments costs as much as a small sum.
            if len(sources) == 2:
                registers[target] = function(registers[sources[0]], registers[sources[1]])
            elif len(sources) == 1:
                registers[target] = function(registers[sources[0]])
            else:
                registers[target] = function(*[registers[source] for source in sources])


class NumpyInference:
    """Holds a policy's weights and normaliser, and acts through a `NumpyPolicy`. `Inference` adds what needs JAX."""

    def __init__(
        self, weights: list[np.ndarray], normaliser: np.ndarray | None, numpy_policy: NumpyPolicy | None, seed: int
    ) -> None:
        self.numpy_policy = numpy_policy
        self._weights = weights
        self._normaliser = normaliser
        self.seed_noise(seed)
        self._changed()

    def seed_noise(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def load_vector(self, vector: np.ndarray) -> None:
        """Loads weights from the flat vector that the learner publishes."""
        parts = split_vector(vector, [leaf.shape for leaf in self._weights])
        self._weights = [part.astype(leaf.dtype, copy=False) for part, leaf in zip(parts, self._weights, strict=True)]
        self._changed()

    def load_normaliser(self, normaliser: np.ndarray | None) -> None:
        self._normaliser = normaliser
        self._changed()

    def act(self, obs: Sequence[np.ndarray]) -> np.ndarray:
        """Returns `policy_output` for a policy's inputs, whose leaves are [envs, frame stack, ...]."""
        assert self.numpy_policy
        shape = self.numpy_policy.noise_shape
        return self.numpy_policy(obs, None if shape is None else self._rng.standard_normal(shape, np.float32))

    def annotate(self, obs: Sequence[np.ndarray], actions: np.ndarray) -> dict[str, np.ndarray]:
        """Returns no extra fields, since an algorithm computes those with JAX."""
        return {}

    def _fixed(self) -> list[np.ndarray]:
        """Returns the inputs that stay the same from step to step: the weights, and then the normaliser if any."""
        return self._weights if self._normaliser is None else [*self._weights, self._normaliser]

    def _changed(self) -> None:
        """Refreshes what was derived from the weights and the normaliser, after either has changed."""
        if self.numpy_policy:
            self.numpy_policy.fix(self._fixed())


# The operations that no single NumPy function has. They stand here so that unpickling a policy imports no JAX.


def broadcast(lined_up: tuple[int, ...], shape: tuple[int, ...], x: np.ndarray) -> np.ndarray:
    return np.broadcast_to(x.reshape(lined_up), shape)


def fill(shape: tuple[int, ...], x: np.ndarray) -> np.ndarray:
    return np.full(shape, x)


def concatenate(axis: int, *parts: np.ndarray) -> np.ndarray:
    return np.concatenate(parts, axis)


def inverse_root(x: np.ndarray) -> np.ndarray:
    return np.reciprocal(np.sqrt(x))


def logistic(x: np.ndarray) -> np.ndarray:
    return 0.5 * np.tanh(0.5 * x) + 0.5  # This form cannot overflow.


def select(which: np.ndarray, if_false: np.ndarray, if_true: np.ndarray) -> np.ndarray:
    return np.where(which, if_true, if_false)
