"""Unpacks the two forms in which RLlib stores arrays, without running any code that a file names."""

import base64
import io
import pickle
from typing import Any

import lz4.frame
import msgpack
import numpy as np

PACKED_PREFIX = "BCJNG"  # the magic number of an LZ4 frame, in base64


class Unreadable(ValueError):
    """A packed value is damaged, or holds something other than arrays of numbers."""


def unpack_array(text: str | bytes) -> Any:
    """Returns the array, or the dict of arrays, in a compressed column: base64 of an LZ4 frame of a pickle."""
    try:
        return _built(_ArrayUnpickler(io.BytesIO(lz4.frame.decompress(base64.b64decode(text)))).load())
    except Unreadable:
        raise
    except Exception as error:  # A damaged pickle can raise almost anything.
        raise Unreadable(f"cannot be read as one of RLlib's compressed arrays: {error}.") from None


def unpack_episode(data: bytes) -> Any:
    """Returns the state of an episode, which RLlib writes with msgpack and msgpack-numpy."""
    try:
        return msgpack.unpackb(data, object_hook=_decode_numpy, strict_map_key=False)
    except Exception as error:
        raise Unreadable(f"cannot be read as one of RLlib's episodes: {error or type(error).__name__}.") from None


def _decode_numpy(fields: dict[Any, Any]) -> Any:
    """Decodes msgpack-numpy's form of an array or a scalar.

    An array of objects, such as an episode's infos, is a pickle there. It becomes None, and is never opened.
    """
    if b"nd" not in fields:
        return fields
    if fields.get(b"kind") or np.dtype(fields[b"type"]).kind not in "biuf":
        return None
    values = np.frombuffer(fields[b"data"], fields[b"type"])
    return values.reshape(fields[b"shape"]) if fields[b"nd"] else values[0]


class _Dtype:
    """Stands in for `numpy.dtype`, whose own pickled state could declare that raw bytes are Python objects."""

    def __init__(self, name: str, *_: object) -> None:
        self.dtype = np.dtype(name)
        if self.dtype.kind not in "biuf":
            raise Unreadable(f"holds a pickled array of {self.dtype}, and only numbers are read.")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    """Stands in for the empty array that NumPy's `_reconstruct` returns, and that the pickle then fills."""

    def __init__(self, *_: object) -> None:
        self.values: np.ndarray | None = None

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        _version, shape, dtype, is_fortran_order, data = state
        self.values = _from_buffer(data, dtype, shape, "F" if is_fortran_order else "C").values


def _from_buffer(data: bytes, dtype: _Dtype, shape: Any = (), order: Any = "C", axis_order: Any = None) -> _Array:
    """Stands in for NumPy's `_frombuffer`, which gives `axis_order` for a transposed array."""
    flat = np.frombuffer(bytes(memoryview(data)), dtype.dtype)
    array = _Array()
    array.values = flat.reshape(shape).transpose(axis_order) if axis_order else flat.reshape(shape, order=order)
    return array


def _built(value: Any) -> Any:
    """Returns an unpickled value with real arrays in place of their stand-ins."""
    if isinstance(value, dict):
        return {key: _built(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_built(each) for each in value]
    return value.values if isinstance(value, _Array) else value


class _ArrayUnpickler(pickle.Unpickler):
    """Knows only NumPy's array constructors, under their names in NumPy 1 and 2, and calls stand-ins for them."""

    def find_class(self, module: str, name: str) -> Any:
        match module.replace("numpy._core", "numpy.core"), name:
            case "numpy", "dtype":
                return _Dtype
            case ("numpy", "ndarray") | ("numpy.core.multiarray", "_reconstruct"):
                return _Array
            case "numpy.core.numeric", "_frombuffer":
                return lambda *arguments: _from_buffer(*arguments)  # A pickle can set a function's attributes.
            case "numpy.core.multiarray", "scalar":
                return lambda dtype, data: _from_buffer(data, dtype)
        raise Unreadable(f"holds a pickle that names {module}.{name}, and only NumPy's arrays are read from pickles.")
