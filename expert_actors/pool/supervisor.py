"""The owner of the pool, as routers and operators see it."""

import asyncio
import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import partial

from expert_actors.placement.measures import Loads
from expert_actors.pool.actor_manager import ActorManager
from expert_actors.pool.capacity import Capacity
from expert_actors.pool.cluster import Clock, Cluster, Planner
from expert_actors.pool.managed_actor import ManagedActor
from expert_actors.pool.reconciler import Reconciler, log_rebalance
from expert_actors.pool.reports import PollReply, RouterReport, RouterReports
from expert_actors.pool.same_bits import require_same_bits
from expert_actors.pool.state import PoolState
from expert_actors.table import PoolSettings
from moeray.checkpoint.served_model import ServedModel
from moeray.errors import MoerayError, NotFound, Refused
from moeray.results import Rebalance

logger = logging.getLogger(__name__)


class Supervisor:
    """Answers routers' polls and operators' commands, while its `Reconciler` runs the pool.

    Create it on an event loop. If the cluster has a saved state, it takes over that pool.
    """

    def __init__(
        self,
        model: ServedModel,
        settings: PoolSettings,
        cluster: Cluster,
        clock: Clock,
        planner: Planner,
    ) -> None:
        if saved := cluster.load_state():
            state = PoolState.from_bytes(saved)
        else:
            state = PoolState(settings.expert_actors, settings.cpu_actors)
        self._settings = settings
        self._state = state
        self._cluster = cluster
        self._manager = ActorManager(settings, state, cluster, clock)
        self._manager.adopt()
        capacity = Capacity(model, settings, state.routers)
        self._reconciler = Reconciler(state, self._manager, capacity, cluster, clock, planner)
        self._reports = RouterReports(clock)
        self._command_lock = asyncio.Lock()
        self._task = asyncio.create_task(self._reconciler.run())
        if state.has_served:
            state.repair.note_interruption()
            actors = len(self._manager.actors)
            logger.warning("The supervisor has restarted, and taken over %d actors.", actors)

    async def note_router(self, node: str, device: str, kernels: str, label: str) -> None:
        """Admits a router that rounds as the first one did. Actors leave room on its GPU."""
        state = self._state
        state.router_kernels = state.router_kernels or kernels
        if not self._settings.mixed_devices:
            require_same_bits(kernels, [state.router_kernels], "routers")
        state.router_starts += 1
        state.save(self._cluster)
        if state.router_starts > self._settings.routers:
            logger.warning("A router has restarted (%s).", label)
        if state.routers.get(node) != device:
            state.routers[node] = device
            if self._settings.router_gpu_bytes:
                self._reconciler.note_placed_for(set())

    async def poll(
        self, router: str, version: int, report: RouterReport | None, stuck: Mapping[int, str]
    ) -> PollReply:
        """Answers a router's long poll for a table that is newer than `version`.

        `stuck` has the actors that answer pings but have failed hop after hop, and how they failed.
        """
        reconciler = self._reconciler
        latest = reconciler.publisher.table
        if latest and version == latest.version:  # or it may have asked for the wrong experts
            for actor, failure in stuck.items():
                self._manager.kill(actor, f"hop after hop failed, because {failure}")
        if report:
            reconciler.history.tokens += self._reports.note(router, report)
        table = await reconciler.publisher.read(router, version)
        if reconciler.start_failure:
            raise reconciler.start_failure
        others = self._reports.besides(router)
        return PollReply(table, reconciler.balancer.imbalance(), others, self._state.repair.count)

    async def scale(self, actors: int) -> None:
        """Returns once that many actors serve. If it fails or is cancelled, the size goes back."""
        async with self._command(f"scale to {actors} actors"):
            before = self._manager.wanted
            await self._resize(actors, self._reconciler.scaler.surplus(actors))
            logger.info("Scaled from %d to %d actors, on request.", before, actors)

    async def drain(self, actor: int) -> None:
        """Moves an actor's experts to the others, and ends it. The pool is then one smaller."""
        async with self._command(f"drain actor {actor}"):
            if actor not in self._manager.actors:
                raise NotFound(f"There is no actor {actor}.")
            leaving, wanted = self._manager.actors[actor], self._manager.wanted
            if not leaving.is_draining:
                wanted -= 1
            await self._resize(wanted, [leaving])
            logger.info("Drained actor %s, on request.", leaving.label)

    async def rebalance(self, loads: Loads | None, dry_run: bool) -> Rebalance:
        """Balances the stores for `loads`, or without them for the recent load."""
        async with self._command("rebalance"):
            work = partial(self._rebalance, loads, dry_run)
            result: Rebalance = await self._reconciler.when_steady(work)
            if not dry_run:
                log_rebalance(result, "on request")
            return result

    @asynccontextmanager
    async def _command(self, description: str) -> AsyncIterator[None]:
        """Takes operators' commands one at a time, and logs those that are not carried out."""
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

    async def _rebalance(self, loads: Loads | None, dry_run: bool) -> Rebalance:
        result = await self._reconciler.balancer.rebalance(loads, dry_run)
        if result.moves and not dry_run:
            self._state.rebalances += 1
        return result

    async def _resize(self, wanted: int, leaving: list[ManagedActor]) -> None:
        with self._reconciler.scaler.resizing(wanted, leaving):
            await self._reconciler.when_steady(partial(asyncio.sleep, 0))
