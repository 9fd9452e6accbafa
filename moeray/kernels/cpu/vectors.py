"""A vector of 16 floats for compiled functions, with arithmetic, loads and stores.

LLVM splits it into the registers that the CPU has. Writing loops with it, rather than leaving them
to the vectoriser, fixes their order of summation. Scalars mix in on the right of an operator.
"""

import math
import operator
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import models, register_model

from moeray.kernels.cpu.codegen import (
    F32,
    I16,
    I32,
    I64,
    ArrayValue,
    Builder,
    Emitter,
    Value,
    broadcast,
    call,
    instruction,
    multiply_add,
    pointer,
    register,
)
from moeray.quant.int8 import ROUNDER

LANES = 16
FLOATS, WORDS, HALVES = (ir.VectorType(kind, LANES) for kind in (F32, I32, I16))


class _VectorType(types.Type):  # type: ignore[misc]
    """Numba's type for LANES floats."""

    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    """Numba's data model for that type, which is an LLVM vector."""

    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, FLOATS)


VECTOR = _VectorType()


@instruction(VECTOR)
def splat(b: Builder, value: Value) -> Value:
    """Puts a float in every lane."""
    return value if value.type == FLOATS else broadcast(b, value, LANES)


def _arithmetic(name: str) -> Emitter:
    return lambda b, left, right: getattr(b, name)(left, splat(b, right))


for _name, _operators in {
    "fadd": (operator.add, operator.iadd),
    "fsub": (operator.sub, operator.isub),
    "fmul": (operator.mul, operator.imul),
    "fdiv": (operator.truediv, operator.itruediv),
}.items():
    for _operator in _operators:
        register(_operator, _arithmetic(_name), VECTOR, first=VECTOR)


def _lanes_below(b: Builder, bound: Value) -> Value:
    return b.icmp_signed("<", WORDS(list(range(LANES))), broadcast(b, b.trunc(bound, I32), LANES))


def _locate(b: Builder, row: ArrayValue, start: Value) -> tuple[Value, Value, str]:
    """A pointer to `row[start]`, the number of elements from there on, and LLVM's type suffix."""
    kind, suffix = (HALVES, "i16") if row.is_bfloat16 else (FLOATS, "f32")
    place = pointer(b, row.address, b.mul(start, I64(row.itemsize)), kind)
    return place, b.sub(row.shape[0], start), f"v{LANES}{suffix}.p0"


@instruction(VECTOR)
def load(b: Builder, row: ArrayValue, start: Value) -> Value:
    """`row[start : start + LANES]`, with zeros past its end."""
    place, remaining, suffix = _locate(b, row, start)
    kind = place.type.pointee
    cell = cgutils.alloca_once(b, kind)
    with b.if_else(b.icmp_signed(">=", remaining, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            b.store(b.load(place, align=1), cell)
        with partial:
            mask = _lanes_below(b, remaining)
            b.store(
                call(b, f"llvm.masked.load.{suffix}", kind, place, I32(1), mask, kind(None)), cell
            )
    if row.is_bfloat16:
        return b.bitcast(b.shl(b.zext(b.load(cell), WORDS), WORDS(16)), FLOATS)
    return b.load(cell)


@instruction(types.void)
def store(b: Builder, row: ArrayValue, start: Value, vector: Value) -> None:
    """Write `row[start : start + LANES]`, stopping at its end."""
    place, remaining, suffix = _locate(b, row, start)
    if row.is_bfloat16:
        vector = _round_to_bfloat16(b, vector)
    with b.if_else(b.icmp_signed(">=", remaining, I64(LANES)), likely=True) as (whole, partial):
        with whole:
            b.store(vector, place, align=1)
        with partial:
            mask = _lanes_below(b, remaining)
            call(b, f"llvm.masked.store.{suffix}", ir.VoidType(), vector, place, I32(1), mask)


def _round_to_bfloat16(b: Builder, vector: Value) -> Value:
    """To the nearest, ties to even. Rounding could carry a NaN into a number, so NaN is kept."""
    bits = b.bitcast(vector, WORDS)
    odd = b.and_(b.lshr(bits, WORDS(16)), WORDS(1))
    rounded = b.lshr(b.add(bits, b.add(odd, WORDS(0x7FFF))), WORDS(16))
    is_nan = b.fcmp_unordered("uno", vector, vector)
    return b.trunc(b.select(is_nan, WORDS(0x7FC0), rounded), HALVES)


@instruction(VECTOR)
def only_lanes(b: Builder, vector: Value, first: Value, end: Value) -> Value:
    """Keep the lanes from `first` up to `end`, and put minus infinity in the others."""
    inside = b.and_(_lanes_below(b, end), b.not_(_lanes_below(b, first)))
    return b.select(inside, vector, FLOATS(-math.inf))


@instruction(VECTOR)
def maximum(b: Builder, left: Value, right: Value) -> Value:
    """The larger of each lane; `right` where either is NaN."""
    return b.select(b.fcmp_ordered(">", left, right), left, right)


@instruction(VECTOR)
def at_most(b: Builder, vector: Value, limit: Value) -> Value:
    """Clamps each lane to `limit`. NaN stays NaN."""
    return b.select(b.fcmp_ordered(">", vector, splat(b, limit)), splat(b, limit), vector)


def swapped(b: Builder, vector: Value, bit: int) -> Value:
    """Each lane changes places with the one whose index differs in `bit`."""
    return b.shuffle_vector(vector, vector, WORDS([lane ^ bit for lane in range(LANES)]))


def _fold(b: Builder, vector: Value, merge: Emitter) -> Value:
    for bit in 8, 4, 2, 1:
        vector = merge(b, vector, swapped(b, vector, bit))
    return b.extract_element(vector, I32(0))


@instruction(types.float32)
def total(b: Builder, vector: Value) -> Value:
    """The sum of the lanes, in a fixed order."""
    return _fold(b, vector, _arithmetic("fadd"))


@instruction(types.float32)
def largest(b: Builder, vector: Value) -> Value:
    """The largest lane."""
    return _fold(b, vector, maximum)


@instruction(VECTOR)
def exp(b: Builder, x: Value) -> Value:
    """e ** x within two units in the last place: exactly 1 at 0, 0 below -80, capped at e ** 88."""
    x = b.select(b.fcmp_ordered(">", x, FLOATS(88.0)), FLOATS(88.0), x)
    shifted = multiply_add(b, x, FLOATS(1 / math.log(2)), FLOATS(ROUNDER))
    n = b.fsub(shifted, FLOATS(ROUNDER))
    rest = x
    for piece_of_ln2 in (355 / 512, math.log(2) - 355 / 512):
        rest = multiply_add(b, n, FLOATS(-piece_of_ln2), rest)
    series = FLOATS(1 / math.factorial(7))
    for power in range(6, -1, -1):
        series = multiply_add(b, series, rest, FLOATS(1 / math.factorial(power)))
    two_to_n = b.shl(b.add(b.bitcast(shifted, WORDS), WORDS(127)), WORDS(23))
    result = b.fmul(series, b.bitcast(two_to_n, FLOATS))
    return b.select(b.fcmp_ordered("<", x, FLOATS(-80.0)), FLOATS(0.0), result)
