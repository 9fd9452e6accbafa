"""Rotates rows and rounds them to int8: weights as they load, and inputs before each GEMM.

A staged input is made of blocks. Each has a word that starts the tile's sums, to make up for
WEIGHT_OFFSET; then its scale, as a float; and then its int8 values.

With VNNI the whole row is one block, in an int8 array. Other CPUs are fastest when they add in 16
bits, so there a block has NARROW_BLOCK values, in a uint8 array, and is scaled such that:

- Two neighbours add up to 128 at most, so their products with unsigned weights do not saturate.
- The 16 values that meet in one sum have a norm of at most _INPUT_NORM. The weights' is at most
  INT8_WEIGHT_NORM, so by Cauchy and Schwarz the sum fits, however it wraps on the way.
"""

import numpy as np
import torch
from llvmlite import ir
from numba import types

from moeray.kernels.cpu.codegen import (
    F32,
    I1,
    I8,
    I32,
    I64,
    ArrayValue,
    Builder,
    Value,
    call,
    instruction,
    multiply_add,
    pointer,
)
from moeray.kernels.cpu.panels import HEADER, NARROW_BLOCK, is_narrow
from moeray.kernels.cpu.vectors import (
    FLOATS,
    LANES,
    VECTOR,
    WORDS,
    largest,
    load,
    maximum,
    splat,
    store,
    swapped,
    total,
)
from moeray.kernels.devices import as_array
from moeray.kernels.jit import Array, helper, kernel
from moeray.quant.formats import Weight
from moeray.quant.int8 import (
    INT8,
    INT8_BLOCK,
    INT8_MAX,
    INT8_MIN_SCALE,
    INT8_ROUNDING_NORM,
    INT8_SIGNS,
    INT8_WEIGHT_NORM,
    ROUNDER,
    int8_width,
)

WEIGHT_OFFSET = 128  # a panel's bytes are this much too large, because one side must be unsigned
_INPUT_NORM = 2**15 // INT8_WEIGHT_NORM


def _abs(b: Builder, vector: Value) -> Value:
    return b.bitcast(b.and_(b.bitcast(vector, WORDS), WORDS(0x7FFFFFFF)), FLOATS)


def _by_sum(b: Builder, vector: Value) -> tuple[Value, Value]:
    """The totals of the first two lanes of every four, and of the last two."""
    for bit in 8, 4, 1:
        vector = b.fadd(vector, swapped(b, vector, bit))
    return b.extract_element(vector, I32(0)), b.extract_element(vector, I32(2))


