"""The matrix tile under every GEMM: linear layers, experts and attention.

A tile multiplies up to TILE_ROWS rows by one panel. The operands' types choose the arithmetic:

| rows     | panel    | arithmetic                                   |
|----------|----------|----------------------------------------------|
| bfloat16 | bfloat16 | AVX-512 BF16 dot products                    |
| float32  | bfloat16 | portable: widen the weights, multiply, add   |
| float32  | float32  | portable: multiply, add                      |
| float32  | coded    | portable, and scale each block's sums        |
| int8     | bytes    | VNNI, and scale the sums                     |
| uint8    | bytes    | add in 16 bits, and scale each block's sums  |

Each output is one chain of additions down the lines, so its bits never depend on the tile's height.
"""

from itertools import product

from llvmlite import ir
from numba import types
from numba.core import cgutils

from moeray.kernels.cpu.codegen import (
    F32,
    I32,
    I64,
    ArrayValue,
    Builder,
    Value,
    broadcast,
    counted_loop,
    instruction,
    multiply_add,
    pointer,
)
from moeray.kernels.cpu.dots import DOTS, join_halves
from moeray.kernels.cpu.panels import (
    HEADER,
    PANEL,
    SCALE_BYTES,
    CodedPanel,
    is_narrow,
    panel_of,
)
from moeray.kernels.cpu.prefetch import Prefetch
from moeray.kernels.cpu.target import Registers

TILE_ROWS = 6 if Registers.of_cpu().count > 16 else 5  # with more, some sums leave the registers
_LOW_TILE = 2  # rows; up to this many, a strip spans several bands
_LEAD_BYTES = 4096  # how far a lone sweep prefetches ahead of itself


def _strip(registers: Registers, height: int) -> int:
    """How many vectors of columns one sweep down the panel can sum."""
    vectors = PANEL // registers.lanes
    # Each vector needs its sums, a word and a weight. A lone row reads weights only once.
    while height > 1 and vectors * (height + 2) > registers.count:
        vectors //= 2
    return vectors


