"""The router as a Ray Serve deployment. One replica answers both gRPC and HTTP.

The launcher imports this module, so what loads torch is imported only inside the replica.
"""

import asyncio
import logging
import os
from typing import Any

from ray import serve

from expert_actors.nodes import ON_HEAD
from expert_actors.pinning import keeping_on_this_node, open_checkpoint
from expert_actors.pool.reservations import ROUTER_GPU_FRACTION
from expert_actors.ray_internals import configure_ingress, replica_http_addresses
from moeray.machine import usable_cores
from router_service.api.grpc_api import GrpcApi, is_worth_logging
from router_service.planning.plan import Plan
from router_service.settings import Settings


class RouterDeployment(GrpcApi):
    """The Serve replica around a `Router`."""

    def __init__(self, plan: Plan, settings: Settings) -> None:
        os.environ["NUMBA_NUM_THREADS"] = str(usable_cores())
        from moeray.kernels.choose import decoder_backend
        from router_service.api.connections import Connection, grpc_server_options
        from router_service.launch.pool_client import PoolClient
        from router_service.router import Router

        backend = decoder_backend(plan.model.precision, plan.router_on_gpu, settings.cuda_graphs)
        pool = PoolClient(plan, settings, backend)
        self._checkpoint = open_checkpoint(plan.model)
        self._checkpoint.fetch()
        with keeping_on_this_node(plan.model, plan.pool.namespace):
            super().__init__(Router(plan, settings, backend, pool, self._checkpoint))
        self._awaits_checkpoint = self.router.admission.problem is not None
        logging.getLogger("ray.serve").addFilter(is_worth_logging)
        configure_ingress(Connection, grpc_server_options())
        self._following = asyncio.create_task(pool.follow(self.router))

    async def wind_down(self, timeout: float) -> None:
        await self.router.admission.close(timeout)

    def check_health(self) -> None:
        """Serve replaces a replica whose check raises."""
        thread = self.router.thread
        if (thread and not thread.is_running) or self._following.done():
            raise RuntimeError("The engine's thread, or the task that follows the pool, has ended.")
        if self._awaits_checkpoint and not self._checkpoint.pin():
            raise RuntimeError("The checkpoint's files are back, for a new router to load.")

    def __serve_build_asgi_app__(self) -> Any:
        from router_service.api.http_api import build_http_app

        return build_http_app(self.router, replica_http_addresses)


def router_options(on_head: bool, on_gpu: bool) -> dict[str, Any]:
    """Ray's options. Unless it is `on_head`, a router may be on any node that Ray computes on."""
    node = ON_HEAD if on_head else {"num_cpus": 0.001}
    return node | {"num_gpus": ROUTER_GPU_FRACTION if on_gpu else 0}


def build_application(
    plan: Plan, settings: Settings, on_head: bool, variables: dict[str, str], **options: Any
) -> serve.Application:
    ray_options = router_options(on_head, plan.router_on_gpu)
    deployment = serve.deployment(
        serve.ingress()(RouterDeployment),
        name="Router",
        num_replicas=plan.pool.routers,
        max_replicas_per_node=1,
        ray_actor_options=ray_options | {"runtime_env": {"env_vars": variables}},
        # Serve would queue past this. The service refuses instead, and health checks get through.
        max_ongoing_requests=1 << 20,
        max_constructor_retry_count=1,
        health_check_period_s=2,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=1,
    )
    application: serve.Application = deployment.options(**options).bind(plan, settings)
    return application
