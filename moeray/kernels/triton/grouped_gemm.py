"""The one GEMM: for linear layers, heads, and experts with their gather and activation.

Weights are the left operand, so the number of rows changes only the width of the tensor cores'
instruction and never its kind. Each output is one chain of additions along the inputs.
"""

import triton
import triton.language as tl

from moeray.kernels.slots import ALIGNMENT
from moeray.kernels.triton.interpreter import dot, put, rounded

_ALIGNMENT = tl.constexpr(ALIGNMENT)


@triton.jit
def _moved(pointer: tl.tensor, distance: tl.tensor) -> tl.tensor:
    """Advances `pointer` by `distance` ALIGNMENTs, so the compiler knows it can load vectors."""
    return pointer + distance * (8 * _ALIGNMENT // pointer.dtype.element_ty.primitive_bitwidth)


@triton.jit
def _load_rows(
    starts: tl.tensor, first: tl.tensor, end: tl.tensor, COUNT: tl.constexpr, EVEN: tl.constexpr
) -> tl.tensor:
    """COUNT elements of each row from `first` on, with zeros past `end`."""
    along = first + tl.arange(0, COUNT)[None, :]
    if EVEN:
        values = tl.load(starts[:, None] + along)
    else:
        values = tl.load(starts[:, None] + along, along < end, 0)
    return values


@triton.jit
def _decode(
    codes: tl.tensor, SHIFT: tl.constexpr, GAP: tl.constexpr, MASK: tl.constexpr
) -> tl.tensor:
    """See `small_floats.Carrier`. Triton has no e4m3 type before sm_89, and no e2m1."""
    bits = (codes.to(tl.int16) << SHIFT >> GAP) & MASK
    return bits.to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _load_weights(
    values: tl.tensor,
    scales: tl.tensor,
    distance: tl.tensor,
    columns: tl.tensor,
    first: tl.tensor,
    inputs: tl.tensor,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK: tl.constexpr,
    GAP: tl.constexpr,
    MASK: tl.constexpr,
    FACTOR: tl.constexpr,
) -> tl.tensor:
    """Loads and decodes [columns, DEPTH] of the matrix at `distance`."""
    values = _moved(values, distance)
    if SCALES is None:
        weights = _load_rows(values + columns * inputs, first, inputs, DEPTH, EVEN)
    elif SCALES == "tile":  # of 8-bit codes
        codes = _load_rows(values + columns * inputs, first, inputs, DEPTH, EVEN)
        block = columns // BLOCK * tl.cdiv(inputs, BLOCK) + first // BLOCK
        scale = tl.load(_moved(scales, distance) + block) * FACTOR
        weights = _decode(codes, 8, GAP, MASK) * scale[:, None]
    else:  # "e8m0", of 4-bit codes
        BLOCKS: tl.constexpr = DEPTH // BLOCK
        BYTES: tl.constexpr = BLOCK // 2
        block, blocks = first // BLOCK, inputs // BLOCK
        starts = values + columns * blocks * BYTES
        codes = _load_rows(starts, block * BYTES, blocks * BYTES, DEPTH // 2, EVEN)
        powers = _load_rows(
            _moved(scales, distance) + columns * blocks, block, blocks, BLOCKS, EVEN
        )
        scale = (powers.to(tl.int32) << 23).to(tl.float32, bitcast=True) * FACTOR
        pairs = tl.join(_decode(codes, 12, GAP, MASK), _decode(codes, 8, GAP, MASK))
        scaled = pairs.reshape(columns.shape[0], BLOCKS, BLOCK) * scale[:, :, None]
        weights = scaled.reshape(columns.shape[0], DEPTH)
    return weights


@triton.jit(do_not_specialize=["rows", "groups", "up_distance"])
def grouped_gemm(
    x: tl.tensor,
    x_scales: tl.tensor,
    tokens: tl.tensor,
    sizes: tl.tensor,
    distances: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    rows: tl.tensor,
    groups: tl.tensor,
    inputs: tl.tensor,
    outputs: tl.tensor,
    out_stride: tl.tensor,
    up_distance: tl.tensor,
    slope: tl.tensor,
    limit: tl.tensor,
    offset: tl.tensor,
    OPERAND: tl.constexpr,
    ACTIVATION: tl.constexpr,
    GROUPS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    EVEN: tl.constexpr,
    SCALES: tl.constexpr,
    BLOCK: tl.constexpr,
    GAP: tl.constexpr,
    MASK: tl.constexpr,
    FACTOR: tl.constexpr,
) -> None:
    """Set `out[i]` to `x[tokens[i]]` times the matrix of the group that `i` is in.

    A program makes HEIGHT rows of WIDTH outputs, for the head on the grid's second axis.

    x_scales: the scale of each row of an int8 `x`, or None.
    tokens: None for the rows in order.
    sizes: [groups, 2] as in `Groups`, or None for one group of `rows`. GROUPS is at least `groups`.
    distances: from `values`, `scales` and `bias` to each expert's own.
    up_distance: from a gate matrix to its up matrix.
    SCALES, BLOCK, GAP, MASK, FACTOR: the format's `Code` and its `Carrier`, or None without one.
    """
    GATED: tl.constexpr = ACTIVATION == "swiglu"
    program, head = tl.program_id(0), tl.program_id(1).to(tl.int64)
    first_row, distance = 0, 0
    if sizes is not None:
        numbers = tl.arange(0, GROUPS)
        counts = tl.load(sizes + 2 * numbers + 1, numbers < groups, 0)
        programs = tl.cdiv(counts, HEIGHT) * tl.cdiv(outputs, WIDTH)
        earlier = tl.cumsum(programs, 0) <= program
        group = tl.sum(earlier.to(tl.int32))
        if group >= groups:
            return
        program -= tl.sum(tl.where(earlier, programs, 0))
        first_row = tl.sum(tl.where(earlier, counts, 0))
        rows = tl.load(sizes + 2 * group + 1)
        distance = tl.load(distances + tl.load(sizes + 2 * group))

    # Neighbouring programs read the same weights, so that memory delivers them only once.
    tiles = tl.cdiv(rows, HEIGHT)
    own_rows = program % tiles * HEIGHT + tl.arange(0, HEIGHT)
    own_columns = program // tiles * WIDTH + tl.arange(0, WIDTH)
    # Past the edges it repeats the last row or column, which spares the loop its masks.
    sources = first_row + tl.minimum(own_rows, rows - 1)
    if tokens is not None:
        sources = tl.load(tokens + sources)
    starts = x + (sources.to(tl.int64) * tl.num_programs(1) + head) * inputs
    columns = head * outputs + tl.minimum(own_columns, outputs - 1)

    sums = tl.zeros((WIDTH, HEIGHT), tl.float32 if x_scales is None else tl.int32)
    ups = tl.zeros_like(sums)
    for first in range(0, inputs, DEPTH):
        right = rounded(_load_rows(starts, first, inputs, DEPTH, EVEN), OPERAND).T
        left = _load_weights(
            values,
            scales,
            distance,
            columns,
            first,
            inputs,
            DEPTH,
            EVEN,
            SCALES,
            BLOCK,
            GAP,
            MASK,
            FACTOR,
        )
        sums = dot(rounded(left, OPERAND), right, sums)
        if GATED:
            left = _load_weights(
                values,
                scales,
                distance + up_distance,
                columns,
                first,
                inputs,
                DEPTH,
                EVEN,
                SCALES,
                BLOCK,
                GAP,
                MASK,
                FACTOR,
            )
            ups = dot(rounded(left, OPERAND), right, ups)

    if x_scales is not None:
        x_scale = tl.load(x_scales + sources)[None, :]
        sums = sums.to(tl.float32) * tl.load(_moved(scales, distance) + columns)[:, None] * x_scale
        if GATED:
            scale = tl.load(_moved(scales, distance + up_distance) + columns)[:, None]
            ups = ups.to(tl.float32) * scale * x_scale
    if bias is not None:
        sums += tl.load(_moved(bias, distance) + columns)[:, None]
        if GATED:
            ups += tl.load(_moved(bias, distance + up_distance) + columns)[:, None]
    if GATED:
        gates = tl.where(sums > limit, limit, sums)
        ups = tl.where(ups > limit, limit, tl.where(ups < -limit, -limit, ups))
        sums = gates / (1 + tl.exp(-slope * gates)) * (ups + offset)
    elif ACTIVATION == "relu":
        sums = tl.where(sums < 0, 0, sums)
    elif ACTIVATION == "gelu":
        sums *= 0.5 + 0.5 * tl.erf(sums * 0.7071067811865476)
    targets = out + (first_row + own_rows).to(tl.int64)[:, None] * out_stride + head * outputs
    put(targets + own_columns, sums.T, (own_rows < rows)[:, None] & (own_columns < outputs))
