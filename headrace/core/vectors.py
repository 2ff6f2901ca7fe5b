"""Takes apart the flat vector in which a policy's weights travel."""

import math
from collections.abc import Iterable
from typing import Any


def split_vector(vector: Any, shapes: Iterable[tuple[int, ...]]) -> list[Any]:
    """Returns consecutive parts of a NumPy or JAX vector, in these shapes. NumPy's are views."""
    parts = []
    start = 0
    for shape in shapes:
        end = start + math.prod(shape)
        parts.append(vector[start:end].reshape(shape))
        start = end
    return parts
