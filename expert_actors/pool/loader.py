"""Has a store's actors read experts, and gives up if they hang."""

import asyncio
import secrets

import numpy as np
from ray.exceptions import ActorUnavailableError, RayTaskError

from expert_actors.pool.actor_manager import HEARTBEAT_SECONDS, Actor, ActorManager
from expert_actors.pool.futures import as_future
from expert_actors.pool.state import PoolState
from moeray.errors import MoerayError
from moeray.experts.address import ExpertMask

_MIN_STALL_TIMEOUT_SECONDS = 15.0  # a GPU's actor may first wait for memory


class Loader:
    def __init__(self, state: PoolState, manager: ActorManager, failover_timeout: float) -> None:
        self.failing: set[str] = set()  # stores whose last load failed
        self._state = state
        self._manager = manager
        self._stall_timeout = max(failover_timeout, _MIN_STALL_TIMEOUT_SECONDS)

    async def load(self, store: str, experts: ExpertMask, urgent: bool) -> None:
        """The store's actors share the reading. If this fails or is cancelled, they all stop."""
        if not (answering := self._manager.answering(store)):
            raise ActorUnavailableError("No actor of the store answers.", None)
        actors = [actor for actor in answering if not self._hangs(actor)] or answering
        runs = np.array_split(np.flatnonzero(experts), len(actors))
        version, load_id = self._state.version + 1, secrets.token_hex(8)
        loads: dict[asyncio.Future[None], Actor] = {}
        try:
            for actor, run in zip(actors, runs, strict=True):
                if len(run):
                    part = np.isin(np.arange(experts.size), run).reshape(experts.shape)
                    if not actor.is_loading:
                        actor.stall = 0.0
                    actor.load = as_future(actor.handle.load.remote(part, version, urgent, load_id))
                    loads[actor.load] = actor
            await self._wait(loads, urgent)
            self.failing.discard(store)
        except (RayTaskError, MoerayError):
            self.failing.add(store)
            raise
        finally:
            for load, actor in loads.items():
                if not load.done():
                    actor.handle.abandon.remote(load_id)

    async def _wait(self, loads: dict[asyncio.Future[None], Actor], urgent: bool) -> None:
        pending = set(loads)
        while pending:
            done, pending = await asyncio.wait(
                pending, timeout=HEARTBEAT_SECONDS, return_when=asyncio.FIRST_EXCEPTION
            )
            for load in done:
                load.result()
            for actor in filter(self._hangs, (loads[load] for load in pending)):
                reason = f"read no expert for {self._stall_timeout:g} s"
                if urgent:  # otherwise it is worth more for the experts that it still serves
                    self._manager.kill(actor.id, f"it {reason}")
                raise MoerayError(f"Actor {actor.id} {reason}.")

    def _hangs(self, actor: Actor) -> bool:
        """Not in the first load, which finds memory for all experts before it reads one."""
        return bool(self._state.version) and actor.is_loading and actor.stall >= self._stall_timeout
