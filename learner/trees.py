"""Trees of arrays as named NumPy arrays, the form in which they are stored."""

from typing import Any

import jax
import numpy as np

from headrace.errors import InputError


def to_arrays(tree: Any) -> dict[str, np.ndarray]:
    """Real copies: a view would keep its array from being donated."""
    return {_name(path): np.array(jax.numpy.copy(leaf)) for path, leaf in jax.tree.leaves_with_path(tree)}


def layout_of(tree: Any) -> list[tuple[str, tuple[int, ...], str]]:
    return [(_name(path), leaf.shape, leaf.dtype.name) for path, leaf in jax.tree.leaves_with_path(tree)]


def from_arrays(like: Any, arrays: dict[str, np.ndarray]) -> Any:
    def find(path: Any, leaf: Any) -> np.ndarray:
        array = arrays.get(_name(path))
        if array is None or array.shape != leaf.shape:
            raise InputError(f"the saved arrays have no {_name(path)} of shape {leaf.shape}")
        return array

    if surplus := arrays.keys() - {name for name, _, _ in layout_of(like)}:
        raise InputError(f"the saved arrays have {min(surplus)}, for which the networks have no place")
    return jax.tree.map_with_path(find, like)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")
