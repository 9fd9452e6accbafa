"""Pings the actors, and decides when one is late and when it is lost."""

import asyncio
import logging
from collections.abc import Mapping
from typing import NoReturn

from expert_actors.pool.managed_actor import ManagedActor
from expert_actors.pool.state import PoolState
from expert_actors.table import Heartbeat
from moeray.errors import MoerayError

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5
MIN_LOAD_STALL_SECONDS = 15.0  # a GPU's actor may first wait for memory
_DEAD_SECONDS = 10.0
_DEAD_SECONDS_WHILE_STARTING = 60.0  # loading libraries holds the GIL, at a low priority


class HeartbeatMonitor:
    """Records each actor's silence and progress. It sets `interrupted` when one becomes late.

    Time is counted in waits, and not read from a clock, so that a pause of the supervisor's own
    process is not held against the actors.
    """

    def __init__(
        self,
        actors: Mapping[int, ManagedActor],
        state: PoolState,
        interrupted: asyncio.Event,
        failover_timeout: float,
    ) -> None:
        self._actors = actors
        self._state = state
        self._interrupted = interrupted
        self._start_stall_timeout = max(_DEAD_SECONDS_WHILE_STARTING, failover_timeout)
        self._load_stall_timeout = max(MIN_LOAD_STALL_SECONDS, failover_timeout)

    async def heartbeat(self, actor: ManagedActor) -> NoReturn:
        """Pings `actor` until it is lost, and then raises the reason."""
        while True:
            reply = actor.client.ping()
            while not reply.done():
                await asyncio.wait([reply], timeout=HEARTBEAT_SECONDS)
                if not reply.done():
                    self.note_silence(actor)
            self.note_heartbeat(actor, reply.result())
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def note_silence(self, actor: ManagedActor) -> None:
        before = actor.state
        actor.silent_seconds += HEARTBEAT_SECONDS
        seconds = actor.silent_seconds
        if actor.state != before:
            logger.warning("Actor %s is late: silent for %g s.", actor.label, seconds)
            self._interrupted.set()
        if not actor.has_started and seconds < _DEAD_SECONDS:
            self._state.repair.note_activity()  # a process cannot answer as it loads libraries
        limit = _DEAD_SECONDS if actor.has_started else _DEAD_SECONDS_WHILE_STARTING
        if seconds >= limit:
            fault = f"was silent for {seconds:g} s"
            if actor.reservation.on_gpu and actor.info is None:
                fault += ", and other work on the cluster may hold its GPU"
            _give_up(actor, fault)

    def note_heartbeat(self, actor: ManagedActor, heartbeat: Heartbeat) -> None:
        if actor.state == "late":
            logger.info("Actor %s answers again, after %g s.", actor.label, actor.silent_seconds)
        actor.totals = heartbeat.work, heartbeat.busy_seconds
        actor.silent_seconds = 0.0
        if heartbeat.progress != actor.progress:
            actor.progress, actor.stalled_seconds = heartbeat.progress, 0.0
            self._state.repair.note_activity()
            return
        actor.stalled_seconds += HEARTBEAT_SECONDS
        if not self._state.has_served:
            return
        has_backlog = actor.backlog is not None and not actor.backlog.done()
        if has_backlog and actor.stalled_seconds >= self._load_stall_timeout:
            _give_up(actor, f"got no further with an earlier load for {actor.stalled_seconds:g} s")
        if not actor.has_started:
            # It may be waiting for a kernel that another actor of its node compiles.
            seconds = min(
                other.stalled_seconds
                for other in self._actors.values()
                if not other.has_started and other.reservation.node == actor.reservation.node
            )
            if seconds >= self._start_stall_timeout:
                _give_up(actor, f"got no further with its start for {seconds:g} s")


def _give_up(actor: ManagedActor, fault: str) -> NoReturn:
    actor.kill_reason = actor.kill_reason or f"it {fault}"
    raise MoerayError(f"Actor {actor.id} {fault}.")
