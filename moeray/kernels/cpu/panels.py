"""How the tile reads a *panel*: PANEL columns of a right-hand matrix, in lines of a few inputs.

In a plain panel each column of a line is one 32-bit word, holding one float32, two consecutive
bfloat16, or four int8. A page of the KV cache is shaped [lines, PANEL, per word]. Weights are
shaped [BANDS, lines, BAND, per word], and in memory each band runs on into that of the next panel.
A core reads several such long streams a quarter faster than it reads one.

A coded panel is shaped [1, blocks, bytes], and is `tagged` with its format's name. Each block has
the lines that share a scale, with 16 bits of codes for each column, and then the scales.

Codes become float32 by way of float16, which works well on any CPU. Where subnormals are fast, it
takes half the time to move their bits straight into a float32. That is 2 ** 120 times too small or
more, so the rows are boosted to make up for it. Both ways give the same bits.
"""

import numpy as np
from llvmlite import ir
from numba import types
from numpy.typing import NDArray

from moeray.kernels.cpu.codegen import (
    F32,
    I8,
    I16,
    I32,
    I64,
    ArrayValue,
    Builder,
    Value,
    broadcast,
    instruction,
    pointer,
)
from moeray.kernels.cpu.target import Registers, has_fast_subnormals
from moeray.quant.published import PUBLISHED_FORMATS
from moeray.quant.small_floats import Code

PANEL = 64
BANDS, BAND = 4, 16
SCALE_BYTES = 64  # of a block: an e8m0 for each column, or a float32 for each half of them
CODED_INPUTS = 128  # rows are padded to a multiple of this, which every code's block divides
HEADER, NARROW_BLOCK = 8, 32  # bytes in a block of staged int8
_BOOST = 2.0**100

Terms = list[list[Value]]  # [inputs of a line][vectors of columns]


def block_bytes(code: Code) -> int:
    return PANEL * code.block * code.bits // 8 + SCALE_BYTES


def coded_places() -> NDArray[np.intp]:
    """Each column's place in a line. Moving bits straight takes the even places first."""
    places = np.arange(PANEL).reshape(-1, Registers.of_cpu().lanes, 2)
    return (places.swapaxes(1, 2) if has_fast_subnormals() else places).ravel()


def _boost() -> float:
    return _BOOST if has_fast_subnormals() else 1.0


@instruction(types.float32)
def boost_for(b: Builder, panels: ArrayValue) -> Value:
    """The factor on rows that are to meet `panels`."""
    return F32(_boost() if panels.tag else 1.0)


def widen(b: Builder, words: Value, half: int) -> Value:
    """The first (0) or second (1) bfloat16 of each word, as float32."""
    bits = b.and_(words, words.type(-0x10000)) if half else b.shl(words, words.type(16))
    return b.bitcast(bits, ir.VectorType(F32, words.type.count))


def is_narrow(rows: ArrayValue) -> bool:
    """Whether `rows` are int8 that is staged for 16-bit sums. See `int8.py`."""
    return rows.element == "uint8"