class _Tile:
    """The emitter of a tile of one height. It takes the panel a strip of columns at a time."""

    def __init__(
        self, b: Builder, rows: list[Value], x: ArrayValue, array: ArrayValue, out: ArrayValue
    ) -> None:
        """`rows` are addresses in `x`."""
        registers = Registers.of_cpu(x.is_bfloat16)
        self._b, self._rows, self._x, self._array, self._out = b, rows, x, array, out
        self._panel = panel_of(b, array, x)
        self._lanes, self._vectors = registers.lanes, _strip(registers, len(rows))
        self._columns = self._lanes * self._vectors
        self._floats = ir.VectorType(F32, self._lanes)
        kind = ir.VectorType(I32, self._lanes) if x.itemsize == 1 else self._floats
        places = product(range(len(rows)), range(self._vectors))
        self._sums = {place: cgutils.alloca_once(b, kind) for place in places}

    def emit(self, accumulate: Value, upcoming: Value, index: Value, count: Value) -> None:
        b, panel = self._b, self._panel
        if isinstance(panel, CodedPanel) and self._columns == PANEL:
            # A lone sweep through codes does best with the prefetch just ahead of it.
            lone = b.icmp_signed("==", count, I64(1))
            upcoming = b.select(lone, b.add(self._array.address, I64(_LEAD_BYTES)), upcoming)
        self._prefetch = Prefetch(b, panel, upcoming, index, count)
        with counted_loop(b, I64(PANEL // self._columns)) as strip:
            self._left = b.mul(strip, I64(self._columns))
            if self._array.itemsize > 1:
                self._plain(accumulate)
            else:
                self._scaled()

    def _scaled(self) -> None:
        for place in self._sums:
            self._b.store(self._floats(None), self._target(*place), align=4)
        with counted_loop(self._b, self._panel.blocks) as block:
            if isinstance(self._panel, CodedPanel):
                self._coded(self._panel, block)
            else:
                self._bytes(block)

    def _plain(self, accumulate: Value) -> None:
        b = self._b
        self._clear()
        with b.if_then(accumulate):
            for place, cell in self._sums.items():
                b.store(b.load(self._target(*place), align=4), cell)
        self._sweep(self._array.address, I64(0))
        for place, cell in self._sums.items():
            b.store(b.load(cell), self._target(*place), align=4)

    def _coded(self, panel: CodedPanel, block: Value) -> None:
        b = self._b
        address = b.add(self._array.address, b.mul(block, panel.block_bytes))
        self._clear()
        self._sweep(address, b.mul(block, panel.lines))
        self._prefetch.keep_pace(SCALE_BYTES * self._columns // PANEL)
        scales = [
            panel.scales(b, address, self._column(n), self._lanes) for n in range(self._vectors)
        ]
        for (row, vector), cell in self._sums.items():
            self._add_scaled(row, vector, b.load(cell), scales[vector])

    def _bytes(self, block: Value) -> None:
        b, lines = self._b, self._panel.lines
        header = b.mul(block, b.add(lines, I64(HEADER // 4)))
        for (row, _), cell in self._sums.items():
            b.store(self._input(row, header, I32), cell)
        offset = b.mul(b.mul(block, lines), I64(self._panel.line_bytes))
        self._sweep(b.add(self._array.address, offset), b.add(header, I64(HEADER // 4)))
        for (row, vector), cell in self._sums.items():
            if vector == 0:
                scale = self._input(row, b.add(header, I64(1)), F32)
            total = join_halves(b, b.load(cell)) if is_narrow(self._x) else b.load(cell)
            self._add_scaled(row, vector, b.sitofp(total, self._floats), scale)

    def _sweep(self, address: Value, first_line: Value) -> None:
        b, panel = self._b, self._panel
        start = b.add(address, panel.offset(b, self._left))
        line_size = self._columns * panel.column_bytes
        if is_narrow(self._x):  # so few lines that a loop would cost a tenth
            for line in range(panel.lines.constant):
                if line % panel.bands == 0:
                    self._keep_pace(panel.bands * line_size)
                self._add_line(start, I64(line), first_line)
        else:
            with counted_loop(b, panel.lines) as line:
                self._keep_pace(line_size)
                self._add_line(start, line, first_line)

    def _keep_pace(self, size: int) -> None:
        """Prefetches, except in a low tile: that reads several bands, and the CPU does better."""
        if self._panel.bands == 1 or len(self._rows) > _LOW_TILE:
            self._prefetch.keep_pace(size)

    def _add_line(self, start: Value, line: Value, first_line: Value) -> None:
        b, panel, dot = self._b, self._panel, DOTS[self._x.element]
        address = b.add(start, b.mul(line, I64(panel.line_bytes)))
        terms = panel.terms(b, address, self._lanes, self._vectors)
        for term, weights in enumerate(terms):
            word = b.add(b.mul(b.add(first_line, line), I64(len(terms))), I64(term))
            for (row, vector), cell in self._sums.items():
                if vector == 0:
                    inputs = self._input(row, word, weights[0].type.element)
                b.store(dot(b, weights[vector], inputs, b.load(cell)), cell)

    def _input(self, row: int, word: Value, kind: Value) -> Value:
        """One 32-bit word of a row, in every lane."""
        b = self._b
        place = pointer(b, self._rows[row], b.mul(word, I64(4)), kind)
        return broadcast(b, b.load(place, align=1), self._lanes)

    def _column(self, vector: int) -> Value:
        return self._b.add(self._left, I64(self._lanes * vector))

    def _target(self, row: int, vector: int) -> Value:
        b = self._b
        stride = self._out.strides[0] if self._array.itemsize > 1 else I64(4 * PANEL)
        start = b.add(self._out.address, b.mul(stride, I64(row)))
        return pointer(b, start, b.mul(self._column(vector), I64(4)), self._floats)

    def _clear(self) -> None:
        for cell in self._sums.values():
            self._b.store(self._floats(None), cell)

    def _add_scaled(self, row: int, vector: int, value: Value, scale: Value) -> None:
        b, target = self._b, self._target(row, vector)
        b.store(multiply_add(b, value, scale, b.load(target, align=4)), target, align=4)


@instruction(types.void)
def tile(
    b: Builder,
    x: ArrayValue,
    tokens: ArrayValue,
    panel: ArrayValue,
    out: ArrayValue,
    accumulate: Value,
    upcoming: Value,
    index: Value,
    count: Value,
) -> None:
    """Set `out` [rows, PANEL] to `x[tokens]` times `panel`, or with `accumulate` add to it.

    Only with a plain panel can it accumulate, or `out` have gaps between its rows. This is tile
    `index` of the `count` that use it. Between them they prefetch the next, at `upcoming`, unless
    they are low.
    """
    for height in range(1, TILE_ROWS + 1):
        with b.if_then(b.icmp_signed("==", tokens.shape[0], I64(height))):
            picks = (b.load(pointer(b, tokens.address, I64(4 * n), I32)) for n in range(height))
            rows = [b.add(x.address, b.mul(x.strides[0], b.zext(pick, I64))) for pick in picks]
            _Tile(b, rows, x, panel, out).emit(accumulate, upcoming, index, count)
