"""Kernels that treat each token's row on its own: copies, norms and the weighted combine."""

import math

import numpy as np

from moeray.kernels.cpu.arrays import address_of, array_at
from moeray.kernels.cpu.calls import threaded
from moeray.kernels.cpu.staging import clear_row, copy_row
from moeray.kernels.cpu.vectors import LANES, load, splat, store, total
from moeray.kernels.jit import Array, helper, kernel, split_range


@helper
def _normalise(values: Array, weight: Array, epsilon: float, out: Array) -> None:
    squares = splat(0.0)
    for start in range(0, len(values), LANES):
        squares += load(values, start) * load(values, start)
    factor = 1.0 / math.sqrt(total(squares) / len(values) + epsilon)
    for start in range(0, len(values), LANES):
        store(out, start, load(values, start) * factor * load(weight, start))


@threaded
def add_rms_norm(
    part: int,
    parts: int,
    residual: Array,
    update: Array,
    scale: float,
    weight: Array,
    epsilon: float,
    out: Array,
) -> None:
    """See `Backend.add_rms_norm`."""
    first, end = split_range(len(residual), part, parts)
    for row in range(first, end):
        for start in range(0, len(weight), LANES):
            value = load(residual[row], start) + load(update[row], start) * scale
            store(residual[row], start, value)
        _normalise(residual[row], weight, epsilon, out[row])


@threaded
def norm_spans(
    part: int, parts: int, x: Array, spans: Array, weight: Array, epsilon: float
) -> None:
    """See `Backend.norm_spans`."""
    first, end = split_range(len(x), part, parts)
    for row in range(first, end):
        for span in spans:
            values = x[row, span[0] : span[0] + span[1]]
            _normalise(values, weight[span[0] :], epsilon, values)


@threaded
def place_blocks(part: int, parts: int, blocks: Array, out: Array, column: int) -> None:
    """Set `blocks` [blocks * rows, width] side by side in `out` [rows, _], from `column` on."""
    width = blocks.shape[1]
    first, end = split_range(len(blocks), part, parts)
    for index in range(first, end):
        block, row = divmod(index, len(out))
        copy_row(blocks[index], out[row, column + block * width :][:width])


@kernel
def embed(tokens: Array, table: Array, scale: float, residual: Array, update: Array) -> None:
    """See `Backend.embed`."""
    for row, token in enumerate(tokens):
        copy_row(table[token], residual[row], scale)
        clear_row(update[row])


@kernel
def convert(source: Array, target: Array) -> None:
    for row in range(len(source)):
        copy_row(source[row], target[row])


@kernel
def locate(rows: Array, sources: Array, index: int) -> None:
    """Note the address and the number of `rows`. Python takes far longer to get an address."""
    sources[index, 0], sources[index, 1] = address_of(rows), len(rows)


@threaded
def weighted_sum(
    part: int, parts: int, sources: Array, example: Array, rows: Array, weights: Array, out: Array
) -> None:
    """See `Backend.combine`.

    sources: [_, 2], the address and the number of rows of each part. `example` is like such a row.
    """
    width = out.shape[1]
    first, end = split_range(len(out), part, parts)
    for token in range(first, end):
        for rank in range(rows.shape[1]):
            source, row = 0, np.int64(rows[token, rank])
            while row >= sources[source, 1]:
                row -= sources[source, 1]
                source += 1
            output = array_at(sources[source, 0] + row * example.nbytes, example)
            weight = weights[token, rank]
            for start in range(0, width, LANES):
                so_far = load(out[token], start) if rank else splat(0.0)
                store(out[token], start, so_far + load(output, start) * weight)
