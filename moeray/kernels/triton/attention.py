"""RoPE with the cache write, and paged attention for any mix of prefill and decode.

The softmax advances in spans that are aligned to absolute positions, a masked position adds an
exact zero, and a layer has one shape of tile. A query's bits therefore do not depend on its chunk.
"""

import numpy as np
import triton
import triton.language as tl

from moeray.kernels.interface import PAGE_TOKENS, AttentionMetadata, Indices
from moeray.kernels.triton.interpreter import dot, put, rounded

_PAGE = tl.constexpr(PAGE_TOKENS)
_LOWEST = tl.constexpr(float(np.finfo(np.float32).min))
_POSITION, _PAGES, _BEFORE, _REMAINING, _ENTRY = map(tl.constexpr, range(5))


def flatten(metadata: AttentionMetadata) -> Indices:
    """The table that the kernels read: an entry for each row, then all the pages.

    An entry has the row's position, where its sequence's pages start, and how many rows of that
    sequence come before it and from it on. So a launch depends only on the number of rows.
    """
    rows, lengths = len(metadata.positions), np.diff(metadata.starts)
    sequences = np.repeat(np.arange(len(lengths)), lengths)
    before = np.arange(rows) - metadata.starts[sequences]
    pages = _ENTRY.value * rows + sequences * metadata.pages.shape[1]
    entries = np.stack([metadata.positions, pages, before, lengths[sequences] - before], axis=1)
    return np.concatenate([entries.ravel(), metadata.pages.ravel()], dtype=np.int32)


@triton.jit
def _cache_row(
    table: tl.tensor, entry: tl.tensor, position: tl.tensor, head: tl.tensor, KV_HEADS: tl.constexpr
) -> tl.tensor:
    """The row of a cache [pages, KV_HEADS, PAGE_TOKENS, _] that has `position`."""
    index = position // _PAGE
    page = tl.load(table + tl.load(entry + _PAGES) + index).to(tl.int64)
    return (page * KV_HEADS + head - index) * _PAGE + position


@triton.jit
def _rotated(
    heads: tl.tensor, present: tl.tensor, columns: tl.tensor, turn: tl.tensor, HALF: tl.constexpr
) -> tl.tensor:
    low, turning = columns < HALF, columns < 2 * HALF
    cos = tl.load(turn + columns % HALF, turning, 1)
    sin = tl.load(turn + HALF + columns % HALF, turning, 0)
    partners = tl.load(heads + tl.where(low, columns + HALF, columns - HALF), present & turning, 0)
    return tl.load(heads + columns, present, 0) * cos + partners * tl.where(low, -sin, sin)


