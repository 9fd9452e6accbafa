"""One expert actor as the supervisor knows it."""

import asyncio
from dataclasses import dataclass

from expert_actors.pool.cluster import ActorClient
from expert_actors.pool.reservations import Reservation
from expert_actors.table import ActorInfo, State

_LATE_SECONDS = 1.0


@dataclass(eq=False)
class ManagedActor:
    """An actor's connection, its `ActorInfo`, and what its heartbeats have shown."""

    id: int
    client: ActorClient
    reservation: Reservation
    info: ActorInfo | None = None  # None until its process first answers
    replaces: int | None = None  # the id of a lost actor
    started_at: float = 0.0
    silent_seconds: float = 0.0  # for which its latest ping has had no answer
    progress: int = 0  # as its last heartbeat gave it
    stalled_seconds: float = 0.0  # for which `progress` has not changed
    totals: tuple[int, float] | None = None  # its work and busy seconds
    load: asyncio.Future[None] | None = None  # its latest
    backlog: asyncio.Future[ActorInfo] | None = None  # done once calls that we lost track of are
    kill_reason: str | None = None  # why the supervisor ends it
    task: asyncio.Task[None] | None = None  # which starts it and takes its heartbeats

    @property
    def state(self) -> State:
        if self.info is None or self.info.state == "starting":
            return "starting"
        if self.silent_seconds >= _LATE_SECONDS:
            return "late"
        return self.info.state

    @property
    def has_started(self) -> bool:
        return self.state != "starting"

    @property
    def is_draining(self) -> bool:
        """Whether it is to leave the pool, even if it is late just now."""
        return self.info is not None and self.info.state == "draining"

    @property
    def is_loading(self) -> bool:
        return self.load is not None and not self.load.done()

    def watch_backlog(self) -> None:
        """Watches for a load that may be running unseen. If it hung, so would every later call."""
        self.backlog = self.client.describe(self.id)

    @property
    def store(self) -> str:
        """The name of its store, which is empty until it has started."""
        return self.info.store if self.info else ""

    @property
    def label(self) -> str:
        """Which actor it is and where, for the log."""
        if self.info is None:
            return f"{self.id} (on node {self.reservation.node[:8]})"
        device = f", {self.info.device}" if self.has_started else ""
        return f"{self.id} (pid {self.info.pid} on {self.info.address}{device})"
