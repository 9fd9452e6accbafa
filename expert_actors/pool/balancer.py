"""Plans for the live pool, from its recent load, and has the plans carried out."""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from expert_actors.background import run_at_low_priority
from expert_actors.placement.cover import cover
from expert_actors.placement.measures import Loads, Placement, StoreCapacity, count_moves, imbalance
from expert_actors.placement.planner import plan_placement
from expert_actors.pool.actor_manager import ActorManager
from expert_actors.pool.capacity import Capacity
from expert_actors.pool.mover import Mover
from expert_actors.pool.policy import LoadHistory, is_worth_moving
from expert_actors.table import ActorInfo, Location, PoolSettings
from moeray.errors import StartupError
from moeray.results import Rebalance


@dataclass(frozen=True)
class _PlannerInput:
    """Some actors as the planner sees them."""

    names: list[str]
    capacities: list[StoreCapacity]
    placement: Placement
    copies: int  # as many as are wanted and fit


class Balancer:
    def __init__(
        self, settings: PoolSettings, manager: ActorManager, mover: Mover, capacity: Capacity
    ) -> None:
        self.history = LoadHistory(*capacity.model.spec.grid, time.monotonic())
        self._replicas = settings.expert_replicas
        self._manager = manager
        self._mover = mover
        self._capacity = capacity

    def observe(self) -> None:
        self.history.observe({a.id: a.totals for a in self._manager.staying() if a.totals})

    def imbalance(self) -> float:
        stores = self._planner_input(self._manager.infos("ready", "draining"))
        return (
            imbalance(self.history.loads(), stores.capacities, stores.placement)
            if stores.names
            else 1
        )

    async def place_first(self) -> None:
        infos = self._manager.infos("ready")
        if shortfall := self._capacity.shortfall(infos, self._replicas):
            raise StartupError(shortfall)
        stores = self._planner_input(infos)
        await self._cover(stores, stores.copies)

    async def repair(self) -> None:
        """Load one copy of each missing expert. Without room, wait for a replacement."""
        infos = self._manager.infos("ready", "draining")
        sound = [info for info in infos if info.store not in self._mover.loader.failing]
        for chosen in sound, infos:
            if (stores := self._planner_input(chosen, self._withheld_from(chosen))).copies:
                return await self._cover(stores, 1)
        if len(infos) == len(self._manager.actors) >= self._manager.wanted:
            raise StartupError(self._capacity.shortfall(infos, 1))
        return None

    async def refit(self) -> None:
        """Fit the placement to a changed set of actors."""
        infos = self._manager.infos("ready")
        if not (stores := self._planner_input(infos)).copies:
            raise StartupError(self._capacity.shortfall(infos, 1))
        target = dict(zip(stores.names, await _plan(self.history.loads(), stores), strict=True))
        # Those that leave a GPU let go wave by wave, because its other actors need their memory.
        leaving = [info.store for info in self._manager.infos("draining") if info.gpu_memory]
        await self._mover.move(dict.fromkeys(leaving, self._mover.nothing) | target, urgent=False)

    async def rebalance(self, loads: Loads | None, dry_run: bool) -> Rebalance:
        stores = self._planner_input(self._manager.infos("ready"))
        result, placement = await _propose(self.history.loads() if loads is None else loads, stores)
        if not dry_run:
            await self._carry_out(stores, placement)
        return result

    async def rebalance_if_worthwhile(self, max_utilization: float) -> Rebalance | None:
        def pays(before: float, after: float, moves: int) -> bool:
            moved_bytes = moves * self._capacity.model.expert_bytes
            return is_worth_moving(before, after, max_utilization, moved_bytes)

        if not (self.history.has_enough_tokens and pays(self.imbalance(), 1.0, 0)):
            return None
        stores = self._planner_input(self._manager.infos("ready"))
        result, placement = await _propose(self.history.loads(), stores)
        if not pays(result.imbalance_before, result.imbalance_after, result.moves):
            return None
        await self._carry_out(stores, placement)
        return result

    def _withheld_from(self, infos: list[ActorInfo]) -> Counter[Location]:
        """An actor that is late still has its memory."""
        withheld: Counter[Location] = Counter()
        for other in self._manager.infos("ready", "draining", "late"):
            if other not in infos:
                experts = int(self._mover.contents(other.store).sum())
                withheld[other.location] += experts * self._capacity.model.expert_bytes
        return withheld

    def _planner_input(
        self, infos: list[ActorInfo], withheld: Counter[Location] | None = None
    ) -> _PlannerInput:
        capacity = replace(self._capacity, withheld=withheld or {})
        capacities = capacity.stores(infos, self.history.speeds())
        placement = np.array([self._mover.contents(store) for store in capacities])
        copies = capacity.copies(infos, self._replicas)
        return _PlannerInput(list(capacities), list(capacities.values()), placement, copies)

    async def _cover(self, stores: _PlannerInput, copies: int) -> None:
        placement = cover(self.history.loads(), stores.capacities, stores.placement, copies)
        await self._carry_out(stores, placement, urgent=True)

    async def _carry_out(
        self, stores: _PlannerInput, placement: Placement, urgent: bool = False
    ) -> None:
        await self._mover.move(dict(zip(stores.names, placement, strict=True)), urgent)


async def _plan(loads: Loads, stores: _PlannerInput) -> Placement:
    work = partial(plan_placement, loads, stores.capacities, stores.placement, stores.copies)
    return await asyncio.to_thread(run_at_low_priority, work)


async def _propose(loads: Loads, stores: _PlannerInput) -> tuple[Rebalance, Placement]:
    placement = await _plan(loads, stores)
    before, after = (imbalance(loads, stores.capacities, p) for p in (stores.placement, placement))
    return Rebalance(before, after, count_moves(stores.placement, placement)), placement
