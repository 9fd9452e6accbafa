"""Changes what the actors hold while they serve: load, then publish, and only then drop.

Any step may be cancelled, or fail. The table that was last published then still serves.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import ray
from ray.exceptions import RayError

from expert_actors.pool.actor_manager import Actor, ActorManager
from expert_actors.pool.capacity import Capacity
from expert_actors.pool.futures import gather_or_cancel
from expert_actors.pool.loader import Loader
from expert_actors.pool.publisher import TablePublisher
from expert_actors.pool.state import PoolState
from expert_actors.table import PoolFacts, PoolTable
from moeray.experts.address import ExpertMask
from moeray.machine import GIB

_WAVE_LAYERS = 4  # a store has both its old and its new experts for this many layers at a time
_REPAIR_WAVE_BYTES = 2 * GIB  # for a store; about the most that a setback makes it read twice
_RETIRE_SECONDS = 2.0
_LAST_HOP_SECONDS = 0.05  # for a hop that a router sent just before it took the new table


class Mover:
    def __init__(self, state: PoolState, manager: ActorManager, capacity: Capacity) -> None:
        self.publisher = TablePublisher()
        self.problem: str | None = None
        self.loader = Loader(state, manager, capacity.settings.failover_timeout)
        self._state = state
        self._manager = manager
        self._capacity = capacity
        self.nothing: ExpertMask = np.zeros(capacity.model.spec.grid, np.bool_)
        # What each actor is known to serve, and on how many threads.
        self._serving = {n: (self.contents(info.store), 0) for n, info in state.actors.items()}
        self._unfreed = set(state.contents)  # stores that may have more than their contents
        self._published: object = None

    def contents(self, store: str) -> ExpertMask:
        return self._state.contents.get(store, self.nothing)

    def missing(self) -> ExpertMask:
        """The experts that no actor which answers has."""
        present = [self.contents(info.store) for info in self._manager.infos("ready", "draining")]
        return np.asarray(~np.any([self.nothing, *present], axis=0))

    async def move(self, target: Mapping[str, ExpertMask], urgent: bool) -> None:
        """Bring each store in `target` to those contents. What each wave loads is kept."""
        changes = [self.nothing, *(experts != self.contents(s) for s, experts in target.items())]
        layers = np.flatnonzero(np.any(changes, axis=(0, 2)))
        size = self._urgent_wave_layers(changes) if urgent else _WAVE_LAYERS
        for start in range(0, len(layers), size):
            wave = np.isin(np.arange(len(self.nothing)), layers[start : start + size])[:, None]
            after_wave = {
                s: np.where(wave, experts, self.contents(s)) for s, experts in target.items()
            }
            changed = {
                s for s, experts in after_wave.items() if (experts != self.contents(s)).any()
            }
            self._unfreed |= changed
            added = {store: after_wave[store] & ~self.contents(store) for store in changed}
            await gather_or_cancel(
                self.loader.load(s, experts, urgent) for s, experts in added.items()
            )
            if self._state.version:
                self._state.moves += sum(int(experts.sum()) for experts in added.values())
            self._state.contents |= after_wave
            self.problem = None
            await self.publish()
            await self.free_unused()

    async def publish(self) -> None:
        """Have the actors serve what their stores have gained, and tell the routers what is new."""
        stores = {info.store for info in self._state.actors.values()}
        self._state.contents = {s: c for s, c in self._state.contents.items() if s in stores}
        self._serving = {
            n: serving for n, serving in self._serving.items() if n in self._manager.actors
        }
        self._state.repair.note_missing(int(self.missing().sum()))
        free = [actor for actor in self._manager.answering() if not actor.is_loading]
        await gather_or_cancel(self._send_hold(actor, widen=True) for actor in free)

        actors, infos = self._manager.for_table(), self._manager.infos("ready")
        served = [self._served(self._manager.actors[actor.id]) for actor in actors]
        placement = np.array(served, np.bool_).reshape(-1, *self.nothing.shape)
        if placement.any(axis=0).all():
            self.problem = None
        state = self._state
        counts = state.moves, state.rebalances, state.restarts
        summary = [(m.id, m.state) for m in actors], placement.tobytes(), counts, self.problem
        if (summary, state.wanted_actors) != self._published:
            self._published = summary, state.wanted_actors
            state.version += 1
            state.save()
            facts = PoolFacts(
                state.wanted_actors,
                self._capacity.survives_actor_loss(infos),
                self._capacity.survives_node_loss(infos),
                *counts,
            )
            self.publisher.publish(PoolTable(state.version, actors, placement, facts, self.problem))

    async def free_unused(self) -> None:
        """Free what stores no longer need. All of a store's actors must first have let go of it."""
        for store in self._unfreed - {info.store for info in self._manager.infos("late")}:
            actors = self._manager.answering(store)
            if any(actor.is_loading for actor in actors):
                continue  # an abandoned load has yet to stop, and it may hang
            if actors:
                await self._wait_for_routers()
                await gather_or_cancel(self._send_hold(actor, widen=False) for actor in actors)
                self._state.version += 1  # past that of any load that was given up
                self._state.save()
                await actors[0].handle.keep_only.remote(self.contents(store), self._state.version)
            self._unfreed.discard(store)

    async def retire(self, actors: list[Actor]) -> None:
        """End actors whose experts others have."""
        for actor in actors:
            self._manager.remove(actor)
        try:
            await self.publish()
            await self._wait_for_routers()
            # `hold` returns after the hop in flight. Nobody takes these actors' pulse any more.
            with suppress(TimeoutError, RayError):
                async with asyncio.timeout(_RETIRE_SECONDS):
                    await asyncio.gather(*(a.handle.hold.remote(self.nothing, 1) for a in actors))
        finally:
            for actor in actors:
                ray.kill(actor.handle)

    def _urgent_wave_layers(self, changes: list[ExpertMask]) -> int:
        """The first load is one wave, because routers begin with the first table."""
        if not self._state.version:
            return len(self.nothing)
        experts_in_a_layer = int(np.sum(changes, axis=2).max(initial=1))
        layer_bytes = experts_in_a_layer * self._capacity.model.expert_bytes
        return max(1, _REPAIR_WAVE_BYTES // layer_bytes)

    def _served(self, actor: Actor) -> ExpertMask:
        if actor.state in ("starting", "late") or actor.id not in self._serving:
            return self.nothing
        return self._serving[actor.id][0] & self.contents(actor.store)

    async def _send_hold(self, actor: Actor, widen: bool) -> None:
        """Have it serve its store's contents, and with `widen` also whatever it serves now."""
        assert actor.info
        neighbours = sum(
            other.reservation == actor.reservation for other in self._manager.answering()
        )
        threads = max(1, actor.info.cores // max(neighbours, 1))
        old, old_threads = self._serving.get(actor.id, (self.nothing, 0))
        new = self.contents(actor.store) | (old & widen)
        if not widen or threads != old_threads or (new != old).any():
            self._serving[actor.id] = old & new, 0  # all that is certain if this is cancelled
            await actor.handle.hold.remote(new, threads)
            self._serving[actor.id] = new, threads

    async def _wait_for_routers(self) -> None:
        await self.publisher.wait_until_read()
        await asyncio.sleep(_LAST_HOP_SECONDS)
