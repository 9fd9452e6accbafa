"""Chooses placements for the live pool, from its recent load, and has them carried out."""

from collections import Counter
from dataclasses import dataclass, replace

import numpy as np

from expert_actors.placement.cover import cover
from expert_actors.placement.measures import Loads, Placement, StoreCapacity, count_moves, imbalance
from expert_actors.pool.actor_manager import ActorManager
from expert_actors.pool.capacity import Capacity
from expert_actors.pool.cluster import Planner
from expert_actors.pool.mover import Mover
from expert_actors.pool.policy import LoadHistory, is_worth_moving
from expert_actors.table import ActorInfo, Location
from moeray.errors import StartupError
from moeray.results import Rebalance


@dataclass(frozen=True)
class _Stores:
    """The stores of some actors, in the planner's terms."""

    names: list[str]
    capacities: list[StoreCapacity]
    placement: Placement  # as it is now
    copies: int  # of each expert: as many as are wanted and fit


class Balancer:
    """Decides which store has which experts: at the start, after a loss, and as the load shifts."""

    def __init__(
        self,
        manager: ActorManager,
        mover: Mover,
        capacity: Capacity,
        history: LoadHistory,
        planner: Planner,
    ) -> None:
        self._replicas = capacity.settings.expert_replicas
        self._manager = manager
        self._mover = mover
        self._capacity = capacity
        self._history = history
        self._planner = planner

    def imbalance(self) -> float:
        stores = self._stores_of(self._manager.infos("ready", "draining"))
        if not stores.names:
            return 1.0
        return imbalance(self._history.loads(), stores.capacities, stores.placement)

    async def place_first(self) -> None:
        """Loads the experts of a pool that is starting."""
        actors = self._manager.infos("ready")
        if shortfall := self._capacity.shortfall(actors, self._replicas):
            raise StartupError(shortfall)
        stores = self._stores_of(actors)
        await self._cover(stores, stores.copies)

    async def repair(self) -> None:
        """Loads one copy of each missing expert. Without room, that waits for a replacement."""
        answering = self._manager.infos("ready", "draining")
        sound = [actor for actor in answering if actor.store not in self._mover.loader.failing]
        for actors in sound, answering:
            stores = self._stores_of(actors, self._memory_of_others(actors))
            if stores.copies:
                await self._cover(stores, copies=1)
                return
        all_answer = len(answering) == len(self._manager.actors)
        if all_answer and len(answering) >= self._manager.wanted:  # no replacement is coming
            raise StartupError(self._capacity.shortfall(answering, 1))

    async def refit(self) -> None:
        """Fits the placement to a changed set of actors."""
        actors = self._manager.infos("ready")
        stores = self._stores_of(actors)
        if not stores.copies:
            raise StartupError(self._capacity.shortfall(actors, 1))
        placement = await self._plan(self._history.loads(), stores)
        # Those that leave a GPU let go wave by wave, because its other actors need their memory.
        leaving = [actor.store for actor in self._manager.infos("draining") if actor.gpu_memory]
        target = dict.fromkeys(leaving, self._mover.nothing)
        target.update(zip(stores.names, placement, strict=True))
        await self._mover.move(target, urgent=False)

    async def rebalance(self, loads: Loads | None, dry_run: bool) -> Rebalance:
        """Balances for `loads`, or without them for the recent load."""
        if loads is None:
            loads = self._history.loads()
        stores = self._stores_of(self._manager.infos("ready"))
        result, placement = await self._propose(loads, stores)
        if not dry_run:
            await self._move(stores, placement, urgent=False)
        return result

    async def rebalance_if_worthwhile(self, max_utilization: float) -> Rebalance | None:
        def pays(before: float, after: float, moves: int) -> bool:
            moved_bytes = moves * self._capacity.model.expert_bytes
            return is_worth_moving(before, after, max_utilization, moved_bytes)

        if not self._history.has_enough_tokens:
            return None
        if not pays(self.imbalance(), after=1.0, moves=0):  # not even at its best
            return None
        stores = self._stores_of(self._manager.infos("ready"))
        result, placement = await self._propose(self._history.loads(), stores)
        if not pays(result.imbalance_before, result.imbalance_after, result.moves):
            return None
        await self._move(stores, placement, urgent=False)
        return result

    def _memory_of_others(self, actors: list[ActorInfo]) -> Counter[Location]:
        """The bytes that all other actors take on each device. One that is late keeps its own."""
        memory: Counter[Location] = Counter()
        for other in self._manager.infos("ready", "draining", "late"):
            if other not in actors:
                experts = int(self._mover.contents(other.store).sum())
                memory[other.location] += experts * self._capacity.model.expert_bytes
        return memory

    def _stores_of(
        self, actors: list[ActorInfo], withheld: Counter[Location] | None = None
    ) -> _Stores:
        capacity = replace(self._capacity, withheld=withheld or {})
        stores = capacity.stores(actors, self._history.speeds())
        placement = np.array([self._mover.contents(name) for name in stores])
        copies = capacity.copies(actors, self._replicas)
        return _Stores(list(stores), list(stores.values()), placement, copies)

    async def _cover(self, stores: _Stores, copies: int) -> None:
        placement = cover(self._history.loads(), stores.capacities, stores.placement, copies)
        await self._move(stores, placement, urgent=True)

    async def _plan(self, loads: Loads, stores: _Stores) -> Placement:
        return await self._planner(loads, stores.capacities, stores.placement, stores.copies)

    async def _propose(self, loads: Loads, stores: _Stores) -> tuple[Rebalance, Placement]:
        placement = await self._plan(loads, stores)
        before = imbalance(loads, stores.capacities, stores.placement)
        after = imbalance(loads, stores.capacities, placement)
        return Rebalance(before, after, count_moves(stores.placement, placement)), placement

    async def _move(self, stores: _Stores, placement: Placement, urgent: bool) -> None:
        await self._mover.move(dict(zip(stores.names, placement, strict=True)), urgent)
