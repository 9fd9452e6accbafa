"""Sizes the KV cache, and with it the longest context."""

import math
from bisect import bisect_right
from collections.abc import Mapping

from moeray.engine.cache.group import Window, pages_for
from moeray.errors import StartupError
from moeray.kernels.interface import PAGE_TOKENS
from moeray.machine import GIB
from moeray.model.spec import CacheSize, ModelSpec
from moeray.settings import EngineSettings


def cache_bytes(spec: ModelSpec, itemsize: int, pages: Mapping[Window, int]) -> int:
    return (
        sum(pages[layer.window] * layer.kv_width for layer in spec.layers) * PAGE_TOKENS * itemsize
    )


def size_cache(spec: ModelSpec, itemsize: int, budget: int, settings: EngineSettings) -> CacheSize:
    """The largest useful cache in `budget` bytes. By default the context is as long as fits."""
    longest = settings.max_model_len or spec.max_positions
    if longest > spec.max_positions:
        raise StartupError(
            f"--max-model-len is {longest:,}, but the model has {spec.max_positions:,} positions."
        )
    min_pages = pages_for(settings.max_model_len or 1)
    max_pages = settings.max_running * pages_for(longest)
    window_limit = _window_page_limit(spec, itemsize, budget, min_pages, settings)

    def layout(pages: int) -> dict[Window, int]:
        return {window: min(pages, window_limit) if window else pages for window in spec.windows}

    def size(pages: int) -> int:
        return cache_bytes(spec, itemsize, layout(pages))

    pages = bisect_right(range(1, max_pages + 1), budget, key=size)
    if pages < min_pages:
        raise StartupError(
            f"Too little memory: the KV cache needs {size(min_pages) / GIB:.3g} GiB for "
            f"{min_pages * PAGE_TOKENS:,} tokens, and has {max(budget, 0) / GIB:.3g} GiB. "
            "Lower --max-model-len, or raise --kv-cache-gib."
        )
    return CacheSize(min(longest, pages * PAGE_TOKENS), layout(pages))


def prefix_cache_pages(
    spec: ModelSpec, itemsize: int, cache: CacheSize, settings: EngineSettings, on_gpu: bool
) -> int:
    """How many unused pages the prefix cache may keep.

    A GPU's KV cache has its memory anyway. On the host, each page that is kept takes more.
    """
    if not settings.prefix_cache:
        return 0
    gib = settings.prefix_cache_gib or (math.inf if on_gpu else 1)
    page_bytes = cache_bytes(spec, itemsize, dict.fromkeys(spec.windows, 1))
    return int(min(gib * GIB / page_bytes, max(cache.pages.values())))


def _window_page_limit(
    spec: ModelSpec, itemsize: int, budget: int, min_pages: int, settings: EngineSettings
) -> int:
    """The most pages for sliding-window layers.

    They get half the budget, or what the context leaves, but always enough for one sequence. They
    never need more than each sequence's window and a step's chunks.
    """
    window_bytes = cache_bytes(spec, itemsize, {w: 1 if w else 0 for w in spec.windows})
    full_bytes = cache_bytes(spec, itemsize, {w: 0 if w else 1 for w in spec.windows})
    if not window_bytes:
        return 0
    if full_bytes:
        budget = min(budget // 2, budget - min_pages * full_bytes)
    for_sequence = pages_for(max(window or 0 for window in spec.windows)) + 2
    for_step = pages_for(settings.step_tokens)
    useful = settings.max_running * for_sequence + for_step
    return max(min(budget // window_bytes, useful), for_sequence + for_step)
