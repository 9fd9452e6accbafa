"""The router's dealings with the pool through Ray."""

import asyncio
import logging
import os
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from expert_actors.actor import own_device
from expert_actors.failures import explain
from expert_actors.lifetime import find_supervisor
from expert_actors.links.interface import Link
from expert_actors.links.object_store import ObjectStoreLink
from expert_actors.links.shared_memory import SharedMemoryLink
from expert_actors.placement.measures import Loads
from expert_actors.pool.reports import RouterReport
from expert_actors.table import ActorInfo, PoolTable
from moeray.kernels.interface import AnyBackend
from moeray.results import Rebalance
from router_service.planning.plan import Plan
from router_service.router import Router
from router_service.settings import Settings

logger = logging.getLogger(__name__)

_RETRY_SECONDS = 0.1


class PoolClient:
    """Implements `Pool` with Ray. Create it on the event loop.

    Calls to a supervisor that is restarting wait for it.
    """

    def __init__(self, plan: Plan, settings: Settings, backend: AnyBackend) -> None:
        self.address: str = ray.util.get_node_ip_address()
        self.other_routers: RouterReport | None = None
        self._plan = plan
        self._settings = settings
        self._supervisor = find_supervisor(plan.pool)
        self._name = secrets.token_hex(8)
        self._node_id = ray.get_runtime_context().get_node_id()
        self._loop = asyncio.get_running_loop()
        self._backend = backend
        self._noted = self._supervisor.note_router.remote(
            self._node_id, own_device(), backend.name, f"pid {os.getpid()} on {self.address}"
        )

    def first_table(self) -> PoolTable:
        ray.get(self._noted)
        table: PoolTable | None = None
        while table is None:
            table = ray.get(self._supervisor.poll.remote(self._name, 0, None, {})).table
        return table

    async def follow(self, router: Router) -> None:
        """Take each new table, and report the load. Without a supervisor the last table serves."""
        is_answered = True
        while True:
            view = router.routing_table.view
            stuck = {peer.info.id: str(peer.error) for peer in view.peers if peer.is_stuck}
            ours = self._name, view.table.version, router.admin.report(), stuck
            try:
                reply = await self._supervisor.poll.remote(*ours)
            except (RayError, OSError) as error:
                if is_answered:
                    logger.warning("The supervisor does not answer: %s", explain(error))
                is_answered = False
                await asyncio.sleep(1)
                with suppress(ValueError, RayError):  # a new owner may have started another
                    self._supervisor = await asyncio.to_thread(find_supervisor, self._plan.pool)
            else:
                is_answered = True
                router.pool_metrics.imbalance = reply.imbalance
                self.other_routers = reply.other_routers
                router.routing_table.note_repair_progress(reply.repair_progress)
                if reply.table:
                    router.routing_table.update(reply.table)

    def shares_cores(self, actor: ActorInfo) -> bool:
        on_gpu = self._plan.router_on_gpu or actor.gpu_memory
        return actor.node_id == self._node_id and not on_gpu

    def link_name(self, actor: ActorInfo) -> str:
        nearby = self._settings.link == "auto" and actor.node_id == self._node_id
        return SharedMemoryLink.name if nearby else ObjectStoreLink.name

    def open_link(self, actor: ActorInfo) -> Link:
        if not actor.doorbell or self.link_name(actor) == ObjectStoreLink.name:
            return ObjectStoreLink(actor.handle)
        doorbell, tokens = actor.doorbell, self._settings.step_tokens
        return SharedMemoryLink(doorbell, self._plan.model.spec.experts, self._backend, tokens)

    def when_answering(self, actor: ActorInfo, then: Callable[[], None]) -> None:
        async def probe() -> None:
            while True:
                await asyncio.sleep(_RETRY_SECONDS)
                try:
                    await actor.handle.ping.options(max_task_retries=-1).remote()
                except ActorDiedError:
                    return None
                except (RayError, OSError):
                    continue  # whatever failed the hop may fail a ping too
                return then()

        asyncio.run_coroutine_threadsafe(probe(), self._loop)

    async def scale(self, actors: int) -> None:
        await self._ask("scale", actors)

    async def drain(self, actor: int) -> None:
        await self._ask("drain", actor)

    async def rebalance(self, loads: Loads | None, dry_run: bool) -> Rebalance:
        result: Rebalance = await self._ask("rebalance", loads, dry_run)
        return result

    async def _ask(self, method: str, *arguments: object) -> Any:
        """If the client leaves or its deadline passes, the supervisor abandons the order."""
        order = getattr(self._supervisor, method).remote(*arguments)
        try:
            return await order
        except asyncio.CancelledError:
            ray.cancel(order, recursive=False)
            raise
        except RayError as error:
            raise explain(error) from None
