"""Metrics of the engine, under the names that vLLM gave them where it has the same."""

from collections.abc import Callable

from moeray.engine.scheduler import SchedulerStats
from router_service.metrics.registry import Registry


class EngineMetrics:
    """The counts of steps and preemptions, and how full the scheduler is."""

    def __init__(self, registry: Registry, stats: Callable[[], SchedulerStats]) -> None:
        """`stats` is called at each scrape."""
        counter, gauge = registry.counter, registry.gauge
        self._steps = counter("steps", "Steps that the engine has run.", "micro_batches")
        self._preemptions = counter("num_preemptions", "Requests put back for want of KV pages.")
        gauge("num_requests_running", "Requests in the step.", lambda: stats().num_running)
        gauge("num_requests_waiting", "Requests in the queue.", lambda: stats().num_waiting)
        gauge(
            "kv_cache_usage_perc",
            "Share of KV pages in use, 0 to 1.",
            lambda: stats().kv_cache_usage,
        )

    def record_step(self, micro_batches: int) -> None:
        self._steps.labels(micro_batches).inc()

    def record_preemption(self) -> None:
        self._preemptions.inc()
