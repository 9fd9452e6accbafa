"""The machine's two ceilings, on all its cores: reading memory, and multiplying in registers."""

import time
from functools import cache

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils

from moeray.kernels.cpu.codegen import F32, I32, I64, counted_loop, instruction, pointer
from moeray.kernels.cpu.dots import DOTS
from moeray.kernels.cpu.target import Registers, cpu_has, has_vnni
from moeray.machine import usable_cores

CHAINS, PASSES = 12, 1 << 22


def describe_ceilings(precision):
    """With the instruction that the experts use."""
    row = np.uint16 if cpu_has("avx512bf16") and precision.dtype == "bfloat16" else np.float32
    if precision.quantize:
        row = np.int8 if has_vnni() else np.uint8
    return f"Ceilings: {bandwidth() / 1e9:.1f} GB/s, {operations(row) / 1e9:.0f} GOP/s"


def bandwidth():
    return _memory().nbytes / _seconds(_read_all, _memory())


def operations(row):
    rows = np.zeros((usable_cores(), 1024), row)
    products = Registers.of_cpu(row == np.uint16).lanes * 4 // rows.itemsize
    return 2 * products * CHAINS * PASSES * len(rows) / _seconds(_multiply_all, rows)


def _seconds(function, argument):
    times = []
    for _ in range(9):
        start = time.perf_counter()
        function(argument)
        times.append(time.perf_counter() - start)
    return np.median(times)


@cache
def _memory():
    return np.ones((usable_cores(), 4, (1 << 25) // usable_cores() + 1000), np.int64)


@numba.njit(parallel=True)
def _read_all(memory):
    """Four streams a thread, which reads faster than one."""
    total = 0
    for thread in numba.prange(len(memory)):
        a, b, c, d = memory[thread, 0], memory[thread, 1], memory[thread, 2], memory[thread, 3]
        own = 0
        for index in range(len(a)):
            own += a[index] + b[index] + c[index] + d[index]
        total += own
    return total


@numba.njit(parallel=True)
def _multiply_all(rows):
    for thread in numba.prange(len(rows)):
        _multiply(rows[thread])


@instruction(numba.void)
def _multiply(b, row):
    """Each chain feeds on its own sum, so that LLVM can move nothing out of the loop."""
    kind = ir.VectorType(I32 if row.itemsize == 1 else F32, Registers.of_cpu(row.is_bfloat16).lanes)
    factor, *places = (pointer(b, row.address, I64(64 * n), kind) for n in range(1 + CHAINS))
    factor = b.load(factor, align=1)
    cells = [cgutils.alloca_once_value(b, b.load(place, align=1)) for place in places]
    with counted_loop(b, I64(PASSES)):
        for cell in cells:
            b.store(DOTS[row.element](b, b.load(cell), factor, b.load(cell)), cell)
    for cell, place in zip(cells, places, strict=True):
        b.store(b.load(cell), place, align=1)
