"""Plans for the live pool, from its recent load, and has the plans carried out."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from expert_actors.background import gently
from expert_actors.placement.cover import cover
from expert_actors.placement.measures import Loads, Placement, StoreCapacity, count_moves, imbalance
from expert_actors.placement.planner import plan
from expert_actors.pool.actor_manager import ActorManager
from expert_actors.pool.capacity import Capacity
from expert_actors.pool.mover import Mover
from expert_actors.pool.policy import History, is_worth_moving
from expert_actors.table import ActorInfo, Location, PoolSettings
from moeray.errors import StartupError
from moeray.results import Rebalance


@dataclass(frozen=True)
class _Stores:
    """Some actors as the planner sees them."""

    names: list[str]
    holders: list[StoreCapacity]
    placement: Placement
    copies: int  # as many as are wanted and fit


class Balancer:
    def __init__(
        self, settings: PoolSettings, roster: ActorManager, mover: Mover, capacity: Capacity
    ) -> None:
        self.history = History(*capacity.model.spec.grid, time.monotonic())
        self._replicas = settings.expert_replicas
        self._roster = roster
        self._mover = mover
        self._capacity = capacity

    def observe(self) -> None:
        self.history.observe({a.id: a.totals for a in self._roster.staying() if a.totals})

    def imbalance(self) -> float:
        stores = self._stores(self._roster.infos("ready", "draining"))
        return (
            imbalance(self.history.loads(), stores.holders, stores.placement) if stores.names else 1
        )

    async def place_first(self) -> None:
        infos = self._roster.infos("ready")
        if shortfall := self._capacity.shortfall(infos, self._replicas):
            raise StartupError(shortfall)
        stores = self._stores(infos)
        await self._cover(stores, stores.copies)

    async def repair(self) -> None:
        """Load one copy of each missing expert. Without room, wait for a replacement."""
        infos = self._roster.infos("ready", "draining")
        sound = [info for info in infos if info.store not in self._mover.loader.failing]
        for chosen in sound, infos:
            if (stores := self._stores(chosen, self._withheld_from(chosen))).copies:
                return await self._cover(stores, 1)
        if len(infos) == len(self._roster.actors) >= self._roster.wanted:
            raise StartupError(self._capacity.shortfall(infos, 1))
        return None

    async def settle(self) -> None:
        """Fit the placement to a changed set of actors."""
        infos = self._roster.infos("ready")
        if not (stores := self._stores(infos)).copies:
            raise StartupError(self._capacity.shortfall(infos, 1))
        target = dict(zip(stores.names, await _plan(self.history.loads(), stores), strict=True))
        # Those that leave a GPU let go wave by wave, because its other actors need their memory.
        leaving = [info.store for info in self._roster.infos("draining") if info.gpu_memory]
        await self._mover.move(dict.fromkeys(leaving, self._mover.nothing) | target, urgent=False)

    async def rebalance(self, loads: Loads | None, dry_run: bool) -> Rebalance:
        stores = self._stores(self._roster.infos("ready"))
        result, placement = await _propose(self.history.loads() if loads is None else loads, stores)
        if not dry_run:
            await self._carry_out(stores, placement)
        return result

    async def rebalance_if_worthwhile(self, busiest_share: float) -> Rebalance | None:
        def pays(before: float, after: float, moves: int) -> bool:
            moved_bytes = moves * self._capacity.model.expert_bytes
            return is_worth_moving(before, after, busiest_share, moved_bytes)

        if not (self.history.is_telling and pays(self.imbalance(), 1.0, 0)):
            return None
        stores = self._stores(self._roster.infos("ready"))
        result, placement = await _propose(self.history.loads(), stores)
        if not pays(result.imbalance_before, result.imbalance_after, result.moves):
            return None
        await self._carry_out(stores, placement)
        return result

    def _withheld_from(self, infos: list[ActorInfo]) -> Counter[Location]:
        """An actor that is late still has its memory."""
        withheld: Counter[Location] = Counter()
        for other in self._roster.infos("ready", "draining", "late"):
            if other not in infos:
                experts = int(self._mover.contents(other.store).sum())
                withheld[other.location] += experts * self._capacity.model.expert_bytes
        return withheld

    def _stores(self, infos: list[ActorInfo], withheld: Counter[Location] | None = None) -> _Stores:
        capacity = replace(self._capacity, withheld=withheld or {})
        holders = capacity.holders(infos, self.history.speeds())
        placement = np.array([self._mover.contents(store) for store in holders])
        copies = capacity.copies(infos, self._replicas)
        return _Stores(list(holders), list(holders.values()), placement, copies)

    async def _cover(self, stores: _Stores, copies: int) -> None:
        placement = cover(self.history.loads(), stores.holders, stores.placement, copies)
        await self._carry_out(stores, placement, urgent=True)

    async def _carry_out(self, stores: _Stores, placement: Placement, urgent: bool = False) -> None:
        await self._mover.move(dict(zip(stores.names, placement, strict=True)), urgent)


async def _plan(loads: Loads, stores: _Stores) -> Placement:
    work = partial(plan, loads, stores.holders, stores.placement, stores.copies)
    return await asyncio.to_thread(gently, work)


async def _propose(loads: Loads, stores: _Stores) -> tuple[Rebalance, Placement]:
    placement = await _plan(loads, stores)
    before, after = (imbalance(loads, stores.holders, p) for p in (stores.placement, placement))
    return Rebalance(before, after, count_moves(stores.placement, placement)), placement