class WordPanel:
    """The reader of a plain or an int8 panel, which emits the loads of its lines.

    In int8 the panel has unsigned bytes, and the blocks of the staged `rows`.
    """

    column_bytes = 4

    def __init__(self, b: Builder, array: ArrayValue, rows: ArrayValue) -> None:
        is_banded = len(array.shape) == 4
        self.bands = BANDS if is_banded else 1
        self.line_bytes = 4 * PANEL // self.bands
        self.band_stride = array.strides[0] if is_banded else I64(4 * BAND)
        lines = array.shape[is_banded]
        self.band_bytes = b.mul(lines, I64(self.line_bytes))
        self.lines = I64(NARROW_BLOCK // 4) if is_narrow(rows) else lines
        self.blocks = b.udiv(lines, self.lines)
        self._widened = array.is_bfloat16 and not rows.is_bfloat16
        self._word = I32 if self._widened or rows.itemsize == 1 else F32

    def offset(self, b: Builder, column: Value) -> Value:
        band, within = b.udiv(column, I64(BAND)), b.urem(column, I64(BAND))
        return b.add(b.mul(band, self.band_stride), b.mul(within, I64(4)))

    def terms(self, b: Builder, address: Value, lanes: int, vectors: int) -> Terms:
        kind = ir.VectorType(self._word, lanes)
        offsets = (self.offset(b, I64(lanes * vector)) for vector in range(vectors))
        words = [b.load(pointer(b, address, offset, kind), align=4) for offset in offsets]
        if self._widened:
            return [[widen(b, word, half) for word in words] for half in (0, 1)]
        return [words]


class CodedPanel:
    """The reader of a panel of small floats, which emits the code that decodes and scales them."""

    column_bytes, line_bytes, bands = 2, 2 * PANEL, 1

    def __init__(self, b: Builder, array: ArrayValue, code: Code) -> None:
        self._code = code
        self.blocks, self.lines = array.shape[1], I64(code.block * code.bits // 16)
        self.band_bytes = self.band_stride = b.mul(self.blocks, array.strides[1])
        self.block_bytes = I64(block_bytes(code))
        self._carrier = code.carrier(8 if has_fast_subnormals() else 5)

    def offset(self, b: Builder, column: Value) -> Value:
        return b.mul(column, I64(self.column_bytes))

    def terms(self, b: Builder, address: Value, lanes: int, vectors: int) -> Terms:
        bits, carrier, terms = self._code.bits, self._carrier, []
        shorts = ir.VectorType(I16, 2 * lanes)
        places = (pointer(b, address, I64(4 * lanes * n), shorts) for n in range(vectors // 2))
        pairs = [b.load(place, align=2) for place in places]
        for shift in range(16 - bits, -1, -bits):
            moved = (b.ashr(b.shl(pair, shorts(shift)), shorts(carrier.gap)) for pair in pairs)
            masked = (b.and_(pair, shorts(carrier.mask)) for pair in moved)
            terms.append([vector for pair in masked for vector in _as_floats(b, pair)])
        return terms

    def scales(self, b: Builder, block: Value, column: Value, lanes: int) -> Value:
        """Loads the scales of the vector that starts at `column`, in the block at `block`."""
        start = b.add(block, I64(block_bytes(self._code) - SCALE_BYTES))
        floats, words = ir.VectorType(F32, lanes), ir.VectorType(I32, lanes)
        if self._code.scales == "tile":
            offset = b.mul(b.udiv(column, I64(PANEL // 2)), I64(4))
            scales = broadcast(b, b.load(pointer(b, start, offset, F32)), lanes)
        else:
            exponents = b.load(pointer(b, start, column, ir.VectorType(I8, lanes)), align=1)
            scales = b.bitcast(b.shl(b.zext(exponents, words), words(23)), floats)
        return b.fmul(scales, floats(self._carrier.factor / _boost()))


def _as_floats(b: Builder, shorts: Value) -> list[Value]:
    """Widens `shorts` to two vectors of float32, from bfloat16 or else from float16."""
    lanes = shorts.type.count // 2
    if has_fast_subnormals():
        return [widen(b, b.bitcast(shorts, ir.VectorType(I32, lanes)), half) for half in (0, 1)]
    halves = b.bitcast(shorts, ir.VectorType(ir.HalfType(), 2 * lanes))
    picks = (ir.VectorType(I32, lanes)(list(range(start, start + lanes))) for start in (0, lanes))
    return [b.fpext(b.shuffle_vector(halves, halves, p), ir.VectorType(F32, lanes)) for p in picks]


def panel_of(b: Builder, array: ArrayValue, rows: ArrayValue) -> WordPanel | CodedPanel:
    """Chooses the reader for a panel `array` that is to be multiplied by `rows`."""
    if array.tag and (code := PUBLISHED_FORMATS[array.tag].code):
        return CodedPanel(b, array, code)
    return WordPanel(b, array, rows)
