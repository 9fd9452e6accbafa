"""Fans a layer's assignments out to the actors, and collects their rows.

A hop changes nothing in an actor, so failing over is sending it again without the one that failed.
"""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from expert_actors.links.interface import HopInput, Link, LinkError, Reply, ResourceError
from expert_actors.table import ActorInfo
from moeray.errors import Unavailable
from moeray.kernels.grouping import Grouping, group_assignments, work_of
from moeray.kernels.interface import Groups, Indices, Rows
from router_service.dispatch.hop_stats import HopStats
from router_service.dispatch.peer import Peer
from router_service.dispatch.routing_table import RoutingTable
from router_service.metrics.pool import PoolMetrics

logger = logging.getLogger(__name__)

_LEAST_WAIT_SECONDS = 0.05
_MOST_REPAIRS = 3  # for one hop, which may itself be what ends the actors


class Reach(Protocol):
    """How a router gets through to actors."""

    def open_link(self, actor: ActorInfo) -> Link: ...

    def when_answering(self, actor: ActorInfo, then: Callable[[], None]) -> None:
        """Call `then` once the actor answers a ping, if it ever does. This does not block."""


@dataclass(slots=True)
class _Call:
    """One actor's part of a hop."""

    peer: Peer
    groups: Groups
    batch: HopInput
    failures: int  # the peer's, when this was sent
    link: Link | None = None  # once it is on its way
    error: LinkError | None = None  # or why it never was


@dataclass(slots=True)
class Hop:
    """A layer's work, on its way."""

    layer: int
    hidden: Rows
    choices: Indices
    grouping: Grouping
    peers: tuple[Peer, ...]
    calls: list[_Call]
    sent_at: float


class Dispatcher:
    """One thread sends and receives. Several hops may be in flight, and are received in order."""

    def __init__(
        self, routing_table: RoutingTable, reach: Reach, metrics: PoolMetrics, queued_work: int = 0
    ) -> None:
        """`queued_work` is how much of other routers' work a hop may have to wait for."""
        self._routing_table = routing_table
        self._reach = reach
        self._metrics = metrics
        self._queued_work = queued_work
        self._stats = HopStats(metrics)

    def send(self, layer: int, hidden: Rows, choices: Indices) -> Hop:
        """Start the experts `choices` [tokens, top_k] on `hidden`. Both must stay as they are."""
        view = self._routing_table.wait_for(layer)
        paces = np.array([peer.pace for peer in view.peers])
        grouping = group_assignments(choices, view.holds[layer], paces)
        batches: dict[str, HopInput] = {}
        calls = []
        for index, groups in grouping.groups.items():
            peer = view.peers[index]
            if (node := peer.info.node_id) not in batches:
                batches[node] = HopInput(layer, hidden, [])
            batches[node].wanted.append(groups.tokens)
            calls.append(_Call(peer, groups, batches[node], peer.failures))
        hop = Hop(layer, hidden, choices, grouping, view.peers, calls, time.perf_counter())
        for call in calls:
            self._start(call)
        return hop

    def receive(self, hop: Hop) -> tuple[list[Rows], Indices]:
        """The actors' rows, valid until the next `send`, and where each assignment is in them."""
        rows = self._collect(hop)
        if rows is None:
            hop, rows = self._fail_over(hop)
        return rows, hop.grouping.rows

    def settle(self) -> None:
        """Count the hops that have been received. Call it after each step."""
        self._stats.settle()

    def _start(self, call: _Call) -> None:
        peer = call.peer
        try:
            link = peer.idle_links.pop() if peer.idle_links else self._reach.open_link(peer.info)
            link.send(call.batch, call.groups)
            call.link = link
        except LinkError as error:
            call.error = _without_traceback(error)

    def _fail_over(self, hop: Hop) -> tuple[Hop, list[Rows]]:
        """Send it until it succeeds. After a wait for a repair, the timeout begins again."""
        routing_table, repairs = self._routing_table, 0
        give_up_at = time.perf_counter() + routing_table.timeout
        while time.perf_counter() <= give_up_at:
            self._metrics.failovers.inc()
            progress = routing_table.repair_progress
            hop = self.send(hop.layer, hop.hidden, hop.choices)
            if routing_table.repair_progress != progress and repairs < _MOST_REPAIRS:
                give_up_at, repairs = time.perf_counter() + routing_table.timeout, repairs + 1
            if (rows := self._collect(hop)) is not None:
                return hop, rows
        cause = next((f": {call.error}" for call in hop.calls if call.error), "")
        raise Unavailable(f"No actor ran a step within {routing_table.timeout:g} s{cause}.")

    def _collect(self, hop: Hop) -> list[Rows] | None:
        """Every actor's rows, or None if any failed. Only work that is used is counted."""
        since = time.perf_counter()  # until now, it may have queued behind this router's own hops
        rows, timings = [], []
        for call in hop.calls:
            if reply := self._await(call, since):
                rows.append(reply.rows)
                timings.append((reply.busy_seconds, time.perf_counter() - hop.sent_at))
        if len(rows) < len(hop.calls):
            return None
        self._stats.note(hop.layer, hop.grouping, hop.peers, timings)
        return rows

    def _await(self, call: _Call, since: float) -> Reply | None:
        peer = call.peer
        if call.failures < peer.failures:  # an earlier hop has found that out
            return None
        size = len(call.groups.tokens) * call.batch.hidden.strides[0]
        deadline = since + peer.allowance(work_of(call.groups), self._queued_work, size)
        if call.link:
            try:
                reply = call.link.receive(max(deadline - time.perf_counter(), _LEAST_WAIT_SECONDS))
                peer.idle_links.append(call.link)
                return reply
            except LinkError as error:
                call.error = _without_traceback(error)
        assert call.error
        self._suspect(peer, call.error)
        return None

    def _suspect(self, peer: Peer, error: LinkError) -> None:
        self.settle()  # or its earlier answers would make up for this miss
        # The supervisor logs what becomes of an actor, but only the router knows its own troubles.
        is_news = isinstance(error, ResourceError) and not isinstance(peer.error, ResourceError)
        level = logging.WARNING if is_news else logging.DEBUG
        logger.log(level, "A hop to actor %d failed, and is sent again: %s.", peer.info.id, error)
        self._routing_table.suspect(peer, error)
        self._reach.when_answering(peer.info, lambda: self._routing_table.clear(peer))


def _without_traceback(error: LinkError) -> LinkError:
    """A copy that can be kept. The original's frames would keep the failed link open."""
    return type(error)(*error.args)
