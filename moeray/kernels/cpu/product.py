"""Products of groups of rows with packed matrices. A linear layer is a single group."""

from typing import Any

from moeray.kernels.cpu.arrays import array_at
from moeray.kernels.cpu.calls import threaded
from moeray.kernels.cpu.int8 import stage_row
from moeray.kernels.cpu.panels import PANEL, boost_for
from moeray.kernels.cpu.tile import TILE_ROWS, tile
from moeray.kernels.cpu.vectors import LANES, at_most, exp, load, store
from moeray.kernels.jit import Array, helper, kernel, pieces, share

BLOCK_ROWS = 256  # rows that a thread keeps in its cache while the weights stream past
GATED_COLUMNS = PANEL // 2  # a gated panel holds this many gate columns, then as many up columns
RELU, GELU = 0, 1
_READ_COST = 8  # reading a panel from memory takes about as long as multiplying this many rows


@kernel
def pack_words(words: Array, panels: Array, places: Array) -> None:
    """Deal `words` [outputs, lines] into `places` of `panels` [panels, blocks, lines, PANEL]."""
    lines = panels.shape[2]
    for start in range(0, len(words), len(places)):
        source, panel = words[start : start + len(places)], panels[start // len(places)]
        for line in range(words.shape[1]):
            target = panel[line // lines, line % lines]
            for column in range(len(source)):
                target[places[column]] = source[column, line]


@helper
def copy_row(source: Array, target: Array, factor: float = 1.0) -> None:
    """Convert `source` to the type of `target`, and fill what is left of `target` with zeros."""
    for start in range(0, len(target), LANES):
        store(target, start, load(source, start) * factor)


@helper
def _gelu_shortfall(size: Any) -> Any:
    """ReLU less GELU, from |x|. erfc is formula 7.1.26 of Abramowitz and Stegun, within 2e-7."""
    divisor = size * (0.3275911 * 0.5**0.5) + 1.0
    series = size * 0.5 * 1.061405429
    for coefficient in -1.453152027, 1.421413741, -0.284496736, 0.254829592:
        series = series / divisor + size * (0.5 * coefficient)
    return series / divisor * exp(size * size * -0.5)


@helper
def _finish(
    sums: Array, panel: int, scales: Array, bias: Array, activation: Array, out: Array
) -> None:
    """Write one row's `sums` [PANEL] to its columns of `out` [outputs]."""
    if len(scales):
        for lane in range(0, PANEL, LANES):
            store(sums, lane, load(sums, lane) * load(scales, panel * PANEL + lane))
    if len(bias):
        for lane in range(0, PANEL, LANES):
            store(sums, lane, load(sums, lane) + load(bias, panel * PANEL + lane))
    if len(activation) > 1:
        slope, limit, offset = activation[0], activation[1], activation[2]
        for lane in range(0, GATED_COLUMNS, LANES):
            gate = at_most(load(sums, lane), limit)
            up = at_most(at_most(load(sums, GATED_COLUMNS + lane) * -1.0, limit) * -1.0, limit)
            value = gate / (exp(gate * -slope) + 1.0) * (up + offset)
            store(out, panel * GATED_COLUMNS + lane, value)
    else:
        for lane in range(0, PANEL, LANES):
            value = load(sums, lane)
            if len(activation):
                below = at_most(value, 0.0)
                value = value - below
                if activation[0] == GELU:
                    value = value - _gelu_shortfall(value - below)
            store(out, panel * PANEL + lane, value)


@threaded
def grouped_product(
    part: int,
    parts: int,
    x: Array,
    tokens: Array,
    groups: Array,
    addresses: Array,
    example: Array,
    bias: Array,
    activation: Array,
    out: Array,
    staging: Array,
    sums: Array,
    scales: Array,
    rotated: Array | None,
) -> None:
    """Set `out[i]` to `x[tokens[i]]` times the matrix of the group that `i` is in.

    groups: [groups, 2], an index into `addresses` and a number of consecutive rows of `out`.
    addresses: where the matrices lie. Each is like `example`, and is followed by one like `bias`.
    activation: see `Matrix`.
    staging: [threads, BLOCK_ROWS, padded inputs or more]. Its type chooses the arithmetic.
    sums: [threads, TILE_ROWS, PANEL].
    scales: in int8, like those that follow each bias.
    rotated: in int8, scratch [threads, padded inputs]. With None, Numba leaves out that code.
    """
    panels = len(example)
    panel_bytes = example.strides[0]
    blocks = 0
    for group in groups:
        blocks += pieces(group[1], BLOCK_ROWS)
    # Lay the panels of every block of rows end to end by cost, and take an equal stretch.
    begin, end = share(panels * (len(out) + blocks * _READ_COST), part, parts)

    row = spent = 0
    for index in range(len(groups)):
        size = groups[index, 1]
        address = addresses[groups[index, 0]]
        matrix = array_at(address, example)
        offsets = array_at(address + panels * panel_bytes, bias)
        factors = array_at(address + panels * panel_bytes + bias.nbytes, scales)
        following = addresses[groups[min(index + 1, len(groups) - 1), 0]]
        blocks = pieces(size, BLOCK_ROWS)
        for block in range(blocks):
            top, bottom = share(size, block, blocks)
            height, cost = bottom - top, bottom - top + _READ_COST
            first = pieces(max(begin - spent, 0), cost)
            last = min(pieces(max(end - spent, 0), cost), panels)
            if first < last:
                for offset in range(height):
                    source, staged = x[tokens[row + offset]], staging[part, offset]
                    if rotated is None:
                        copy_row(source, staged, boost_for(example))
                    else:
                        stage_row(source, rotated[part], staged)
            tiles = pieces(height, TILE_ROWS)
            for panel in range(first, last):
                upcoming = address + (panel + 1) * panel_bytes if panel + 1 < panels else following
                if (
                    spent + (panel + 1) * cost >= end
                ):  # what follows is another thread's, or nothing
                    upcoming = address + panel * panel_bytes
                for number in range(tiles):
                    low, high = share(height, number, tiles)
                    rows = staging[part, low:high]
                    tile(rows, matrix[panel], sums[part], False, upcoming, number, tiles)
                    for offset in range(low, high):
                        own = sums[part, offset - low]
                        _finish(own, panel, factors, offsets, activation, out[row + offset])
            row += height
            spent += panels * cost
