"""Reports on a running router and its pool, and passes on an operator's orders."""

import os
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from expert_actors.pool.reports import RouterReport
from moeray.engine.scheduler import SchedulerStats
from moeray.errors import InvalidRequest
from moeray.results import ActorStatus, Load, Rebalance, RouterStatus, Status
from router_service.dispatch.pool import Pool
from router_service.dispatch.routing_table import RoutingTable, View
from router_service.metrics.pool import PoolMetrics
from router_service.metrics.requests import RequestMetrics
from router_service.planning.plan import Plan
from router_service.service.admission import Admission
from router_service.settings import MAX_ACTORS, Settings


@dataclass(frozen=True)
class AdminService:
    """The admin API: status and load, and the orders to scale, drain and rebalance."""

    plan: Plan
    router_kernels: str
    settings: Settings
    admission: Admission
    scheduler_stats: Callable[[], SchedulerStats]
    pool: Pool
    routing_table: RoutingTable
    pool_metrics: PoolMetrics
    request_metrics: RequestMetrics

    @property
    def problem(self) -> str | None:
        """Why the server is not healthy."""
        return self.admission.problem or self.routing_table.problem

    def status(self) -> Status:
        model, spec = self.plan.model, self.plan.model.spec
        view = self.routing_table.view
        total = self._total()
        kernels = {actor.kernels for actor in view.table.actors if actor.kernels}
        return Status(
            model=model.files.name,
            layers=len(spec.moe_layers),
            layer_numbers=list(spec.moe_layers),
            experts=spec.experts.count,
            hidden_size=spec.hidden,
            dtype=model.precision.dtype,
            quantize=self.settings.quantize or "",
            kernels=" and ".join(sorted(kernels)),
            router_kernels=self.router_kernels,
            same_bits=not self.plan.pool.mixed_devices,
            max_model_len=self.plan.max_model_len,
            healthy=self.problem is None,
            problem=self.problem or "",
            requests_running=sum(router.requests_running for router in total.routers),
            requests_waiting=sum(router.requests_waiting for router in total.routers),
            kv_cache_usage=max(router.kv_cache_usage for router in total.routers),
            routers=list(total.routers),
            actors=[self._actor(view, index, total) for index in range(len(view.peers))],
            placement_version=view.table.version,
            fewest_replicas=int(view.holds.sum(axis=1).min()),
            imbalance=self.pool_metrics.imbalance,
            **asdict(view.table.facts),
        )

    def load(self) -> Load:
        return self._total().load

    def report(self) -> RouterReport:
        """This router's own counts."""
        counts, stats = self.request_metrics, self.scheduler_stats()
        queue = stats.num_running, stats.num_waiting, stats.kv_cache_usage
        return RouterReport(
            (RouterStatus(os.getpid(), self.pool.address, *queue),),
            Load(
                self.pool_metrics.expert_tokens.copy(), counts.prompt_total, counts.generation_total
            ),
            {n: (load.rows, load.busy_seconds) for n, load in self.pool_metrics.actors.items()},
        )

    async def scale(self, actors: int) -> None:
        fewest, most = self.settings.min_actors or 1, self.settings.max_actors or MAX_ACTORS
        if not fewest <= actors <= most:
            raise InvalidRequest(f"The pool can have from {fewest} to {most} actors, not {actors}.")
        await self.pool.scale(actors)

    async def drain(self, actor: int) -> None:
        await self.pool.drain(actor)

    async def rebalance(self, loads: NDArray[Any] | None, dry_run: bool) -> Rebalance:
        if loads is not None:
            shape = self.pool_metrics.expert_tokens.shape
            if loads.shape != shape:
                raise InvalidRequest(
                    f"loads must have shape {list(shape)}, not {list(loads.shape)}."
                )
            if not (np.isfinite(loads) & (loads >= 0)).all():
                raise InvalidRequest("loads must be finite, and not negative.")
            loads = loads.astype(np.float64)
        return await self.pool.rebalance(loads, dry_run)

    def _total(self) -> RouterReport:
        others = self.pool.other_routers
        return self.report() + others if others else self.report()

    def _actor(self, view: View, index: int, total: RouterReport) -> ActorStatus:
        peer, actor = view.peers[index], view.table.actors[index]
        rows, busy_seconds = total.actor_totals(actor.id)
        return ActorStatus(
            id=actor.id,
            pid=actor.pid,
            node=actor.address,
            device=actor.device,
            state="late" if peer.suspect else actor.state,
            link=self.pool.link_name(actor),
            experts=int(view.table.placement[index].sum()),
            rows=rows,
            busy_seconds=busy_seconds,
        )
