"""The Ray actor that owns the pool. It does one thing at a time, the most urgent first."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ray.exceptions import RayActorError, RayError

from expert_actors.failures import explain, is_foreseen
from expert_actors.placement.measures import Loads
from expert_actors.pool.actor_manager import Actor, ActorManager, back_off
from expert_actors.pool.balancer import Balancer
from expert_actors.pool.capacity import Capacity
from expert_actors.pool.mover import Mover
from expert_actors.pool.reports import PollReply, RouterReport, RouterReports
from expert_actors.pool.same_bits import require_same_bits
from expert_actors.pool.scaler import Scaler
from expert_actors.pool.state import PoolState
from expert_actors.table import PoolSettings
from moeray.checkpoint.served_model import ServedModel
from moeray.errors import MoerayError, NotFound, Refused
from moeray.results import Rebalance

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2


@dataclass
class _Command:
    """What a caller waits for. It is done once the pool is steady, and again if that is upset."""

    work: Callable[[], Awaitable[Any]]
    outcome: asyncio.Future[Any] = field(default_factory=asyncio.Future)

    @property
    def is_pending(self) -> bool:
        """It has no outcome yet, and its caller still waits."""
        return not self.outcome.done()


class Supervisor:
    async def __init__(self, model: ServedModel, settings: PoolSettings) -> None:  # type: ignore[misc]
        self._settings = settings
        self._state = PoolState.load(settings.namespace) or PoolState(
            settings.namespace, settings.expert_actors, settings.cpu_actors
        )
        self._capacity = Capacity(model, settings, self._state.routers)
        self._manager = ActorManager(model, settings, self._state)
        self._manager.adopt()
        self._mover = Mover(self._state, self._manager, self._capacity)
        self._balancer = Balancer(settings, self._manager, self._mover, self._capacity)
        self._scaler = Scaler(settings, self._state, self._manager, self._capacity)
        self._reports = RouterReports()
        self._command: _Command | None = None
        self._command_lock = asyncio.Lock()
        self._failures = 0
        self._last_failure = ""
        self._start_failure: MoerayError | None = None
        self._next_review = time.monotonic() + settings.rebalance_interval
        self._task = asyncio.create_task(self._run())
        if self._state.version:
            self._state.repair.note_interruption()
            actors = len(self._manager.actors)
            logger.warning("The supervisor has restarted, and taken over %d actors.", actors)

    async def note_router(self, node: str, device: str, kernels: str, label: str) -> None:
        """It must round as the first router did. Actors leave room for it on its GPU."""
        self._state.router_kernels = self._state.router_kernels or kernels
        if not self._settings.mixed_devices:
            require_same_bits(kernels, [self._state.router_kernels], "routers")
        self._state.router_starts += 1
        self._state.save()
        if self._state.router_starts > self._settings.routers:
            logger.warning("A router has restarted (%s).", label)
        if self._state.routers.get(node) != device:
            self._state.routers[node] = device
            if self._settings.router_gpu_bytes:
                self._note_placed_for(set())

    async def poll(
        self, router: str, version: int, report: RouterReport | None, stuck: Mapping[int, str]
    ) -> PollReply:
        """A router's long poll. It brings its own counts, and the actors that answer pings but
        have failed hop after hop, with how each failed."""
        latest = self._mover.publisher.table
        if latest and version == latest.version:  # or it may have asked for the wrong experts
            for actor, failure in stuck.items():
                self._manager.kill(actor, f"hop after hop failed, because {failure}")
        if report:
            self._balancer.history.tokens += self._reports.note(router, report)
        table = await self._mover.publisher.read(router, version)
        if self._start_failure:
            raise self._start_failure
        others = self._reports.besides(router)
        return PollReply(table, self._balancer.imbalance(), others, self._state.repair.count)

    async def scale(self, actors: int) -> None:
        async with self._operator_command(f"scale to {actors} actors"):
            before = self._manager.wanted
            await self._resize(actors, self._scaler.surplus(actors))
            logger.info("Scaled from %d to %d actors, on request.", before, actors)

    async def drain(self, actor: int) -> None:
        async with self._operator_command(f"drain actor {actor}"):
            if actor not in self._manager.actors:
                raise NotFound(f"There is no actor {actor}.")
            leaving = self._manager.actors[actor]
            await self._resize(
                self._manager.wanted - (leaving in self._manager.staying()), [leaving]
            )
            logger.info("Drained actor %s, on request.", leaving.label)

    async def rebalance(self, loads: Loads | None, dry_run: bool) -> Rebalance:
        async with self._operator_command("rebalance"):
            result: Rebalance = await self._submit(partial(self._rebalance, loads, dry_run))
            if not dry_run:
                _log_rebalance(result, "on request")
            return result

    @asynccontextmanager
    async def _operator_command(self, description: str) -> AsyncIterator[None]:
        """Takes an operator's orders one at a time, and logs those that are not carried out."""
        try:
            async with self._command_lock:
                yield
        except asyncio.CancelledError:
            logger.warning("The order to %s is abandoned: its client has left.", description)
            raise
        except (Refused, NotFound) as error:
            logger.info("The order to %s is refused: %s", description, error)
            raise
        except MoerayError as error:
            logger.warning("The order to %s failed: %s", description, error)
            raise

    async def _run(self) -> None:
        """A setback cancels whatever is under way, since it may be waiting on the lost actor."""
        while not self._start_failure:
            self._manager.interrupted.clear()
            tasks = (
                asyncio.create_task(self._reconcile_once()),
                asyncio.create_task(self._manager.interrupted.wait()),
            )
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            if self._manager.interrupted.is_set():
                self._state.repair.note_interruption()

    async def _reconcile_once(self) -> None:
        try:
            await self._reconcile()
            self._failures, self._last_failure = 0, ""
        except RayActorError:
            pass  # the roster is about to notice
        except Exception as error:
            self._log_failure(error)
            self._failures += 1
            self._state.repair.note_interruption()
            await self._fail(explain(error), persistent=self._failures > 1)
        await asyncio.sleep(_TICK_SECONDS + back_off(self._failures))

    async def _reconcile(self) -> None:
        manager = self._manager
        if failure := manager.failure:
            manager.failure = None
            has_room = self._capacity.copies(manager.infos("ready", "draining"), 1)
            await self._fail(failure, persistent=not has_room)
        self._scaler.start_draining(self._scaler.surplus(self._state.wanted_actors))
        manager.start_missing()
        self._balancer.observe()
        if not self._state.version:
            awaited = self._settings.routers if self._settings.router_gpu_bytes else 0
            knows_room = len(self._state.routers) >= awaited
            if knows_room and len(manager.infos("ready")) == self._state.wanted_actors:
                await self._balancer.place_first()
                await self._mover.publish()
                self._note_placed_for(set(manager.actors))
            return

        await self._mover.publish()
        if self._mover.missing().any():
            self._state.placed_for.clear()
            await self._balancer.repair()
        elif not manager.in_state("starting", "late"):
            await self._improve()

    async def _improve(self) -> None:
        manager, mover = self._manager, self._mover
        leaving = manager.in_state("draining")
        if empty := [a for a in leaving if not mover.contents(a.store).any()]:
            await mover.retire(empty)  # as after a failed scale-up, when other loads may fail too
        elif leaving and len(manager.staying()) < manager.wanted:
            pass  # they serve until their replacements do
        elif (ready := {actor.id for actor in manager.in_state("ready")}) != self._state.placed_for:
            routers = dict(self._state.routers)
            await self._balancer.refit()
            if leaving:
                await self._mover.retire(leaving)
            self._note_placed_for(ready if routers == self._state.routers else set())
        elif leaving:
            self._state.placed_for.clear()
        elif (command := self._command) and command.is_pending and len(ready) == manager.wanted:
            result = await command.work()
            await self._mover.publish()
            await self._mover.publisher.wait_until_read()
            if command.is_pending:
                command.outcome.set_result(result)
        elif time.monotonic() > self._next_review:
            await self._review()
        await self._mover.free_unused()

    async def _review(self) -> None:
        settings, history, now = self._settings, self._balancer.history, time.monotonic()
        self._next_review = now + settings.rebalance_interval
        utilizations = history.utilizations(now)
        if settings.rebalance and (
            result := await self._balancer.rebalance_if_worthwhile(max(utilizations))
        ):
            self._state.rebalances += 1
            _log_rebalance(result, "for the recent load")
        self._scaler.review(utilizations)
        history.decay(now)
        self._scaler.ask_for_devices()
        if len(utilizations) == self._state.wanted_actors and (info := self._manager.misplaced()):
            actor = self._manager.actors[info.id]
            self._manager.set_draining(actor, True)  # it serves until its replacement does
            logger.info("Draining actor %s, to start one on an emptier device.", actor.label)

    async def _rebalance(self, loads: Loads | None, dry_run: bool) -> Rebalance:
        result = await self._balancer.rebalance(loads, dry_run)
        self._state.rebalances += bool(result.moves) and not dry_run
        return result

    async def _resize(self, wanted: int, leaving: list[Actor]) -> None:
        with self._scaler.resizing(wanted, leaving):
            await self._submit(partial(asyncio.sleep, 0))

    async def _submit(self, work: Callable[[], Awaitable[Any]]) -> Any:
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

    def _log_failure(self, error: Exception) -> None:
        """Once for a run of the same failure, and not if an order or the start reports it."""
        message = str(explain(error))
        if message != self._last_failure:
            if not is_foreseen(error):
                logger.error("A change to the pool failed.", exc_info=error)
            elif self._state.version and not self._command:
                logger.warning("A change to the pool failed, and will be tried again: %s", message)
        self._last_failure = message

    async def _fail(self, error: MoerayError, persistent: bool) -> None:
        """Tell whoever waits. If it is `persistent`, that includes requests for missing experts."""
        if not self._state.version:
            self._start_failure = error
        if self._command and self._command.is_pending:
            self._command.outcome.set_exception(error)
        if persistent and self._state.version and self._mover.missing().any():
            self._mover.problem = str(error)
            with suppress(RayError):
                await self._mover.publish()

    def _note_placed_for(self, actors: set[int]) -> None:
        self._state.placed_for = actors
        self._state.save()


def _log_rebalance(result: Rebalance, reason: str) -> None:
    text = "Rebalanced %s: loaded %d experts, imbalance %.3f -> %.3f."
    logger.info(text, reason, result.moves, result.imbalance_before, result.imbalance_after)
