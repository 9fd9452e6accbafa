"""Makes metrics under the project's prefix."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

PREFIX = "moeray_"


class Registry(CollectorRegistry):
    """One router's metrics."""

    def counter(self, name: str, text: str, *labels: str) -> Counter:
        return Counter(PREFIX + name, text, labels, registry=self)

    def gauge(self, name: str, text: str, read: Callable[[], float]) -> None:
        """`read` is called at each scrape."""
        Gauge(PREFIX + name, text, registry=self).set_function(read)

    def histogram(self, name: str, text: str, powers: range, *labels: str) -> Histogram:
        """It has three buckets for each of the `powers` of ten."""
        buckets = [float(f"{digit}e{power}") for power in powers for digit in (1, 2.5, 5)]
        return Histogram(PREFIX + name, text, labels, registry=self, buckets=buckets)
