"""Has a store's actors read experts, and gives up if they hang."""

import asyncio
import secrets

import numpy as np
from ray.exceptions import ActorUnavailableError, RayTaskError

from expert_actors.pool.actor_manager import PULSE_SECONDS, Actor, ActorManager
from expert_actors.pool.futures import as_future
from expert_actors.pool.state import PoolState
from moeray.errors import MoerayError
from moeray.experts.address import ExpertMask

_LEAST_PATIENCE_SECONDS = 15.0  # a GPU's actor may first wait for memory


class Loader:
    def __init__(self, ledger: PoolState, roster: ActorManager, failover_timeout: float) -> None:
        self.failing: set[str] = set()  # stores whose last load failed
        self._ledger = ledger
        self._roster = roster
        self._patience = max(failover_timeout, _LEAST_PATIENCE_SECONDS)

    async def load(self, store: str, experts: ExpertMask, urgent: bool) -> None:
        """The store's actors share the reading. If this fails or is cancelled, they all stop."""
        if not (answering := self._roster.answering(store)):
            raise ActorUnavailableError("No actor of the store answers.", None)
        actors = [actor for actor in answering if not self._hangs(actor)] or answering
        runs = np.array_split(np.flatnonzero(experts), len(actors))
        version, ticket = self._ledger.version + 1, secrets.token_hex(8)
        loads: dict[asyncio.Future[None], Actor] = {}
        try:
            for actor, run in zip(actors, runs, strict=True):
                if len(run):
                    part = np.isin(np.arange(experts.size), run).reshape(experts.shape)
                    if not actor.is_loading:
                        actor.stall = 0.0
                    actor.load = as_future(actor.handle.load.remote(part, version, urgent, ticket))
                    loads[actor.load] = actor
            await self._wait(loads, urgent)
            self.failing.discard(store)
        except (RayTaskError, MoerayError):
            self.failing.add(store)
            raise
        finally:
            for load, actor in loads.items():
                if not load.done():
                    actor.handle.abandon.remote(ticket)

    async def _wait(self, loads: dict[asyncio.Future[None], Actor], urgent: bool) -> None:
        pending = set(loads)
        while pending:
            done, pending = await asyncio.wait(
                pending, timeout=PULSE_SECONDS, return_when=asyncio.FIRST_EXCEPTION
            )
            for load in done:
                load.result()
            for actor in filter(self._hangs, (loads[load] for load in pending)):
                reason = f"read no expert for {self._patience:g} s"
                if urgent:  # otherwise it is worth more for the experts that it still serves
                    self._roster.condemn(actor.id, f"it {reason}")
                raise MoerayError(f"Actor {actor.id} {reason}.")

    def _hangs(self, actor: Actor) -> bool:
        """Not in the first load, which finds memory for all experts before it reads one."""
        return bool(self._ledger.version) and actor.is_loading and actor.stall >= self._patience
