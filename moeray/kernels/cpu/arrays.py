"""Memory as the kernels see it: NumPy arrays, in which uint16 stands for bfloat16."""

import math
from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic
from numpy.typing import DTypeLike

from moeray.kernels.cpu.codegen import ArrayValue, Builder, Value, instruction
from moeray.kernels.cpu.prefetch import CACHE_LINE
from moeray.kernels.jit import Array


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Allocates zeros from a cache line on. NumPy asks for huge pages, and touches none yet."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.zeros(size + CACHE_LINE, np.uint8)
    start = -memory.ctypes.data % CACHE_LINE
    return memory[start : start + size].view(dtype).reshape(shape)


@intrinsic  # type: ignore[untyped-decorator]
def array_at(typing: Any, address: Any, example: Any) -> Any:
    """The array at `address` that has the type and shape of `example`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(example)(context, builder, arguments[1])
        array.data = builder.inttoptr(arguments[0], array.data.type)
        return array._getvalue()

    return example(types.int64, example), emit


@instruction(types.int64)
def address_of(b: Builder, array: ArrayValue) -> Value:
    return array.address
