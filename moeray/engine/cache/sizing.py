"""Sizes the KV cache, and with it the longest context."""

from bisect import bisect_right
from collections.abc import Mapping

from moeray.engine.cache.pages import Window, pages_for
from moeray.errors import StartupError
from moeray.kernels.interface import PAGE_TOKENS
from moeray.machine import GIB
from moeray.model.spec import CacheSize, ModelSpec, MoESpec


def cache_bytes(spec: MoESpec, itemsize: int, pages: Mapping[Window, int]) -> int:
    if not isinstance(spec, ModelSpec):
        return 0
    return sum(pages[a.window] * a.kv_width for a in spec.layers) * PAGE_TOKENS * itemsize


def size_cache(
    spec: MoESpec,
    itemsize: int,
    budget: int,
    max_model_len: int | None,
    max_running: int,
    step_tokens: int,
) -> CacheSize:
    """The largest useful cache in `budget` bytes. By default the context is as long as fits."""
    if not isinstance(spec, ModelSpec):
        return CacheSize(0, {})
    longest = max_model_len or spec.max_positions
    if longest > spec.max_positions:
        raise StartupError(
            f"--max-model-len is {longest:,}, but the model has {spec.max_positions:,} positions."
        )

    def page_bytes(windowed: bool) -> int:
        return cache_bytes(spec, itemsize, {w: (w is not None) == windowed for w in spec.windows})

    def window_pages(sequences: int) -> int:
        """They never need more than each sequence's window and a step's chunks."""
        widest = max(window or 0 for window in spec.windows)
        return sequences * (pages_for(widest) + 2) + pages_for(step_tokens)

    # Window layers get half the budget, or what the context leaves, but enough for one sequence.
    needed = pages_for(max_model_len or 1)
    share = min(budget // 2, budget - needed * page_bytes(False)) if page_bytes(False) else budget
    window_limit = max(
        min(share // (page_bytes(True) or 1), window_pages(max_running)), window_pages(1)
    )

    def layout(pages: int) -> dict[Window, int]:
        return {window: min(pages, window_limit) if window else pages for window in spec.windows}

    def size(pages: int) -> int:
        return cache_bytes(spec, itemsize, layout(pages))

    pages = bisect_right(range(1, max_running * pages_for(longest) + 1), budget, key=size)
    if pages < needed:
        raise StartupError(
            f"Too little memory: the KV cache needs {size(needed) / GIB:.3g} GiB for "
            f"{needed * PAGE_TOKENS:,} tokens, and has {max(budget, 0) / GIB:.3g} GiB. "
            "Lower --max-model-len, or raise --kv-cache-gib."
        )
    return CacheSize(min(longest, pages * PAGE_TOKENS), layout(pages))
