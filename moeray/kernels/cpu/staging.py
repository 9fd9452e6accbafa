"""Turns rows into what the tile multiplies, once for all the matrices that they are to meet."""

from moeray.kernels.cpu.calls import threaded
from moeray.kernels.cpu.int8 import stage_row
from moeray.kernels.cpu.panels import boost_for
from moeray.kernels.cpu.vectors import LANES, load, store
from moeray.kernels.jit import Array, helper, split_range


@helper
def copy_row(source: Array, target: Array, factor: float = 1.0) -> None:
    """Convert `source` to the type of `target`, and fill what is left of `target` with zeros."""
    for start in range(0, len(target), LANES):
        store(target, start, load(source, start) * factor)


@helper
def clear_row(row: Array) -> None:
    copy_row(row[:0], row)


@threaded
def stage(
    part: int,
    parts: int,
    x: Array,
    tokens: Array,
    example: Array,
    staged: Array,
    done: Array,
    rotated: Array | None,
) -> None:
    """Fill `staged[tokens]` from `x[tokens]`, for a matrix like `example`.

    staged: [rows, padded inputs or more]. Its type chooses the arithmetic.
    done: scratch [rows].
    rotated: in int8, scratch [threads, padded inputs]. With None, Numba leaves out that code.
    """
    first, end = split_range(len(x), part, parts)
    for row in range(first, end):
        done[row] = False
    for row in tokens:
        if first <= row < end and not done[row]:
            done[row] = True
            if rotated is None:
                copy_row(x[row], staged[row], boost_for(example))
            else:
                stage_row(x[row], rotated[part], staged[row])
