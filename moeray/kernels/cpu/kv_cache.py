"""The paged KV cache, laid out so that attention is a run of matrix tiles, and how it is filled."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from moeray.kernels.cpu.arena import Arena
from moeray.kernels.cpu.calls import threaded
from moeray.kernels.cpu.panels import PANEL
from moeray.kernels.cpu.staging import copy_row
from moeray.kernels.cpu.vectors import LANES, load, store
from moeray.kernels.interface import PAGE_TOKENS
from moeray.kernels.jit import Array, helper, split_range
from moeray.model.spec import AttentionSpec


@dataclass(frozen=True)
class KVCache:
    """One layer's paged keys and values.

    One head's page is a panel. Tokens are its columns in keys, and its lines in values.

    Latent attention stores only keys. Its `values` has a page for each thread to turn them into.
    """

    attention: AttentionSpec
    keys: Array  # [pages, kv_heads, head_dim / per word, PAGE_TOKENS, per word]
    values: Array  # [pages, kv_heads, v_head_dim / PANEL, PAGE_TOKENS / per word, PANEL, per word]
    paged: tuple[Arena, ...]

    @classmethod
    def reserve(
        cls, attention: AttentionSpec, pages: int, dtype: DTypeLike, threads: int
    ) -> "KVCache":
        per_word = 4 // np.dtype(dtype).itemsize
        key_shape = (-(-attention.head_dim // per_word), PAGE_TOKENS, per_word)
        value_shape = (-(-attention.v_head_dim // PANEL), PAGE_TOKENS // per_word, PANEL, per_word)
        keys = Arena((pages, attention.kv_heads, *key_shape), dtype)
        if attention.latent:
            values = Arena((threads, attention.kv_heads, *value_shape), dtype)
            return cls(attention, keys.array, values.array, paged=(keys,))
        values = Arena((pages, attention.kv_heads, *value_shape), dtype)
        return cls(attention, keys.array, values.array, paged=(keys, values))


@helper
def _rotate(head: Array, cos: Array, sin: Array) -> None:
    low, high = head[: len(cos)], head[len(cos) : 2 * len(cos)]
    for start in range(0, len(cos), LANES):
        a, b = load(low, start), load(high, start)
        store(low, start, a * load(cos, start) - b * load(sin, start))
        store(high, start, b * load(cos, start) + a * load(sin, start))


@helper
def _write_key(key: Array, offset: int, panel: Array) -> None:
    per_word = 4 // panel.itemsize
    for line in range(len(panel)):
        for half in range(per_word):
            panel[line, offset, half] = key[line * per_word + half]


@helper
def _write_value(value: Array, offset: int, panels: Array) -> None:
    per_word = 4 // panels.itemsize
    for panel in range(len(panels)):
        line = panels[panel, offset // per_word]
        if offset % per_word == 0:
            # Attention reads whole words, and the page's last user may have left NaN in this one.
            for column in range(PANEL):
                line[column, per_word - 1] = 0
        for column in range(PANEL):
            line[column, offset % per_word] = value[panel * PANEL + column]


@helper
def keys_as_values(keys: Array, first: int, width: int, tokens: int, panels: Array) -> None:
    """Lay out `width` values of a page's first `tokens` keys, from `first` on, as its values."""
    per_word = 4 // keys.itemsize
    for index in range(width):
        line, half = divmod(first + index, per_word)
        source, target = keys[line, :, half], panels[index // PANEL, :, index % PANEL]
        for token in range(tokens):
            target[token // per_word, token % per_word] = source[token]
        if tokens % per_word:
            target[tokens // per_word, 1] = 0


@threaded
def rotate_and_store(
    part: int,
    parts: int,
    qkv: Array,
    rotations: Array,
    starts: Array,
    positions: Array,
    pages: Array,
    heads: int,
    head_dim: int,
    v_head_dim: int,
    keys: Array,
    values: Array,
    staging: Array,
) -> None:
    """See `Backend.rope_and_cache`. `staging` is [threads, head width] of the cache's type."""
    kv_heads = keys.shape[1]
    group = heads // kv_heads
    staged = staging[part]
    first, end = split_range(kv_heads, part, parts)
    for sequence in range(len(pages)):
        for row in range(starts[sequence], starts[sequence + 1]):
            position = positions[row]
            cos, sin = rotations[position, 0], rotations[position, 1]
            page, offset = pages[sequence, position // PAGE_TOKENS], position % PAGE_TOKENS
            for head in range(first, end):
                for query in range(head * group, (head + 1) * group):
                    _rotate(qkv[row, query * head_dim :], cos, sin)
                key = qkv[row, (heads + head) * head_dim :][:head_dim]
                _rotate(key, cos, sin)
                copy_row(key, staged)
                _write_key(staged, offset, keys[page, head])
                if v_head_dim:
                    value = qkv[row, (heads + kv_heads) * head_dim + head * v_head_dim :]
                    copy_row(value[:v_head_dim], staged)
                    _write_value(staged, offset, values[page, head])
