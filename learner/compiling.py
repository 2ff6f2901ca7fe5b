"""What we tell XLA, and what we ask of a traced function."""

from functools import cache
from typing import Any

import jax
import numpy as np

# XLA would hand convolutions to YNNPACK. Eigen's take half the time.
_CPU_OPTIONS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}


@cache
def cpu_convolution_options() -> dict[str, Any] | None:
    """None where this XLA does not know them."""
    try:
        number = jax.device_put(np.float32(0), jax.local_devices(backend="cpu")[0])
        jax.jit(lambda x: x, compiler_options=_CPU_OPTIONS).lower(number).compile()
    except jax.errors.JaxRuntimeError:
        return None
    return _CPU_OPTIONS


def has_convolution(jaxpr: Any) -> bool:
    for equation in jaxpr.eqns:
        values = [each for value in equation.params.values() for each in (value if type(value) is tuple else [value])]
        inner = (value for value in values if hasattr(value, "eqns"))
        if equation.primitive.name == "conv_general_dilated" or any(map(has_convolution, inner)):
            return True
    return False
