"""The pool's control loop. It does one thing at a time, the most urgent first."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from expert_actors.pool.actor_manager import ActorManager, back_off
from expert_actors.pool.balancer import Balancer
from expert_actors.pool.capacity import Capacity
from expert_actors.pool.cluster import Clock, Cluster, Planner
from expert_actors.pool.errors import ActorLost, ClusterError, is_foreseen, user_error
from expert_actors.pool.mover import Mover
from expert_actors.pool.policy import LoadHistory
from expert_actors.pool.publisher import TablePublisher
from expert_actors.pool.scaler import Scaler
from expert_actors.pool.state import PoolState
from moeray.errors import MoerayError
from moeray.results import Rebalance

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2


@dataclass
class _Command:
    """Work that a caller waits for. It runs once the pool is steady, and again if interrupted."""

    work: Callable[[], Awaitable[Any]]
    outcome: asyncio.Future[Any] = field(default_factory=asyncio.Future)

    @property
    def is_pending(self) -> bool:
        """Whether it has no outcome yet, and its caller still waits."""
        return not self.outcome.done()


class Reconciler:
    """Compares the pool with what is wanted, several times a second, and closes the gap."""

    def __init__(
        self,
        state: PoolState,
        manager: ActorManager,
        capacity: Capacity,
        cluster: Cluster,
        clock: Clock,
        planner: Planner,
    ) -> None:
        self._settings = capacity.settings
        self._state = state
        self._manager = manager
        self._capacity = capacity
        self._cluster = cluster
        self._clock = clock
        self.publisher = TablePublisher(clock)
        self.history = LoadHistory(*capacity.model.spec.grid, clock())
        self._mover = Mover(state, manager, capacity, self.publisher, cluster)
        self.balancer = Balancer(manager, self._mover, capacity, self.history, planner)
        self.scaler = Scaler(state, manager, capacity, cluster)
        self.start_failure: MoerayError | None = None  # why the pool will never serve
        self._command: _Command | None = None
        self._failures = 0  # in a row
        self._last_failure = ""
        self._next_review = clock() + self._settings.rebalance_interval

    async def run(self) -> None:
        """A lost or late actor cancels whatever is under way, which may be waiting for it."""
        interrupted = self._manager.interrupted
        while not self.start_failure:
            interrupted.clear()
            work = asyncio.create_task(self._reconcile_repeatedly())
            interruption = asyncio.create_task(interrupted.wait())
            await asyncio.wait([work, interruption], return_when=asyncio.FIRST_COMPLETED)
            work.cancel()
            interruption.cancel()
            await asyncio.wait([work, interruption])
            if interrupted.is_set():
                self._state.repair.note_interruption()

    async def when_steady(self, work: Callable[[], Awaitable[Any]]) -> Any:
        """Runs `work` once the pool is whole and has its wanted size. It takes one at a time."""
        self._command = command = _Command(work)
        if self._failures:
            self._manager.interrupted.set()  # cut the back-off short
        try:
            return await command.outcome
        except asyncio.CancelledError:
            if not self._mover.missing().any():  # a repair goes on
                self._manager.interrupted.set()
            raise
        finally:
            self._command = None

    def note_placed_for(self, actors: set[int]) -> None:
        """The placement is made again whenever the ready actors are not these."""
        self._state.placed_for = actors
        self._state.save(self._cluster)

    async def _reconcile_repeatedly(self) -> None:
        # A task group can swallow a cancellation, if one of its tasks fails at the same moment.
        while not (self.start_failure or self._manager.interrupted.is_set()):
            try:
                await self._reconcile()
                self._failures, self._last_failure = 0, ""
            except ActorLost:
                pass  # its heartbeat is about to fail too
            except Exception as error:
                self._log_failure(error)
                self._failures += 1
                self._state.repair.note_interruption()
                await self._report_failure(user_error(error), persistent=self._failures > 1)
            await asyncio.sleep(_TICK_SECONDS + back_off(self._failures))

    async def _reconcile(self) -> None:
        manager = self._manager
        if failure := manager.failure:
            manager.failure = None
            has_room = self._capacity.copies(manager.infos("ready", "draining"), 1)
            await self._report_failure(failure, persistent=not has_room)
        self.scaler.start_draining(self.scaler.surplus(manager.wanted))
        manager.start_missing()
        self.history.observe({a.id: a.totals for a in manager.staying() if a.totals})
        if not self._state.has_served:
            await self._start_serving()
            return

        await self._mover.publish()
        if self._mover.missing().any():
            self._state.placed_for.clear()
            await self.balancer.repair()
        elif not manager.in_state("starting", "late"):
            self._drain_hung_actors()
            await self._improve()
            await self._mover.free_unused()

    async def _start_serving(self) -> None:
        """Loads the experts, once all actors are ready and their room is known."""
        settings, manager = self._settings, self._manager
        if settings.router_gpu_bytes and len(self._state.routers) < settings.routers:
            return  # actors must leave room on the routers' GPUs
        if len(manager.in_state("ready")) == manager.wanted:
            await self.balancer.place_first()
            await self._mover.publish()
            self.note_placed_for(set(manager.actors))

    def _drain_hung_actors(self) -> None:
        """Such an actor still runs hops, but it cannot load, and its store cannot free."""
        for actor in self._manager.in_state("ready"):
            if self._mover.loader.hangs(actor):
                self._manager.set_draining(actor, True)  # it serves until its replacement does
                logger.warning("Draining actor %s, because a load hangs in it.", actor.label)

    async def _improve(self) -> None:
        """Makes the most urgent change to a pool that has every expert, and whose actors answer."""
        manager, mover = self._manager, self._mover
        ready = {actor.id for actor in manager.in_state("ready")}
        leaving = manager.in_state("draining")
        empty = [actor for actor in leaving if not mover.contents(actor.store).any()]
        if empty:
            await mover.retire(empty)  # as after a failed scale-up, when other loads may fail too
        elif leaving and len(ready) < manager.wanted:
            pass  # they serve until their replacements do
        elif ready != self._state.placed_for:
            routers = dict(self._state.routers)
            await self.balancer.refit()
            if leaving:
                if not mover.can_retire(leaving):
                    return
                await mover.retire(leaving)
            self.note_placed_for(ready if routers == self._state.routers else set())
        elif leaving:
            self._state.placed_for.clear()
        elif self._command and self._command.is_pending and len(ready) == manager.wanted:
            await self._run_command(self._command)
        elif self._clock() > self._next_review:
            await self._review()

    async def _run_command(self, command: _Command) -> None:
        result = await command.work()
        await self._mover.publish()
        await self.publisher.wait_until_read()
        if command.is_pending:
            command.outcome.set_result(result)

    async def _review(self) -> None:
        """Rebalances, scales and spreads the actors, as the last interval's load calls for."""
        now = self._clock()
        self._next_review = now + self._settings.rebalance_interval
        utilizations = self.history.utilizations(now)
        if self._settings.rebalance:
            result = await self.balancer.rebalance_if_worthwhile(max(utilizations))
            if result:
                self._state.rebalances += 1
                log_rebalance(result, "for the recent load")
        self.scaler.review(utilizations)
        self.history.decay(now)
        self.scaler.request_devices()
        if len(utilizations) == self._manager.wanted and (actor := self._manager.misplaced()):
            self._manager.set_draining(actor, True)  # it serves until its replacement does
            logger.info("Draining actor %s, to start one on an emptier device.", actor.label)

    def _log_failure(self, error: Exception) -> None:
        """Logs a run of the same failure once, and not if a command or the start reports it."""
        message = str(user_error(error))
        if message != self._last_failure:
            if not is_foreseen(error):
                logger.error("A change to the pool failed.", exc_info=error)
            elif self._state.has_served and not self._command:
                logger.warning("A change to the pool failed, and will be tried again: %s", message)
        self._last_failure = message

    async def _report_failure(self, error: MoerayError, persistent: bool) -> None:
        """Tells whoever waits. A `persistent` one also fails requests for missing experts."""
        if not self._state.has_served:
            self.start_failure = error
        if self._command and self._command.is_pending:
            self._command.outcome.set_exception(error)
        if persistent and self._state.has_served and self._mover.missing().any():
            self._mover.problem = str(error)
            with suppress(ClusterError):
                await self._mover.publish()


def log_rebalance(result: Rebalance, reason: str) -> None:
    text = "Rebalanced %s: loaded %d experts, imbalance %.3f -> %.3f."
    logger.info(text, reason, result.moves, result.imbalance_before, result.imbalance_after)
