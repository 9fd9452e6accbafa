"""Rounding, products and launches that are right in Triton's interpreter as well as on a GPU.

The interpreter truncates to bfloat16, multiplies that type's bits as integers, and keeps the
running program in global state.
"""

import threading
from typing import Any

import numpy as np
import triton
import triton.language as tl

INTERPRETED: bool = triton.knobs.runtime.interpret
_IEEE = tl.constexpr("ieee")
_INTERPRETED = tl.constexpr(INTERPRETED)
# Left to itself, the compiler might fuse a multiply and an add in one tile and not in another.
OPTIONS = {"enable_fp_fusion": False}
_INTERPRETING = threading.Lock()


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
    if INTERPRETED:
        with _INTERPRETING, np.errstate(all="ignore"):
            kernel[grid](*arguments, **constants)
    else:
        kernel[grid](*arguments, **constants, **OPTIONS)


@triton.jit
def rounded(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Converts `x` to `dtype`, rounding to the nearest with ties to even."""
    if _INTERPRETED and dtype == tl.bfloat16 and x.dtype == tl.float32:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        result = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def put(pointers: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    """Stores `x`, rounded to the pointers' type."""
    tl.store(pointers, rounded(x, pointers.dtype.element_ty), mask)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor, PRECISION: tl.constexpr = _IEEE) -> tl.tensor:
    """`a @ b + sums`. PRECISION concerns float32 alone."""
    if a.dtype == tl.int8:
        result = tl.dot(a, b, sums, out_dtype=tl.int32)
    elif _INTERPRETED:  # in float64, so that the order in which NumPy adds does not show
        wide = tl.dot(
            a.to(tl.float32).to(tl.float64), b.to(tl.float32).to(tl.float64), out_dtype=tl.float64
        )
        result = sums + wide.to(tl.float32)
    else:
        result = tl.dot(a, b, sums, input_precision=PRECISION)
    return result
