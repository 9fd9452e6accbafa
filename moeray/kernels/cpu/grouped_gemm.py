"""The grouped GEMM: each group of rows times its own matrix. A linear layer is one group."""

from typing import Any

from moeray.kernels.cpu.arrays import array_at
from moeray.kernels.cpu.calls import threaded
from moeray.kernels.cpu.panels import PANEL
from moeray.kernels.cpu.prefetch import prefetch_run
from moeray.kernels.cpu.tile import TILE_ROWS, tile
from moeray.kernels.cpu.vectors import LANES, at_most, exp, load, splat, store
from moeray.kernels.grouping import READ_COST
from moeray.kernels.jit import Array, cdiv, helper, split_range

BLOCK_ROWS = 256  # rows that a thread keeps in its cache while the weights stream past
GATED_COLUMNS = PANEL // 2  # a gated panel holds this many gate columns, then as many up columns
RELU, GELU = 0, 1


@helper
def _gelu_shortfall(size: Any) -> Any:
    """ReLU less GELU, from |x|. erfc is formula 7.1.26 of Abramowitz and Stegun, within 2e-7."""
    divisor = size * (0.3275911 * 0.5**0.5) + 1.0
    series = size * 0.5 * 1.061405429
    for coefficient in -1.453152027, 1.421413741, -0.284496736, 0.254829592:
        series = series / divisor + size * (0.5 * coefficient)
    return series / divisor * exp(size * size * -0.5)


@helper
def _load_or(values: Array, start: int, usual: float) -> Any:
    return load(values, start) if len(values) else splat(usual)


@helper
def _epilogue(
    sums: Array, panel: int, scales: Array, bias: Array, activation: Array, out: Array
) -> None:
    """Scales a tile's `sums` [rows, PANEL], adds the bias, activates and stores."""
    gated = len(activation) > 1
    columns = GATED_COLUMNS if gated else PANEL
    for lane in range(0, columns, LANES):
        place, column = panel * PANEL + lane, panel * columns + lane
        scale, shift = _load_or(scales, place, 1.0), _load_or(bias, place, 0.0)
        if gated:
            slope, limit, offset = activation[0], activation[1], activation[2]
            up_scale = _load_or(scales, place + columns, 1.0)
            up_shift = _load_or(bias, place + columns, 0.0)
            for row in range(len(out)):
                gate = at_most(load(sums[row], lane) * scale + shift, limit)
                up = load(sums[row], lane + columns) * up_scale + up_shift
                up = at_most(at_most(up * -1.0, limit) * -1.0, limit)
                store(out[row], column, gate / (exp(gate * -slope) + 1.0) * (up + offset))
        else:
            for row in range(len(out)):
                value = load(sums[row], lane) * scale + shift
                if len(activation):
                    below = at_most(value, 0.0)
                    value = value - below
                    if activation[0] == GELU:
                        value = value - _gelu_shortfall(value - below)
                store(out[row], column, value)


@threaded
def grouped_gemm(
    part: int,
    parts: int,
    staged: Array,
    tokens: Array,
    groups: Array,
    addresses: Array,
    example: Array,
    bias: Array,
    activation: Array,
    out: Array,
    sums: Array,
    scales: Array,
) -> None:
    """Set `out[i]` to `staged[tokens[i]]` times the matrix of the group that `i` is in.

    groups: [groups, 2], an index into `addresses` and a number of consecutive rows of `out`.
    addresses: where the matrices lie. Each is like `example`, and is followed by one like `bias`.
    activation: see `Matrix`.
    sums: [threads, TILE_ROWS, PANEL].
    scales: in int8, like those that follow each bias.
    """
    panels, panel_bytes = example.shape[1], example.strides[1]
    columns = GATED_COLUMNS if len(activation) > 1 else PANEL
    blocks = 0
    for group in groups:
        blocks += cdiv(group[1], BLOCK_ROWS)
    # Lay the panels of every block of rows end to end by cost, and take an equal stretch.
    begin, end = split_range(panels * (len(out) + blocks * READ_COST), part, parts)

    row = spent = 0
    for index in range(len(groups)):
        size = groups[index, 1]
        address = addresses[groups[index, 0]]
        matrix = array_at(address, example)
        offsets = array_at(address + example.nbytes, bias)
        factors = array_at(address + example.nbytes + bias.nbytes, scales)
        following = addresses[groups[min(index + 1, len(groups) - 1), 0]]
        blocks = cdiv(size, BLOCK_ROWS)
        for block in range(blocks):
            top, bottom = split_range(size, block, blocks)
            height, cost = bottom - top, bottom - top + READ_COST
            first = cdiv(max(begin - spent, 0), cost)
            last = min(cdiv(max(end - spent, 0), cost), panels)
            tiles = cdiv(height, TILE_ROWS)
            for panel in range(first, last):
                upcoming = address + (panel + 1) * panel_bytes if panel + 1 < panels else following
                if spent + (panel + 1) * cost >= end:  # what follows is not this thread's
                    upcoming = address + panel * panel_bytes
                for number in range(tiles):
                    low, high = split_range(height, number, tiles)
                    rows, results = tokens[row + low : row + high], out[row + low : row + high]
                    for result in results:  # or storing them would hold up the next tile's stores
                        prefetch_run(result, panel * columns, columns)
                    tile(staged, rows, matrix[:, panel], sums[part], False, upcoming, number, tiles)
                    _epilogue(sums[part], panel, factors, offsets, activation, results)
            row += height
            spent += panels * cost
