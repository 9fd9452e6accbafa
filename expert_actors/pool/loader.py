"""Has a store's actors read experts, and gives up if they hang."""

import asyncio
import secrets

import numpy as np

from expert_actors.pool.actor_manager import ActorManager
from expert_actors.pool.errors import ActorLost, ActorRaised
from expert_actors.pool.heartbeat import HEARTBEAT_SECONDS, MIN_LOAD_STALL_SECONDS
from expert_actors.pool.managed_actor import ManagedActor
from expert_actors.pool.state import PoolState
from moeray.errors import MoerayError
from moeray.experts.address import ExpertMask


class Loader:
    """Loads experts into stores. A load times out when it stalls, never on its total time."""

    def __init__(self, state: PoolState, manager: ActorManager, failover_timeout: float) -> None:
        self.failing: set[str] = set()  # stores whose last load failed
        self._state = state
        self._manager = manager
        self._stall_timeout = max(failover_timeout, MIN_LOAD_STALL_SECONDS)

    async def load(self, store: str, experts: ExpertMask, urgent: bool) -> None:
        """Splits the reading among the store's actors. If it fails or is cancelled, all stop."""
        answering = self._manager.answering(store)
        if not answering:
            raise ActorLost(MoerayError("No actor of the store answers."))
        actors = [actor for actor in answering if not self.hangs(actor)] or answering
        runs = np.array_split(np.flatnonzero(experts), len(actors))
        version, load_id = self._state.version + 1, secrets.token_hex(8)
        loads: dict[asyncio.Future[None], ManagedActor] = {}
        try:
            for actor, run in zip(actors, runs, strict=True):
                if len(run):
                    part = np.zeros_like(experts)
                    part.flat[run] = True
                    if not actor.is_loading:
                        actor.stalled_seconds = 0.0
                    actor.load = actor.client.load(part, version, urgent, load_id)
                    loads[actor.load] = actor
            await self._wait(loads, urgent)
            self.failing.discard(store)
        except (ActorRaised, MoerayError):
            self.failing.add(store)
            raise
        finally:
            for load, actor in loads.items():
                if not load.done():
                    actor.client.abandon(load_id)
                elif not load.cancelled() and isinstance(load.exception(), ActorLost):
                    # It may only have been out of reach for a moment, and still be loading.
                    actor.client.abandon(load_id)
                    actor.watch_backlog()

    async def _wait(self, loads: dict[asyncio.Future[None], ManagedActor], urgent: bool) -> None:
        pending = list(loads)
        while pending:
            await asyncio.wait(
                pending, timeout=HEARTBEAT_SECONDS, return_when=asyncio.FIRST_EXCEPTION
            )
            for load in pending:
                if load.done():
                    load.result()
            pending = [load for load in pending if not load.done()]
            for actor in (loads[load] for load in pending):
                if self.hangs(actor):
                    fault = f"read no expert for {self._stall_timeout:g} s"
                    if urgent:  # otherwise it is worth more for the experts that it still serves
                        self._manager.kill(actor.id, f"it {fault}")
                    raise MoerayError(f"Actor {actor.id} {fault}.")

    def hangs(self, actor: ManagedActor) -> bool:
        """Whether its load has stalled. The pool's first may not: it finds all its memory first."""
        if not self._state.has_served:
            return False
        return actor.is_loading and actor.stalled_seconds >= self._stall_timeout
