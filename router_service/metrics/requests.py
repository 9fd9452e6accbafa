"""Metrics of requests, under the names that vLLM gave them."""

from moeray.results import Generation
from router_service.metrics.registry import Registry

_USUAL_ERRORS = 400, 401, 403, 404, 409, 429, 499, 500, 503, 504


class RequestMetrics:
    """The counters and histograms of tokens, latencies and errors."""

    def __init__(self, registry: Registry) -> None:
        counter, histogram = registry.counter, registry.histogram
        self.prompt_total = self.generation_total = 0  # a Counter cannot be read back
        self._prompt_tokens = counter("prompt_tokens", "Prompt tokens read.")
        self._generation_tokens = counter("generation_tokens", "Tokens generated.")
        self._cached_tokens = counter("prefix_cache_hits", "Prompt tokens found in the cache.")
        self._successes = counter("request_success", "Answers completed.", "finished_reason")
        self._first_token = histogram("time_to_first_token_seconds", "First wait.", range(-2, 3))
        self._inter_token = histogram("inter_token_latency_seconds", "Later waits.", range(-3, 2))
        self._end_to_end = histogram("e2e_request_latency_seconds", "Whole answers.", range(-1, 4))
        self._errors = counter("request_errors", "Requests that were refused or failed.", "status")
        self._refusals = counter("requests_refused", "Requests refused because the queue was full.")
        for status in _USUAL_ERRORS:  # a rate misses the first count of a new series
            self._errors.labels(status)
        for reason in "stop", "length", "tool_calls":
            self._successes.labels(reason)

    def record_refusal(self) -> None:
        self._refusals.inc()

    def record_error(self, status: int) -> None:
        self._errors.labels(int(status)).inc()

    def record_delta(self, delta: Generation, first: bool, waited: float, elapsed: float) -> None:
        """Count a delta that came `waited` seconds after the last, `elapsed` into its request."""
        (self._first_token if first else self._inter_token).observe(waited)
        self._generation_tokens.inc(len(delta.token_ids))
        self.generation_total += len(delta.token_ids)
        if first:
            self.prompt_total += delta.prompt_tokens
            self._prompt_tokens.inc(delta.prompt_tokens)
            self._cached_tokens.inc(delta.cached_tokens)
        if delta.finish_reason:
            self._successes.labels(delta.finish_reason).inc()
            self._end_to_end.observe(elapsed)
