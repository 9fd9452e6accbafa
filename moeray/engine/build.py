"""Puts an engine together from the settings. `LLM` and the router both start theirs here."""

from collections.abc import Callable

from moeray.engine.cache.pages import PageAllocator
from moeray.engine.cache.sizing import prefix_cache_pages
from moeray.engine.core import EngineCore
from moeray.engine.engine import Engine
from moeray.engine.overlap import Overlap
from moeray.engine.runner import ModelRunner
from moeray.engine.scheduler import Scheduler
from moeray.experts.interface import AnyExperts
from moeray.model.decoder import Decoder
from moeray.settings import EngineSettings

# With this many a CPU is bound by arithmetic, so a longer step would only keep streams waiting.
_ROWS_PER_EXPERT = 32


def start_engine(
    decoder: Decoder,
    experts: AnyExperts,
    settings: EngineSettings,
    on_gpu: bool,
    overlap: Overlap | None = None,
    on_preemption: Callable[[], None] = lambda: None,
) -> Engine:
    spec, cache = decoder.spec, decoder.cache_size
    itemsize = decoder.backend.dtype.itemsize
    pages = PageAllocator(cache.pages, prefix_cache_pages(spec, itemsize, cache, settings, on_gpu))
    beside_streams = settings.prompt_tokens_beside_streams
    if beside_streams is None and not on_gpu:
        beside_streams = _ROWS_PER_EXPERT * spec.experts.count // spec.experts.top_k
    scheduler = Scheduler(
        pages,
        settings.step_tokens,
        settings.max_running,
        on_preemption,
        settings.speculation,
        beside_streams,
    )
    return Engine(EngineCore(scheduler, ModelRunner(decoder, experts, overlap or Overlap())))