@triton.jit
def rotate_and_store(
    qkv: tl.tensor,
    rotations: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    HALF: tl.constexpr,
    GROUP_BLOCK: tl.constexpr,
    HEAD_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
) -> None:
    """See `Backend.rope_and_cache`. The grid is rows by key heads. `values` may be None."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    entry = table + row * _ENTRY
    position = tl.load(entry + _POSITION)
    turn = rotations + position * 2 * HALF
    start = qkv + row * KV_HEADS * (GROUP * KEY + KEY + (0 if values is None else VALUE))

    members, turning = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, ROPE_BLOCK)[None, :]
    queries = start + (head * GROUP + members) * KEY
    present = (members < GROUP) & (turning < 2 * HALF)
    turned = _rotated(queries, present, turning, turn, HALF)
    tl.debug_barrier()  # another thread may still have to read its partner
    tl.store(queries + turning, turned, present)

    cache_row, columns = (
        _cache_row(table, entry, position, head, KV_HEADS),
        tl.arange(0, HEAD_BLOCK),
    )
    key = _rotated(start + (KV_HEADS * GROUP + head) * KEY, columns < KEY, columns, turn, HALF)
    put(keys + cache_row * KEY + columns, key, columns < KEY)
    if values is not None:
        own = start + KV_HEADS * (GROUP + 1) * KEY + head * VALUE
        value = tl.load(own + columns, columns < VALUE, 0)
        put(values + cache_row * VALUE + columns, value, columns < VALUE)


@triton.jit
def _load_part(
    starts: tl.tensor, present: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(starts[:, None] + columns, present[:, None] & (columns < WIDTH), 0)


@triton.jit(do_not_specialize=["window"])
def paged_attention(
    qkv: tl.tensor,
    table: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    sinks: tl.tensor,
    out: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    value_scale: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    KEY: tl.constexpr,
    VALUE: tl.constexpr,
    FRONT: tl.constexpr,
    FRONT_BLOCK: tl.constexpr,
    BACK_BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr,
    QUERIES: tl.constexpr,
    STACK: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """See `Backend.attention`. The grid is rows by key heads by stacks of their query heads.

    A program takes STACK heads of as many rows as fit in QUERIES, and the other rows' programs end.
    Blocks are powers of two, so a key is cut after FRONT values. Without `values`, its back is one.
    """
    TOKENS: tl.constexpr = QUERIES // STACK
    stored: tl.constexpr = keys.dtype.element_ty
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    entry = table + row * _ENTRY
    if tl.load(entry + _BEFORE) % TOKENS != 0:
        return
    position, tokens = tl.load(entry + _POSITION), tl.minimum(tl.load(entry + _REMAINING), TOKENS)
    later = tl.arange(0, QUERIES) // STACK
    member = tl.program_id(2) * STACK + tl.arange(0, QUERIES) % STACK
    present, heads = (later < tokens) & (member < GROUP), head * GROUP + member
    stride = KV_HEADS * (GROUP * KEY + KEY + (0 if values is None else VALUE))
    queries = qkv + (row + later) * stride + heads * KEY
    backs = rounded(_load_part(queries + FRONT, present, KEY - FRONT, BACK_BLOCK), stored)
    if FRONT > 0:
        fronts = rounded(_load_part(queries, present, FRONT, FRONT_BLOCK), stored)

    top, total = tl.full((QUERIES,), _LOWEST, tl.float32), tl.zeros((QUERIES,), tl.float32)
    if sinks is not None:  # a sink is a score that came first, and has no value
        top, total = tl.load(sinks + heads, present, 0), total + 1
    sums = tl.zeros((QUERIES, VALUE_BLOCK), tl.float32)
    earliest, end = tl.maximum(position + 1 - window, 0), position + tokens
    for first in range(earliest // SPAN * SPAN, end, SPAN):
        seen = first + tl.arange(0, SPAN)
        cache_rows = _cache_row(table, entry, first, head, KV_HEADS) + tl.arange(0, SPAN)
        written = (seen >= earliest) & (seen < end)  # the rest may hold anything
        key = _load_part(keys + cache_rows * KEY + FRONT, written, KEY - FRONT, BACK_BLOCK)
        scores = dot(backs, key.T, tl.zeros((QUERIES, SPAN), tl.float32))
        if FRONT > 0:
            scores = dot(
                fronts, _load_part(keys + cache_rows * KEY, written, FRONT, FRONT_BLOCK).T, scores
            )
        distances = (position + later)[:, None] - seen
        scores = tl.where((distances >= 0) & (distances < window), scores * scale, float("-inf"))

        new_top = tl.maximum(top, tl.max(scores, 1))
        probs, decay = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
        top, total = new_top, total * decay + tl.sum(probs, 1)
        value = (
            key
            if values is None
            else _load_part(values + cache_rows * VALUE, written, VALUE, VALUE_BLOCK)
        )
        sums = dot(rounded(probs, stored), value, sums * decay[:, None])

    columns = tl.arange(0, VALUE_BLOCK)[None, :]
    targets = out + ((row + later) * KV_HEADS * GROUP + heads)[:, None] * VALUE + columns
    tl.store(targets, sums / total[:, None] * value_scale, present[:, None] & (columns < VALUE))
