"""What makes one CPU round differently from another when both run the same kernels."""

import platform
from functools import cache

import numpy as np
from numba import types

from moeray.kernels.cpu.codegen import I32, Builder, Value, instruction, multiply_add
from moeray.kernels.cpu.target import cpu_has
from moeray.kernels.cpu.vectors import splat
from moeray.kernels.jit import kernel


def platform_suffix() -> str:
    """The end of a back end's name. It is empty on x86-64 with FMA and AVX2.

    The C library's `exp`, torch's rotary tables and NumPy's sampling each have code of their own
    for other architectures, and the last two also for x86 without AVX2.
    """
    if (machine := platform.machine()) != "x86_64":
        return f"@{machine}"
    if not fuses_multiply_add():
        return "@no-fma"
    return "" if cpu_has("avx2") else "@no-avx2"


@cache
def fuses_multiply_add() -> bool:
    """Whether compiled code uses FMA. It tries, as LLVM goes by the CPU's name and features."""
    near_one = np.float32(1 + 2**-12)  # its square needs one bit more than a float has
    return bool(_square_less(near_one, near_one * near_one))


@instruction(types.float32)
def _multiply_add_floats(b: Builder, left: Value, right: Value, addend: Value) -> Value:
    vectors = (splat(b, each) for each in (left, right, addend))
    return b.extract_element(multiply_add(b, *vectors), I32(0))


@kernel
def _square_less(x: np.float32, subtrahend: np.float32) -> np.float32:
    return np.float32(_multiply_add_floats(x, x, -subtrahend))
