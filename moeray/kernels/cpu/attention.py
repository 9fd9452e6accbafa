"""Paged attention for any mix of prefill and decode, with a running softmax.

The softmax advances in spans that are aligned to absolute positions, and a masked position adds an
exact zero. A query's bits therefore do not depend on the chunk or block that it arrives in.
"""

import math

import numpy as np

from moeray.kernels.cpu.arrays import address_of
from moeray.kernels.cpu.calls import threaded
from moeray.kernels.cpu.kv_cache import keys_as_values
from moeray.kernels.cpu.panels import PANEL
from moeray.kernels.cpu.staging import clear_row, copy_row
from moeray.kernels.cpu.tile import TILE_ROWS, tile
from moeray.kernels.cpu.vectors import (
    LANES,
    exp,
    largest,
    load,
    maximum,
    only_lanes,
    splat,
    store,
    total,
)
from moeray.kernels.interface import PAGE_TOKENS
from moeray.kernels.jit import Array, cdiv, helper, split_range

QUERY_ROWS = 8 * TILE_ROWS  # of the heads that share a key head; they go through the cache together
SPAN_PAGES = 8
_IN_ORDER = np.arange(TILE_ROWS, dtype=np.int32)
_LOWEST = np.finfo(np.float32).min


@helper
def _multiply(x: Array, panel: Array, out: Array, accumulate: bool, upcoming: Array) -> None:
    """Multiplies all the rows of `x` by one panel, a tile at a time."""
    tiles = cdiv(len(x), TILE_ROWS)
    for number in range(tiles):
        low, high = split_range(len(x), number, tiles)
        rows = _IN_ORDER[: high - low]
        tile(x[low:], rows, panel, out[low:], accumulate, address_of(upcoming), number, tiles)


@helper
def _advance_softmax(
    scores: Array, first: int, end: int, scale: float, state: Array, probs: Array, sums: Array
) -> None:
    """Turn one query's `scores[first:end]` into unnormalised `probs`, which are zero elsewhere.

    `state` holds the highest score and the sum of `probs` so far, and `sums` the weighted values.
    Both are rescaled to the new highest score.
    """
    highest = splat(state[0])
    for start in range(0, len(scores), LANES):
        visible = only_lanes(load(scores, start) * scale, first - start, end - start)
        store(scores, start, visible)
        highest = maximum(visible, highest)
    top = largest(highest)
    added = splat(0.0)
    for start in range(0, len(scores), LANES):
        weights = exp(load(scores, start) - top)
        store(probs, start, weights)
        added += weights
    decay = np.float32(math.exp(state[0] - top))
    state[0], state[1] = top, state[1] * decay + total(added)
    for start in range(0, len(sums), LANES):
        store(sums, start, load(sums, start) * decay)


@helper
def _attend_block(
    queries: Array,
    positions: Array,
    window: int,
    scale: float,
    pages: Array,
    keys: Array,
    values: Array,
    latent: tuple[int, int, int],
    scores: Array,
    probs: Array,
    states: Array,
    sums: Array,
) -> None:
    """Advance `sums` and `states` for `queries`: a group of heads for each of `positions`.

    `keys` and `values` are those of one head, indexed by page.
    latent: this thread, and the start and width of the latent in a key, if there is one.
    """
    rows, per_word = len(queries), 4 // keys.itemsize
    group = rows // len(positions)
    end = positions[-1] + 1
    first_page = max(positions[0] + 1 - window, 0) // PAGE_TOKENS
    end_page = cdiv(end, PAGE_TOKENS)
    part, latent_start, latent_width = latent
    for span in range(first_page - first_page % SPAN_PAGES, end_page, SPAN_PAGES):
        low = max(span, first_page)
        used = pages[low : min(span + SPAN_PAGES, end_page)]
        origin = low * PAGE_TOKENS
        for index, page in enumerate(used):
            first_values = values[part if latent_width else used[0], 0]
            upcoming = keys[used[index + 1]] if index + 1 < len(used) else first_values
            _multiply(queries, keys[page], scores[:, index * PAGE_TOKENS :], False, upcoming)
        width = min(len(used) * PAGE_TOKENS, cdiv(end - origin, LANES) * LANES)
        for row in range(rows):
            seen = positions[row // group] + 1 - origin
            _advance_softmax(
                scores[row, :width], seen - window, seen, scale, states[row], probs[row], sums[row]
            )
        for index, page in enumerate(used):
            tokens = min(end - origin - index * PAGE_TOKENS, PAGE_TOKENS)
            panels = values[part if latent_width else page]
            keys_as_values(keys[page], latent_start, latent_width, tokens, panels)
            for panel in range(values.shape[1]):
                upcoming = keys[pages[min(span + SPAN_PAGES, end_page - 1)]]
                if index + 1 < len(used) and not latent_width:
                    upcoming = values[used[index + 1], panel]
                weights = probs[:rows, index * PAGE_TOKENS :]
                stored = panels[panel, : cdiv(tokens, per_word)]
                _multiply(weights, stored, sums[:, panel * PANEL :], True, upcoming)


@threaded
def paged_attention(
    part: int,
    parts: int,
    qkv: Array,
    starts: Array,
    positions: Array,
    pages: Array,
    heads: int,
    group: int,
    head_dim: int,
    is_latent: bool,
    window: int,
    scale: float,
    value_scale: float,
    sinks: Array,
    keys: Array,
    values: Array,
    out: Array,
    queries: Array,
    scores: Array,
    probs: Array,
    states: Array,
    sums: Array,
) -> None:
    """See `Backend.attention`. The last five are scratch, each [threads, query rows, _].

    group: how many heads go through the cache together. They share a key head.
    """
    v_head_dim = out.shape[1] // heads
    latent = part, head_dim - v_head_dim, v_head_dim if is_latent else 0
    block_tokens = queries.shape[1] // group
    task = 0
    for sequence in range(len(pages)):
        end = starts[sequence + 1]
        for first in range(0, heads, group):
            head = first * keys.shape[1] // heads
            for top in range(starts[sequence], end, block_tokens):
                task += 1
                if task % parts != part:
                    continue
                tokens = min(block_tokens, end - top)
                for row in range(tokens * group):
                    query = qkv[top + row // group, (first + row % group) * head_dim :]
                    copy_row(query[:head_dim], queries[part, row])
                    clear_row(sums[part, row])
                    # A sink is a score that came first, and has no value.
                    states[part, row, 0] = sinks[first + row % group] if len(sinks) else _LOWEST
                    states[part, row, 1] = len(sinks) > 0
                _attend_block(
                    queries[part, : tokens * group],
                    positions[top : top + tokens],
                    window,
                    scale,
                    pages[sequence],
                    keys[:, head],
                    values[:, head],
                    latent,
                    scores[part],
                    probs[part],
                    states[part],
                    sums[part],
                )
                for row in range(tokens * group):
                    column = (first + row % group) * v_head_dim
                    result = out[top + row // group, column : column + v_head_dim]
                    for start in range(0, v_head_dim, LANES):
                        mean = load(sums[part, row], start) / states[part, row, 1]
                        store(result, start, mean * value_scale)
