"""Changes what the actors hold while they serve: load, then publish, and only then drop.

Any of these may be cancelled, or fail. The table that was last published then still serves.
"""

import asyncio
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from expert_actors.pool.actor_manager import ActorManager
from expert_actors.pool.capacity import Capacity
from expert_actors.pool.cluster import Cluster
from expert_actors.pool.errors import ClusterError
from expert_actors.pool.futures import gather_or_cancel
from expert_actors.pool.loader import Loader
from expert_actors.pool.managed_actor import ManagedActor
from expert_actors.pool.publisher import TablePublisher
from expert_actors.pool.state import PoolState
from expert_actors.table import PoolFacts, PoolTable
from moeray.experts.address import ExpertMask
from moeray.machine import GIB

_WAVE_LAYERS = 4  # a store has both its old and its new experts for this many layers at a time
_REPAIR_WAVE_BYTES = 2 * GIB  # for a store; about the most that an interruption makes it read twice
_RETIRE_SECONDS = 2.0
_LAST_HOP_SECONDS = 0.05  # for a hop that a router sent just before it took the new table


class Mover:
    """Moves experts between stores in waves of a few layers, and builds the routers' table.

    A store's *contents* are the experts that it is known to have loaded. An actor *holds* the
    experts that it accepts hops for. An expert's memory is freed only when no actor holds it.
    """

    def __init__(
        self,
        state: PoolState,
        manager: ActorManager,
        capacity: Capacity,
        publisher: TablePublisher,
        cluster: Cluster,
    ) -> None:
        self.problem: str | None = None  # why the missing experts cannot be brought back
        self.loader = Loader(state, manager, capacity.settings.failover_timeout)
        self.nothing: ExpertMask = np.zeros(capacity.model.spec.grid, np.bool_)
        self._state = state
        self._manager = manager
        self._capacity = capacity
        self._publisher = publisher
        self._cluster = cluster
        # What each actor is known to hold, and on how many threads.
        self._held = {info.id: (self.contents(info.store), 0) for info in state.actors.values()}
        self._unfreed = set(state.contents)  # stores that may have more than their contents
        self._published: object = None  # a summary of the last table

    def contents(self, store: str) -> ExpertMask:
        return self._state.contents.get(store, self.nothing)

    def missing(self) -> ExpertMask:
        """The experts that no actor which answers has."""
        present = self.nothing
        for actor in self._manager.answering():
            present = present | self.contents(actor.store)
        return ~present

    async def move(self, target: Mapping[str, ExpertMask], urgent: bool) -> None:
        """Brings each store in `target` to those contents. What each wave loads is kept."""
        changes = [self.nothing, *(experts != self.contents(s) for s, experts in target.items())]
        layers = np.flatnonzero(np.any(changes, axis=(0, 2)))
        size = self._urgent_wave_layers(changes) if urgent else _WAVE_LAYERS
        for start in range(0, len(layers), size):
            wave, changed = layers[start : start + size], {}
            for store, experts in target.items():
                contents = self.contents(store).copy()
                if (contents[wave] != experts[wave]).any():
                    contents[wave] = experts[wave]
                    changed[store] = contents
            await self._move_wave(changed, urgent)

    async def publish(self) -> None:
        """Has the actors hold what their stores have gained, and tells the routers what is new."""
        self._track_stores()
        self._held = {n: held for n, held in self._held.items() if n in self._manager.actors}
        self._state.repair.note_missing(int(self.missing().sum()))
        idle = [actor for actor in self._manager.answering() if not actor.is_loading]
        await gather_or_cancel(self._hold_more(actor) for actor in idle)
        self._publish_if_changed()

    async def free_unused(self) -> None:
        """Frees what stores no longer need, once all their actors have stopped holding it."""
        late = {actor.store for actor in self._manager.in_state("late")}
        for store in sorted(self._unfreed - late):
            actors = self._manager.answering(store)
            if any(actor.is_loading for actor in actors):
                continue  # an abandoned load has yet to stop, and it may hang
            if actors:
                await self._wait_for_routers()
                await gather_or_cancel(self._hold(actor, self.contents(store)) for actor in actors)
                self._state.version += 1  # past that of any load that was given up
                self._state.save(self._cluster)
                await actors[0].client.keep_only(self.contents(store), self._state.version)
                self._unfreed.discard(store)

    def can_retire(self, actors: list[ManagedActor]) -> bool:
        """Whether others run every expert. One that is loading may not hold its store's yet."""
        others = [actor for actor in self._manager.answering() if actor not in actors]
        return bool(np.any([self.nothing, *map(self._routable, others)], axis=0).all())

    async def retire(self, actors: list[ManagedActor]) -> None:
        """Ends actors whose experts others have."""
        for actor in actors:
            self._manager.remove(actor)
        try:
            await self.publish()
            await self._wait_for_routers()
            # `hold` returns after the hop in flight. It needs a timeout, as no heartbeats are left.
            with suppress(TimeoutError, ClusterError):
                async with asyncio.timeout(_RETIRE_SECONDS):
                    await asyncio.gather(*(a.client.hold(self.nothing, 1) for a in actors))
        finally:
            for actor in actors:
                actor.client.kill()

    def _track_stores(self) -> None:
        """Forgets the stores that have no actor left, and takes note of new ones.

        A store that is new here need not be empty. An earlier supervisor may have begun to fill it,
        or its actor may have joined it just as the last of its other actors died.
        """
        stores = {info.store for info in self._state.actors.values()}
        self._unfreed = (self._unfreed & stores) | (stores - self._state.contents.keys())
        self._state.contents = {store: self.contents(store) for store in stores}

    async def _move_wave(self, target: Mapping[str, ExpertMask], urgent: bool) -> None:
        self._unfreed.update(target)
        added = {store: experts & ~self.contents(store) for store, experts in target.items()}
        await gather_or_cancel(self.loader.load(s, experts, urgent) for s, experts in added.items())
        if self._state.has_served:
            self._state.moves += sum(int(experts.sum()) for experts in added.values())
        self._state.contents.update(target)
        self.problem = None
        await self.publish()
        await self.free_unused()

    def _urgent_wave_layers(self, changes: list[ExpertMask]) -> int:
        """The first load is one wave, because routers begin with the first table."""
        if not self._state.has_served:
            return len(self.nothing)
        experts_in_a_layer = int(np.sum(changes, axis=2).max(initial=1))
        layer_bytes = experts_in_a_layer * self._capacity.model.expert_bytes
        return max(1, _REPAIR_WAVE_BYTES // layer_bytes)

    def _publish_if_changed(self) -> None:
        state = self._state
        actors = [actor for actor in self._manager.actors.values() if actor.info]
        routable = [self._routable(actor) for actor in actors]
        placement = np.array(routable, np.bool_).reshape(-1, *self.nothing.shape)
        if self.problem and placement.any(axis=0).all():
            self.problem = None
        counts = state.moves, state.rebalances, state.restarts
        states = [(actor.id, actor.state) for actor in actors]
        summary = states, placement.tobytes(), counts, self.problem, state.wanted_actors
        if summary == self._published:
            return
        self._published = summary
        state.version += 1
        state.save(self._cluster)
        ready = self._manager.infos("ready")
        facts = PoolFacts(
            state.wanted_actors,
            self._capacity.survives_actor_loss(ready),
            self._capacity.survives_node_loss(ready),
            *counts,
        )
        table = PoolTable(state.version, self._manager.for_table(), placement, facts, self.problem)
        self._publisher.publish(table)

    def _routable(self, actor: ManagedActor) -> ExpertMask:
        """The experts that routers may send to `actor`: those that it holds, and will keep."""
        if actor.state in ("starting", "late") or actor.id not in self._held:
            return self.nothing
        held, _ = self._held[actor.id]
        return held & self.contents(actor.store)

    async def _hold_more(self, actor: ManagedActor) -> None:
        """Has `actor` hold its store's contents too, unless it does and its threads are right."""
        held, threads = self._held.get(actor.id, (self.nothing, 0))
        experts = held | self.contents(actor.store)
        if threads != self._threads(actor) or (experts != held).any():
            await self._hold(actor, experts)

    async def _hold(self, actor: ManagedActor, experts: ExpertMask) -> None:
        """Has `actor` hold exactly `experts`."""
        held, _ = self._held.get(actor.id, (self.nothing, 0))
        threads = self._threads(actor)
        self._held[actor.id] = held & experts, 0  # all that is certain if this is cancelled
        await actor.client.hold(experts, threads)
        self._held[actor.id] = experts, threads

    def _threads(self, actor: ManagedActor) -> int:
        """A node's CPU actors divide its cores among them."""
        assert actor.info
        answering = self._manager.answering()
        neighbours = sum(other.reservation == actor.reservation for other in answering)
        return max(1, actor.info.cores // max(neighbours, 1))

    async def _wait_for_routers(self) -> None:
        await self._publisher.wait_until_read()
        await asyncio.sleep(_LAST_HOP_SECONDS)
