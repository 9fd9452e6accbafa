"""The multiply-and-add at the heart of a tile, for each type of row.

Where the CPU lacks an instruction it is spelled out, so any machine can test the code around it.
"""

from functools import reduce

from llvmlite import ir

from moeray.kernels.cpu.codegen import I8, I16, I32, Builder, Emitter, Value, call, multiply_add
from moeray.kernels.cpu.panels import widen
from moeray.kernels.cpu.target import cpu_has, has_vnni

_MULTIPLY_BYTES = {  # by the lanes of a register
    4: ("ssse3", "llvm.x86.ssse3.pmadd.ub.sw.128"),
    8: ("avx2", "llvm.x86.avx2.pmadd.ub.sw"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddubs.w.512"),
}
_MULTIPLY_HALVES = {
    4: ("sse2", "llvm.x86.sse2.pmadd.wd"),
    8: ("avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}


class _BFloat(ir.Type):  # type: ignore[misc]
    """LLVM's bfloat, which llvmlite does not name."""

    def _to_string(self) -> str:
        return "bfloat"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _BFloat)

    def __hash__(self) -> int:
        return hash(_BFloat)


def _dot_pairs(b: Builder, left: Value, right: Value, sums: Value) -> Value:
    """Adds the products of bfloat16 pairs to float32 `sums`, as VDPBF16PS does."""
    if cpu_has("avx512bf16"):
        pairs = ir.VectorType(_BFloat(), 32)
        operands = sums, b.bitcast(left, pairs), b.bitcast(right, pairs)
        return call(b, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, *operands)
    left, right = (b.bitcast(each, ir.VectorType(I32, 16)) for each in (left, right))
    for half in (1, 0):
        sums = multiply_add(b, widen(b, left, half), widen(b, right, half), sums)
    return sums


def _dot_bytes(b: Builder, unsigned: Value, signed: Value, sums: Value) -> Value:
    """Adds the products of four bytes to each int32 of `sums`, as VPDPBUSD does."""
    lanes = sums.type.count
    left, right = (b.bitcast(each, ir.VectorType(I8, 4 * lanes)) for each in (unsigned, signed))
    if has_vnni():
        return call(b, f"llvm.x86.avx512.vpdpbusd.{32 * lanes}", sums.type, sums, left, right)
    wide = ir.VectorType(I32, 4 * lanes)
    return b.add(sums, _add_runs(b, b.mul(b.zext(left, wide), b.sext(right, wide)), 4))


def _dot_bytes_narrowly(b: Builder, unsigned: Value, signed: Value, sums: Value) -> Value:
    """Adds the products of two bytes to each 16-bit half of `sums`, with PMADDUBSW."""
    lanes = sums.type.count
    left, right = (b.bitcast(each, ir.VectorType(I8, 4 * lanes)) for each in (unsigned, signed))
    feature, name = _MULTIPLY_BYTES[lanes]
    halves, wide = ir.VectorType(I16, 2 * lanes), ir.VectorType(I16, 4 * lanes)
    if cpu_has(feature):
        total = b.add(b.bitcast(sums, halves), call(b, name, halves, left, right))
        # Unless the sum is hidden from it, LLVM regroups the additions and runs out of registers.
        hidden = b.asm(ir.FunctionType(halves, [halves]), "", "=v,0", [total], side_effect=False)
        return b.bitcast(hidden, sums.type)
    pairs = _add_runs(b, b.mul(b.zext(left, wide), b.sext(right, wide)), 2)
    return b.bitcast(b.add(b.bitcast(sums, halves), pairs), sums.type)


def join_halves(b: Builder, sums: Value) -> Value:
    """Adds the halves of each of `sums`, by PMADDWD with ones, which LLVM does not find itself."""
    lanes = sums.type.count
    halves = b.bitcast(sums, ir.VectorType(I16, 2 * lanes))
    feature, name = _MULTIPLY_HALVES[lanes]
    if cpu_has(feature):
        return call(b, name, sums.type, halves, halves.type(1))
    return _add_runs(b, b.sext(halves, ir.VectorType(I32, 2 * lanes)), 2)


def _add_runs(b: Builder, vector: Value, run: int) -> Value:
    """The sum of each `run` of neighbouring lanes."""
    count = vector.type.count
    picks = (ir.VectorType(I32, count // run)([*range(first, count, run)]) for first in range(run))
    return reduce(b.add, (b.shuffle_vector(vector, vector, pick) for pick in picks))


DOTS: dict[str, Emitter] = {
    "float32": multiply_add,
    "uint16": _dot_pairs,
    "int8": _dot_bytes,
    "uint8": _dot_bytes_narrowly,
}
