"""Fans a layer's assignments out to the actors, and collects their rows.

A hop changes nothing in an actor, so failing over is sending it again without the one that failed.
"""

import logging
import time
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from expert_actors.links.interface import HopInput, Link, LinkError, Reply, ResourceError
from moeray.errors import Unavailable
from moeray.kernels.grouping import Grouping, group_assignments, work_of
from moeray.kernels.interface import AnyBackend, Groups, Rows
from router_service.dispatch.hop_stats import HopStats
from router_service.dispatch.peer import Peer
from router_service.dispatch.pool import Pool
from router_service.dispatch.routing_table import RoutingTable
from router_service.metrics.pool import PoolMetrics

logger = logging.getLogger(__name__)

_MIN_WAIT_SECONDS = 0.05
_MAX_REPAIRS = 3  # for one hop, which may itself be what ends the actors


@dataclass(slots=True)
class _Hop:
    """One actor's part of a layer: the trip to it and back."""

    peer: Peer
    groups: Groups
    input: HopInput
    failures: int  # the peer's, when this was sent
    link: Link | None = None  # once it is on its way
    error: LinkError | None = None  # or why it never was


@dataclass(slots=True)
class Dispatch:
    """A layer's hops, on their way. It keeps the device's tensors, for a failover to send again."""

    layer: int
    hidden: Tensor
    topk_ids: Tensor
    grouping: Grouping
    peers: tuple[Peer, ...]
    hops: list[_Hop]
    sent_at: float


class Dispatcher:
    """Implements `Experts` with the pool's actors."""

    def __init__(
        self,
        routing_table: RoutingTable,
        pool: Pool,
        backend: AnyBackend,
        metrics: PoolMetrics,
        queued_work: int = 0,
    ) -> None:
        """`queued_work` is how much of other routers' work a hop may have to wait for."""
        self._routing_table = routing_table
        self._pool = pool
        self._backend = backend
        self._metrics = metrics
        self._queued_work = queued_work
        self._stats = HopStats(metrics)

    def dispatch(self, layer: int, hidden: Tensor, topk_ids: Tensor) -> Dispatch:
        """Sort the assignments by actor, and send a hop to each actor that has some."""
        host_ids = self._backend.device.fetch(topk_ids, wait=False)
        rows = self._backend.to_host(hidden)
        view = self._routing_table.wait_for(layer)
        paces = np.array([peer.pace for peer in view.peers])
        grouping = group_assignments(host_ids, view.holds[layer], paces)
        inputs: dict[str, HopInput] = {}  # for each node
        hops = []
        for index, groups in grouping.groups.items():
            peer = view.peers[index]
            if (node := peer.info.node_id) not in inputs:
                inputs[node] = HopInput(layer, rows, [])
            inputs[node].wanted.append(groups.tokens)
            hops.append(_Hop(peer, groups, inputs[node], peer.failures))
        sent_at = time.perf_counter()
        for hop in hops:
            self._start(hop)
        return Dispatch(layer, hidden, topk_ids, grouping, view.peers, hops, sent_at)

    def combine(self, handle: Dispatch, topk_weights: Tensor, out: Tensor) -> None:
        outputs = self._collect(handle)
        if outputs is None:
            handle, outputs = self._fail_over(handle)
        self._backend.combine(outputs, handle.grouping.rows, topk_weights, out)

    def end_step(self) -> None:
        self._stats.flush()

    def _start(self, hop: _Hop) -> None:
        peer = hop.peer
        try:
            link = peer.idle_links.pop() if peer.idle_links else self._pool.open_link(peer.info)
            link.send(hop.input, hop.groups)
            hop.link = link
        except LinkError as error:
            hop.error = _without_traceback(error)

    def _fail_over(self, dispatch: Dispatch) -> tuple[Dispatch, list[Rows]]:
        """Send it until it succeeds. After a wait for a repair, the timeout begins again."""
        routing_table = self._routing_table
        repairs = 0
        give_up_at = time.perf_counter() + routing_table.timeout
        while time.perf_counter() <= give_up_at:
            self._metrics.failovers.inc()
            progress = routing_table.repair_progress
            dispatch = self.dispatch(dispatch.layer, dispatch.hidden, dispatch.topk_ids)
            if routing_table.repair_progress != progress and repairs < _MAX_REPAIRS:
                give_up_at = time.perf_counter() + routing_table.timeout
                repairs += 1
            if (rows := self._collect(dispatch)) is not None:
                return dispatch, rows
        cause = next((f": {hop.error}" for hop in dispatch.hops if hop.error), "")
        raise Unavailable(f"No actor ran a step within {routing_table.timeout:g} s{cause}.")

    def _collect(self, dispatch: Dispatch) -> list[Rows] | None:
        """Every actor's rows, or None if any failed. Only work that is used is counted."""
        since = time.perf_counter()  # until now, it may have queued behind this router's own hops
        rows, timings = [], []
        for hop in dispatch.hops:
            if reply := self._await(hop, since):
                rows.append(reply.rows)
                timings.append((reply.busy_seconds, time.perf_counter() - dispatch.sent_at))
        if len(rows) < len(dispatch.hops):
            return None
        self._stats.add(dispatch.layer, dispatch.grouping, dispatch.peers, timings)
        return rows

    def _await(self, hop: _Hop, since: float) -> Reply | None:
        peer = hop.peer
        if hop.failures < peer.failures:  # an earlier hop has found that out
            return None
        size = len(hop.groups.tokens) * hop.input.hidden.strides[0]
        deadline = since + peer.timeout(work_of(hop.groups), self._queued_work, size)
        if hop.link:
            try:
                reply = hop.link.receive(max(deadline - time.perf_counter(), _MIN_WAIT_SECONDS))
                peer.idle_links.append(hop.link)
                return reply
            except LinkError as error:
                hop.error = _without_traceback(error)
        assert hop.error
        self._mark_failed(peer, hop.error)
        return None

    def _mark_failed(self, peer: Peer, error: LinkError) -> None:
        self._stats.flush()  # or its earlier answers would make up for this miss
        # The supervisor logs what becomes of an actor, but only the router knows its own troubles.
        level = logging.DEBUG
        if isinstance(error, ResourceError) and not isinstance(peer.error, ResourceError):
            level = logging.WARNING
        logger.log(level, "A hop to actor %d failed, and is sent again: %s.", peer.info.id, error)
        self._routing_table.mark_failed(peer, error)
        self._pool.when_answering(peer.info, lambda: self._routing_table.mark_answering(peer))


def _without_traceback(error: LinkError) -> LinkError:
    """A copy that can be kept. The original's frames would keep the failed link open."""
    return type(error)(*error.args)
