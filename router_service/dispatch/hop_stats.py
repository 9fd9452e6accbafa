"""What finished hops teach about the actors' paces, and add to the metrics.

Between two layers the CPU's caches are cold, and this would take a twentieth of a one-token step.
So hops are only noted as they finish, and are counted together.
"""

from collections.abc import Sequence

from moeray.kernels.grouping import Grouping, work_of
from router_service.dispatch.peer import Peer
from router_service.metrics.pool import PoolMetrics

Timings = list[tuple[float, float]]  # for each actor with work, its busy seconds and the round trip


class HopStats:
    """The timings of a step's hops, kept until the step ends."""

    def __init__(self, metrics: PoolMetrics) -> None:
        self._metrics = metrics
        self._hops: list[tuple[int, Grouping, Sequence[Peer], Timings]] = []

    def add(self, layer: int, grouping: Grouping, peers: Sequence[Peer], timings: Timings) -> None:
        """`grouping` has divided the work among `peers`."""
        self._hops.append((layer, grouping, peers, timings))

    def flush(self) -> None:
        hops, self._hops = self._hops, []
        for layer, grouping, peers, timings in hops:
            self._metrics.expert_tokens[layer] += grouping.counts
            timed = iter(timings)
            best_pace = min(peer.pace for peer in peers)
            for index, peer in enumerate(peers):
                if groups := grouping.groups.get(index):
                    busy_seconds, round_trip = next(timed)
                    peer.record_reply(work_of(groups), busy_seconds)
                    peer.load.record(len(groups.tokens), busy_seconds, round_trip)
                else:
                    peer.record_idle(best_pace)
