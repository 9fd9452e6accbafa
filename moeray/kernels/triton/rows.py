"""Kernels without a GEMM: the norms, grouping by expert and the weighted combine."""

import triton
import triton.language as tl

from moeray.kernels.triton.interpreter import put
from moeray.quant.int8 import INT8_BLOCK, INT8_MAX, INT8_MIN_SCALE, ROUNDER

_INT8_BLOCK, _INT8_MAX = tl.constexpr(INT8_BLOCK), tl.constexpr(INT8_MAX)
_INT8_STAGES = tl.constexpr(INT8_BLOCK.bit_length() - 1)
_ROUNDER = tl.constexpr(ROUNDER)
_MIN_SCALE = tl.constexpr(INT8_MIN_SCALE)
COMBINE_COLUMNS = 1024
_COLUMNS = tl.constexpr(COMBINE_COLUMNS)
_SPAN_BLOCK, _IDS_BLOCK = tl.constexpr(128), tl.constexpr(2048)


@triton.jit
def add_rms_norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    epsilon: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """See `Backend.add_rms_norm`. A program for each row."""
    columns = tl.arange(0, BLOCK)
    inside, places = columns < width, tl.program_id(0).to(tl.int64) * width + columns
    values = tl.load(residual + places, inside, 0) + tl.load(update + places, inside, 0) * scale
    factor = tl.rsqrt(tl.sum(values * values) / width + epsilon)
    tl.store(residual + places, values, inside)
    tl.store(out + places, values * factor * tl.load(weight + columns, inside, 0), inside)


@triton.jit
def norm_spans(
    x: tl.tensor, spans: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, stride: tl.tensor
) -> None:
    """See `Backend.norm_spans`. The grid is rows by spans."""
    row = x + tl.program_id(0).to(tl.int64) * stride
    start = tl.load(spans + 2 * tl.program_id(1))
    end = start + tl.load(spans + 2 * tl.program_id(1) + 1)
    squares = tl.zeros((_SPAN_BLOCK,), tl.float32)
    for first in range(start, end, _SPAN_BLOCK):
        columns = first + tl.arange(0, _SPAN_BLOCK)
        values = tl.load(row + columns, columns < end, 0)
        squares += values * values
    factor = tl.rsqrt(tl.sum(squares) / (end - start) + epsilon)
    for first in range(start, end, _SPAN_BLOCK):
        columns = first + tl.arange(0, _SPAN_BLOCK)
        inside = columns < end
        values = tl.load(row + columns, inside, 0) * factor * tl.load(weight + columns, inside, 0)
        tl.store(row + columns, values, inside)


@triton.jit(do_not_specialize=["count"])
def group_by_expert(
    topk_ids: tl.tensor,
    sizes: tl.tensor,
    tokens: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    """Sort `count` assignments into a group for every expert, which may be empty.

    `sizes` and `tokens` are as in `Groups`, and `rows` as in `Grouping`. A program for each expert.
    """
    expert = tl.program_id(0)
    before = tl.zeros((_IDS_BLOCK,), tl.int32)
    for first in range(0, count, _IDS_BLOCK):
        numbers = first + tl.arange(0, _IDS_BLOCK)
        before += (tl.load(topk_ids + numbers, numbers < count, expert) < expert).to(tl.int32)
    start = tl.sum(before)
    end = start
    for first in range(0, count, _IDS_BLOCK):
        numbers = first + tl.arange(0, _IDS_BLOCK)
        own = tl.load(topk_ids + numbers, numbers < count, -1) == expert
        places = end + tl.cumsum(own.to(tl.int32), 0) - 1
        tl.store(rows + numbers, places, own)
        tl.store(tokens + places, numbers // TOP_K, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(sizes + 2 * expert, expert)
    tl.store(sizes + 2 * expert + 1, end - start)


@triton.jit
def weighted_sum(
    outputs: tl.tensor,
    rows: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    TOP_K: tl.constexpr,
) -> None:
    """See `Backend.combine`. The grid is tokens by runs of COMBINE_COLUMNS."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    sums = tl.zeros((_COLUMNS,), tl.float32)
    for rank in tl.static_range(TOP_K):
        row = tl.load(rows + token * TOP_K + rank).to(tl.int64)
        values = tl.load(outputs + row * width + columns, columns < width, 0)
        sums += values.to(tl.float32) * tl.load(weights + token * TOP_K + rank)
    put(out + token * width + columns, sums, columns < width)


@triton.jit
def quantise_rows(
    x: tl.tensor,
    signs: tl.tensor,
    qx: tl.tensor,
    scales: tl.tensor,
    width: tl.tensor,
    BLOCKS: tl.constexpr,
) -> None:
    """Rotate a row and round it to int8, as `moeray.quant.int8` describes."""
    row, padded = tl.program_id(0).to(tl.int64), tl.cdiv(width, _INT8_BLOCK) * _INT8_BLOCK
    within = tl.arange(0, _INT8_BLOCK)[None, :]
    columns = tl.arange(0, BLOCKS)[:, None] * _INT8_BLOCK + within
    values = tl.load(x + row * width + columns, columns < width, 0).to(tl.float32)
    values *= tl.load(signs + within)
    for _ in tl.static_range(_INT8_STAGES):
        even, odd = tl.split(values.reshape(BLOCKS, _INT8_BLOCK // 2, 2))
        values = tl.join(even + odd, even - odd).permute(0, 2, 1).reshape(BLOCKS, _INT8_BLOCK)
    scale = tl.maximum(tl.max(tl.abs(values)) / _INT8_MAX, _MIN_SCALE)
    scale += tl.sum(values * 0)  # which keeps a NaN
    bits = (values * (1 / scale) + _ROUNDER).to(tl.int32, bitcast=True)
    tl.store(qx + row * padded + columns, bits.to(tl.int8), columns < padded)
    tl.store(scales + row, scale)
