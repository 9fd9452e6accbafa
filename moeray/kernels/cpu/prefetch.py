"""Asks for a tile's next panel while it works, so that reading overlaps arithmetic."""

from llvmlite import ir
from numba import types
from numba.core import cgutils

from moeray.kernels.cpu.codegen import (
    I8,
    I32,
    I64,
    ArrayValue,
    Builder,
    Value,
    call,
    counted_loop,
    instruction,
    pointer,
)
from moeray.kernels.cpu.panels import CodedPanel, WordPanel

CACHE_LINE = 64


class Prefetch:
    """An emitter of prefetches for the next panel, which is like `panel` and lies at `address`.

    It covers part `index` of `count` of each band.
    """

    def __init__(
        self, b: Builder, panel: WordPanel | CodedPanel, address: Value, index: Value, count: Value
    ) -> None:
        self._b, self._count = b, count
        self._bands = [b.mul(panel.band_stride, I64(band)) for band in range(panel.bands)]
        start = b.add(address, b.udiv(b.mul(panel.band_bytes, index), count))
        self._ahead = cgutils.alloca_once_value(b, start)

    def keep_pace(self, size: int) -> None:
        """Prefetches as much as matches the tile's reading of `size` bytes."""
        b, each = self._b, size // len(self._bands)
        stride = b.udiv(b.add(self._count, I64(min(each, CACHE_LINE) - 1)), self._count)
        for _ in range(max(1, each // CACHE_LINE)):
            for band in self._bands:
                _prefetch(b, b.load(self._ahead), band)
            b.store(b.add(b.load(self._ahead), stride), self._ahead)


@instruction(types.void)
def prefetch_run(b: Builder, row: ArrayValue, start: Value, count: Value) -> None:
    """Ask for `row[start : start + count]`."""
    first = b.add(row.address, b.mul(start, I64(row.itemsize)))
    with counted_loop(b, b.udiv(count, I64(CACHE_LINE // row.itemsize))) as line:
        _prefetch(b, first, b.mul(line, I64(CACHE_LINE)))


def _prefetch(b: Builder, address: Value, offset: Value) -> None:
    """Prefetches one line into the L2 cache."""
    wanted = pointer(b, address, offset, I8)
    call(b, "llvm.prefetch.p0", ir.VoidType(), wanted, I32(0), I32(2), I32(1))
