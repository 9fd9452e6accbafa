"""Runs the CPU's kernels: it has their threads, scratch memory and replays, and stages GEMMs."""

from collections.abc import Hashable
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from moeray.kernels.cpu.arrays import zeros
from moeray.kernels.cpu.calls import Calls
from moeray.kernels.cpu.grouped_gemm import grouped_gemm
from moeray.kernels.cpu.int8 import staged_bytes
from moeray.kernels.cpu.matrices import Matrix
from moeray.kernels.cpu.panels import CODED_INPUTS, PANEL
from moeray.kernels.cpu.staging import stage
from moeray.kernels.cpu.tile import TILE_ROWS
from moeray.kernels.cpu.vectors import LANES
from moeray.kernels.interface import Groups
from moeray.kernels.jit import Array
from moeray.kernels.replays import Replays
from moeray.quant.int8 import int8_width

_MAX_REPLAYS = 4096  # of about 8 KiB each
_ROWS_PER_THREAD = 16  # with fewer, waking a thread for a light kernel costs more than it saves
_STAGING_COST = 4  # of a row, against that of a light kernel


class Runner:
    """The threads, scratch buffers and replays of one CPU back end."""

    def __init__(self, threads: int, vnni: bool) -> None:
        self.threads = threads
        self.calls = Calls()
        self.replays = Replays(self.calls.capture, _MAX_REPLAYS)
        self._vnni = vnni
        self._sums = zeros((threads, TILE_ROWS, PANEL), np.float32)
        self._buffers: dict[object, Array] = {}

    def threads_for(self, rows: int) -> int:
        """How many threads a light kernel should use for `rows`."""
        return min(self.threads, 1 + rows // _ROWS_PER_THREAD)

    def scratch(self, name: Hashable, rows: int, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """A reused buffer [rows, *shape]."""
        buffer = self._buffers.get((name, shape, dtype))
        if buffer is None or len(buffer) < rows:
            room = 1 << rows.bit_length()  # what is never written takes no memory
            buffer = self._buffers[name, shape, dtype] = zeros((room, *shape), dtype)
            self.replays.clear()
        return buffer[:rows]

    def gemm(
        self, threads: int, x: Array, groups: Groups, matrix: Matrix, operand: DTypeLike, out: Array
    ) -> None:
        """See `grouped_gemm`. Unless `matrix` is int8, the rows are staged as `operand`."""
        width, rotated = padded(x.shape[1], CODED_INPUTS if matrix.format.code else LANES), None
        if matrix.format.int8_inputs:
            rotated = self.scratch("rotated", threads, (int8_width(x.shape[1]),), np.float32)
            width = staged_bytes(rotated.shape[1], self._vnni)
            operand = np.int8 if self._vnni else np.uint8
        # The extra cache lines keep a tile's rows out of each other's cache sets.
        staged = self.scratch("staged", len(x), (width + 2 * LANES,), operand)
        done = self.scratch("done", len(x), (), np.bool_)
        stagers = min(threads, self.threads_for(_STAGING_COST * len(x)))
        self.calls.run(stage, stagers, x, groups.tokens, matrix.example, staged, done, rotated)
        self.calls.run(
            grouped_gemm,
            threads,
            staged,
            groups.tokens,
            groups.sizes,
            matrix.addresses,
            matrix.example,
            matrix.bias,
            matrix.activation,
            out,
            self._sums,
            matrix.scales,
        )


def padded(width: int, multiple: int = LANES) -> int:
    return width + -width % multiple


@lru_cache(maxsize=64)
def one_group(rows: int) -> Groups:
    """The groups of a linear layer: all rows, in order, go to matrix 0."""
    return Groups(np.array([[0, rows]], np.int32), np.arange(rows, dtype=np.int32))


@lru_cache(maxsize=64)
def by_head(rows: int, heads: int) -> Groups:
    """The groups that send each head's part of every row to that head's matrix."""
    sizes = np.array([[head, rows] for head in range(heads)], np.int32)
    return Groups(sizes, np.arange(rows * heads, dtype=np.int32).reshape(rows, heads).T.ravel())