@instruction(VECTOR)
def _rotate(b: Builder, source: ArrayValue, start: Value, target: ArrayValue) -> Value:
    """Turn the block at `start`, without dividing by its norm. Returns the largest magnitudes."""
    firsts, vectors = range(0, INT8_BLOCK, LANES), []
    for first in firsts:
        vector = load(b, source, b.add(start, I64(first)))
        vector = b.fmul(vector, FLOATS(list(INT8_SIGNS[first : first + LANES])))
        for bit in 1, 2, 4, 8:
            signs = FLOATS([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
            vector = multiply_add(b, vector, signs, swapped(b, vector, bit))
        vectors.append(vector)
    for bit in 1, 2, 4:
        vectors = [
            (b.fsub if n & bit else b.fadd)(vectors[n ^ bit], own) for n, own in enumerate(vectors)
        ]
    peak = FLOATS(0.0)
    for first, vector in zip(firsts, vectors, strict=True):
        store(b, target, b.add(start, I64(first)), vector)
        peak = maximum(b, peak, _abs(b, vector))
    return peak


@helper
def _rotate_row(source: Array, rotated: Array) -> np.float32:
    """Rotates a row. Returns the scale at which it just fits int8, or NaN if it is not finite."""
    peak = guard = splat(0.0)
    for start in range(0, len(rotated), INT8_BLOCK):
        magnitudes = _rotate(source, start, rotated)
        peak, guard = maximum(magnitudes, peak), guard + magnitudes * 0.0
    return np.float32(max(largest(peak) / INT8_MAX, INT8_MIN_SCALE) + total(guard))


@instruction(types.float32)
def _norm(b: Builder, first: Value, second: Value) -> Value:
    """The larger norm of the two sets of 16 values that a narrow block adds in 16 bits."""
    squares = _by_sum(b, multiply_add(b, first, first, b.fmul(second, second)))
    return call(b, "llvm.sqrt.f32", F32, maximum(b, *squares))


@instruction(VECTOR)
def _reach(b: Builder, vector: Value) -> Value:
    """The magnitude of each lane, or of its sum with its neighbour if that is more."""
    return maximum(b, _abs(b, vector), _abs(b, b.fadd(vector, swapped(b, vector, 1))))


@instruction(VECTOR)
def _round_into(b: Builder, target: ArrayValue, start: Value, vector: Value) -> Value:
    """Rounds `vector` to int8 and stores it at `start`. Returns the rounded values as floats."""
    shifted, kind = b.fadd(vector, FLOATS(ROUNDER)), ir.VectorType(I8, LANES)
    b.store(
        b.trunc(b.bitcast(shifted, WORDS), kind), pointer(b, target.address, start, kind), align=1
    )
    return b.fsub(shifted, FLOATS(ROUNDER))


@instruction(types.void)
def _write_header(b: Builder, row: ArrayValue, start: Value, added: Value, scale: Value) -> None:
    """Writes a block's header. `added` has the block's values, summed lane by lane."""
    totals = _by_sum(b, added)
    low, high = (
        b.mul(call(b, "llvm.fptosi.sat.i32.f32", I32, n), I32(-WEIGHT_OFFSET)) for n in totals
    )
    halves = b.or_(b.and_(low, I32(0xFFFF)), b.shl(high, I32(16)))
    b.store(halves if is_narrow(row) else b.add(low, high), pointer(b, row.address, start, I32))
    b.store(scale, pointer(b, row.address, b.add(start, I64(4)), F32))


@instruction(types.boolean)
def _is_narrow(b: Builder, row: ArrayValue) -> Value:
    return I1(is_narrow(row))


@helper
def stage_row(source: Array, rotated: Array, staged: Array) -> None:
    """Rotates and quantises one input row. `rotated` is scratch, of the padded width."""
    row_scale = _rotate_row(source, rotated)
    if not _is_narrow(staged):
        added = splat(0.0)
        for start in range(0, len(rotated), LANES):
            added += _round_into(staged, HEADER + start, load(rotated, start) * (1 / row_scale))
        _write_header(staged, 0, added, row_scale)
        return
    for block in range(len(rotated) // NARROW_BLOCK):
        start = block * NARROW_BLOCK
        first, second = load(rotated, start), load(rotated, start + LANES)
        reach = largest(maximum(_reach(first), _reach(second))) * np.float32(1 / INT8_MAX)
        norm = _norm(first, second) * np.float32(1 / (_INPUT_NORM - INT8_ROUNDING_NORM))
        scale = max(reach, norm, np.float32(INT8_MIN_SCALE))
        place = block * (HEADER + NARROW_BLOCK)
        inverse = np.float32(1) / scale
        added = _round_into(staged, place + HEADER, first * inverse)
        added += _round_into(staged, place + HEADER + LANES, second * inverse)
        _write_header(staged, place, added, scale + np.float32(0 * row_scale))  # which keeps a NaN


def staged_bytes(width: int, vnni: bool) -> int:
    return width + HEADER * (1 if vnni else width // NARROW_BLOCK)


@kernel
def _quantise_rows(rows: Array, qweight: Array, scales: Array) -> None:
    rotated = np.empty(qweight.shape[1], np.float32)
    for row in range(len(rows)):
        scale, norm = _rotate_row(rows[row], rotated), np.float32(0)
        for start in range(0, len(rotated), NARROW_BLOCK):
            norm = max(norm, _norm(load(rotated, start), load(rotated, start + LANES)))
        scales[row] = max(scale, norm / (INT8_WEIGHT_NORM - INT8_ROUNDING_NORM))
        for start in range(0, len(rotated), LANES):
            _round_into(qweight[row], start, load(rotated, start) * (1 / scales[row]))


def quantise_int8(weight: Weight) -> Weight:
    """The compiled twin of `Int8.quantise`."""
    values = weight.values if weight.values.dtype == torch.bfloat16 else weight.values.float()
    qweight = torch.empty(len(values), int8_width(values.shape[1]), dtype=torch.int8)
    scales = torch.empty(len(values), dtype=torch.float32)
    _quantise_rows(as_array(values.detach().contiguous()), qweight.numpy(), scales.numpy())
    return Weight(qweight, scales / INT8_BLOCK, weight.bias, INT8)  # for both rotations' norms
