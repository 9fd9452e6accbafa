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
from expert_actors.pool.hiring import require_same_bits
from expert_actors.pool.mover import Mover
from expert_actors.pool.reports import News, Report, Reports
from expert_actors.pool.scaler import Scaler
from expert_actors.pool.state import PoolState
from expert_actors.table import PoolSettings
from moeray.checkpoint.served_model import ServedModel
from moeray.errors import MoerayError, NotFound, Refused
from moeray.results import Rebalance

logger = logging.getLogger(__name__)

_TICK_SECONDS = 0.2


@dataclass
class _Errand:
    """What a caller waits for. It is done once the pool is steady, and again if that is upset."""

    work: Callable[[], Awaitable[Any]]
    outcome: asyncio.Future[Any] = field(default_factory=asyncio.Future)

    @property
    def is_open(self) -> bool:
        """It has no outcome yet, and its caller still waits."""
        return not self.outcome.done()


class Supervisor:
    async def __init__(self, model: ServedModel, settings: PoolSettings) -> None:  # type: ignore[misc]
        self._settings = settings
        self._ledger = PoolState.load(settings.namespace) or PoolState(
            settings.namespace, settings.expert_actors, settings.cpu_actors
        )
        self._capacity = Capacity(model, settings, self._ledger.routers)
        self._roster = ActorManager(model, settings, self._ledger)
        self._roster.adopt()
        self._mover = Mover(self._ledger, self._roster, self._capacity)
        self._balancer = Balancer(settings, self._roster, self._mover, self._capacity)
        self._scaler = Scaler(settings, self._ledger, self._roster, self._capacity)
        self._reports = Reports()
        self._errand: _Errand | None = None
        self._callers = asyncio.Lock()
        self._failures = 0
        self._last_failure = ""
        self._start_failure: MoerayError | None = None
        self._next_review = time.monotonic() + settings.rebalance_interval
        self._task = asyncio.create_task(self._run())
        if self._ledger.version:
            self._ledger.repair.note_setback()
            actors = len(self._roster.actors)
            logger.warning("The supervisor has restarted, and taken over %d actors.", actors)

    async def note_router(self, node: str, device: str, kernels: str, label: str) -> None:
        """It must round as the first router did. Actors leave room for it on its GPU."""
        self._ledger.router_kernels = self._ledger.router_kernels or kernels
        if not self._settings.mixed_devices:
            require_same_bits(kernels, [self._ledger.router_kernels], "routers")
        self._ledger.router_starts += 1
        self._ledger.save()
        if self._ledger.router_starts > self._settings.routers:
            logger.warning("A router has restarted (%s).", label)
        if self._ledger.routers.get(node) != device:
            self._ledger.routers[node] = device
            if self._settings.router_gpu_bytes:
                self._note_settled(set())

    async def exchange(
        self, router: str, version: int, report: Report | None, stuck: Mapping[int, str]
    ) -> News:
        """A router's long poll. It brings its own counts, and the actors that answer pings but
        have failed hop after hop, with how each failed."""
        latest = self._mover.bulletin.table
        if latest and version == latest.version:  # or it may have asked for the wrong experts
            for actor, failure in stuck.items():
                self._roster.condemn(actor, f"hop after hop failed, because {failure}")
        if report:
            self._balancer.history.tokens += self._reports.note(router, report)
        table = await self._mover.bulletin.read(router, version)
        if self._start_failure:
            raise self._start_failure
        others = self._reports.besides(router)
        return News(table, self._balancer.imbalance(), others, self._ledger.repair.count)

    async def scale(self, actors: int) -> None:
        async with self._order(f"scale to {actors} actors"):
            before = self._roster.wanted
            await self._resize(actors, self._scaler.surplus(actors))
            logger.info("Scaled from %d to %d actors, on request.", before, actors)

    async def drain(self, actor: int) -> None:
        async with self._order(f"drain actor {actor}"):
            if actor not in self._roster.actors:
                raise NotFound(f"There is no actor {actor}.")
            leaving = self._roster.actors[actor]
            await self._resize(self._roster.wanted - (leaving in self._roster.staying()), [leaving])
            logger.info("Drained actor %s, on request.", leaving.label)

    async def rebalance(self, loads: Loads | None, dry_run: bool) -> Rebalance:
        async with self._order("rebalance"):
            result: Rebalance = await self._ask(partial(self._rebalance, loads, dry_run))
            if not dry_run:
                _log_rebalance(result, "on request")
            return result

    @asynccontextmanager
    async def _order(self, order: str) -> AsyncIterator[None]:
        """Takes an operator's orders one at a time, and logs those that are not carried out."""
        try:
            async with self._callers:
                yield
        except asyncio.CancelledError:
            logger.warning("The order to %s is abandoned: its client has left.", order)
            raise
        except (Refused, NotFound) as error:
            logger.info("The order to %s is refused: %s", order, error)
            raise
        except MoerayError as error:
            logger.warning("The order to %s failed: %s", order, error)
            raise

    async def _run(self) -> None:
        """A setback cancels whatever is under way, since it may be waiting on the lost actor."""
        while not self._start_failure:
            self._roster.setback.clear()
            tasks = (
                asyncio.create_task(self._try()),
                asyncio.create_task(self._roster.setback.wait()),
            )
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            if self._roster.setback.is_set():
                self._ledger.repair.note_setback()

    async def _try(self) -> None:
        try:
            await self._attend()
            self._failures, self._last_failure = 0, ""
        except RayActorError:
            pass  # the roster is about to notice
        except Exception as error:
            self._log_failure(error)
            self._failures += 1
            self._ledger.repair.note_setback()
            await self._fail(explain(error), hopeless=self._failures > 1)
        await asyncio.sleep(_TICK_SECONDS + back_off(self._failures))

    async def _attend(self) -> None:
        roster = self._roster
        if failure := roster.failure:
            roster.failure = None
            has_room = self._capacity.copies(roster.infos("ready", "draining"), 1)
            await self._fail(failure, hopeless=not has_room)
        self._scaler.send_away(self._scaler.surplus(self._ledger.wanted_actors))
        roster.hire()
        self._balancer.observe()
        if not self._ledger.version:
            awaited = self._settings.routers if self._settings.router_gpu_bytes else 0
            knows_room = len(self._ledger.routers) >= awaited
            if knows_room and len(roster.infos("ready")) == self._ledger.wanted_actors:
                await self._balancer.place_first()
                await self._mover.publish()
                self._note_settled(set(roster.actors))
            return

        await self._mover.publish()
        if self._mover.missing().any():
            self._ledger.settled.clear()
            await self._balancer.repair()
        elif not roster.in_state("starting", "late"):
            await self._improve()

    async def _improve(self) -> None:
        roster, mover = self._roster, self._mover
        leaving = roster.in_state("draining")
        if empty := [a for a in leaving if not mover.contents(a.store).any()]:
            await mover.dismiss(empty)  # as after a failed scale-up, when other loads may fail too
        elif leaving and len(roster.staying()) < roster.wanted:
            pass  # they serve until their replacements do
        elif (ready := {actor.id for actor in roster.in_state("ready")}) != self._ledger.settled:
            routers = dict(self._ledger.routers)
            await self._balancer.settle()
            if leaving:
                await self._mover.dismiss(leaving)
            self._note_settled(ready if routers == self._ledger.routers else set())
        elif leaving:
            self._ledger.settled.clear()
        elif (errand := self._errand) and errand.is_open and len(ready) == roster.wanted:
            result = await errand.work()
            await self._mover.publish()
            await self._mover.bulletin.wait_until_read()
            if errand.is_open:
                errand.outcome.set_result(result)
        elif time.monotonic() > self._next_review:
            await self._review()
        await self._mover.tidy()

    async def _review(self) -> None:
        settings, history, now = self._settings, self._balancer.history, time.monotonic()
        self._next_review = now + settings.rebalance_interval
        shares = history.busy_shares(now)
        if settings.rebalance and (
            result := await self._balancer.rebalance_if_worthwhile(max(shares))
        ):
            self._ledger.rebalances += 1
            _log_rebalance(result, "for the recent load")
        self._scaler.review(shares)
        history.fade(now)
        self._scaler.ask_for_devices()
        if len(shares) == self._ledger.wanted_actors and (info := self._roster.misplaced()):
            actor = self._roster.actors[info.id]
            self._roster.set_draining(actor, True)  # it serves until its replacement does
            logger.info("Draining actor %s, to start one on an emptier device.", actor.label)

    async def _rebalance(self, loads: Loads | None, dry_run: bool) -> Rebalance:
        result = await self._balancer.rebalance(loads, dry_run)
        self._ledger.rebalances += bool(result.moves) and not dry_run
        return result

    async def _resize(self, wanted: int, leaving: list[Actor]) -> None:
        with self._scaler.resizing(wanted, leaving):
            await self._ask(partial(asyncio.sleep, 0))

    async def _ask(self, work: Callable[[], Awaitable[Any]]) -> Any:
        self._errand = errand = _Errand(work)
        if self._failures:
            self._roster.setback.set()  # cut the back-off short
        try:
            return await errand.outcome
        except asyncio.CancelledError:
            if not self._mover.missing().any():  # a repair goes on
                self._roster.setback.set()
            raise
        finally:
            self._errand = None

    def _log_failure(self, error: Exception) -> None:
        """Once for a run of the same failure, and not if an order or the start reports it."""
        message = str(explain(error))
        if message != self._last_failure:
            if not is_foreseen(error):
                logger.error("A change to the pool failed.", exc_info=error)
            elif self._ledger.version and not self._errand:
                logger.warning("A change to the pool failed, and will be tried again: %s", message)
        self._last_failure = message

    async def _fail(self, error: MoerayError, hopeless: bool) -> None:
        """Tell whoever waits. If it is `hopeless`, that includes requests for missing experts."""
        if not self._ledger.version:
            self._start_failure = error
        if self._errand and self._errand.is_open:
            self._errand.outcome.set_exception(error)
        if hopeless and self._ledger.version and self._mover.missing().any():
            self._mover.problem = str(error)
            with suppress(RayError):
                await self._mover.publish()

    def _note_settled(self, actors: set[int]) -> None:
        self._ledger.settled = actors
        self._ledger.save()


def _log_rebalance(result: Rebalance, reason: str) -> None:
    text = "Rebalanced %s: loaded %d experts, imbalance %.3f -> %.3f."
    logger.info(text, reason, result.moves, result.imbalance_before, result.imbalance_after)
