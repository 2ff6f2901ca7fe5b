"""Reading memory by address, for compiled code."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

CACHE_LINE = 64


def _loader(dtype: Any) -> Any:
    def load(_: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            loaded = context.get_value_type(dtype)
            return builder.load(builder.inttoptr(args[0], loaded.as_pointer()), align=1)

        return dtype(types.int64), generate

    return intrinsic(load)


float32_at, uint32_at, uint8_at = _loader(types.float32), _loader(types.uint32), _loader(types.uint8)


@intrinsic
def memcpy(_: Any, target: Any, source: Any, size: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        to, since = (builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in args[:2])
        cgutils.raw_memcpy(builder, to, since, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), generate


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading an address's cache line. Sampling waits mostly for memory, and this lets the waits overlap."""

    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        word, pointer = ir.IntType(32), ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, word, word, word])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], pointer), word(0), word(3), word(1)])  # read, keep, data

    return types.void(types.int64), generate
