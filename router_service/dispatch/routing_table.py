"""Which actors a router can use for which experts, now. Any thread may change that."""

import threading
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from expert_actors.links.interface import LinkError
from expert_actors.table import PoolTable
from moeray.errors import Unavailable
from moeray.model.spec import ExpertSpec
from router_service.dispatch.peer import Peer
from router_service.metrics.pool import PoolMetrics

_GUESSED_RATE = 1e10  # multiplications a second; a slow core's


@dataclass(frozen=True)
class View:
    """The routing table at one moment. A dispatch works from one of these, without a lock."""

    table: PoolTable
    peers: tuple[Peer, ...]  # one for each actor
    holds: NDArray[np.bool_]  # [layers, peers, experts], without the suspects
    whole: list[bool]  # for each layer, whether all its experts have an actor


class RoutingTable:
    """The supervisor's latest placement, without the actors that this router has seen fail."""

    def __init__(
        self, table: PoolTable, experts: ExpertSpec, metrics: PoolMetrics, timeout: float
    ) -> None:
        self.timeout = timeout
        self.view: View
        self.repair_progress = 0
        self._guessed_pace = experts.parameters / _GUESSED_RATE
        self._metrics = metrics
        self._changed = threading.Condition()
        self._peers: dict[int, Peer] = {}
        self._stalled_since: float | None = None  # while experts are missing: the last progress
        self.update(table)

    @property
    def problem(self) -> str | None:
        """Why requests fail. While missing experts are on their way back, they only wait."""
        if (since := self._stalled_since) is None:
            return None
        if reason := self.view.table.problem:
            return f"Some experts have no actor, and cannot be loaded. {reason}"
        if time.monotonic() - since > self.timeout:
            return f"Some experts have had no actor for over {self.timeout:g} s, with no progress."
        return None

    def update(self, table: PoolTable) -> None:
        with self._changed:
            loads = self._metrics.keep_actors([actor.id for actor in table.actors])
            known, self._peers = self._peers, {}
            for actor in table.actors:
                peer = known.get(actor.id) or Peer(actor, loads[actor.id], self._guessed_pace)
                peer.info = actor
                self._peers[actor.id] = peer
            if known:
                self._forgive_outdated_hops(table)
            self._refresh(table)

    def note_repair_progress(self, count: int) -> None:
        """Whenever the supervisor's count changes, the timeout begins again."""
        with self._changed:
            if count != self.repair_progress and self._stalled_since:
                self._stalled_since = time.monotonic()
            self.repair_progress = count

    def mark_failed(self, peer: Peer, error: LinkError) -> None:
        with self._changed:
            peer.record_failure(error)
            self._refresh(self.view.table)

    def mark_answering(self, peer: Peer) -> None:
        with self._changed:
            peer.suspect = False
            self._refresh(self.view.table)

    def wait_for(self, layer: int) -> View:
        """A view in which all of `layer`'s experts have an actor."""
        while not (view := self.view).whole[layer]:
            with self._changed:
                if problem := self.problem:
                    raise Unavailable(problem)
                if self.view is view:
                    self._changed.wait(0.1)
        return view

    def _forgive_outdated_hops(self, table: PoolTable) -> None:
        """An actor rightly refuses experts that it gave up before this router heard of that."""
        held = dict(zip((actor.id for actor in table.actors), table.placement, strict=True))
        for peer, before in zip(self.view.peers, self.view.table.placement, strict=True):
            if (before & ~held.get(peer.info.id, before)).any():
                peer.misses = 0

    def _refresh(self, table: PoolTable) -> None:
        peers = tuple(self._peers.values())
        holds = table.placement.transpose(1, 0, 2).copy()
        holds[:, [peer.suspect for peer in peers]] = False
        whole: list[bool] = np.all(holds.any(axis=1), axis=1).tolist()
        if all(whole):
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = time.monotonic()
        self.view = View(table, peers, holds, whole)
        self._metrics.set_table(table, holds.sum(axis=1))
        self._changed.notify_all()
