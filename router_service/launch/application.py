"""Deploys the pool and the router on the Ray that this process has joined."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException

from expert_actors.lifetime import PoolOwner
from expert_actors.nodes import live_nodes
from expert_actors.pool.cluster import devices_by_node
from expert_actors.ray_internals import HEAD_RESOURCE, is_serve_running
from moeray.checkpoint.hub import HubError
from moeray.checkpoint.pinned import CheckpointChanged
from moeray.errors import MoerayError, StartupError
from router_service.api.servicers import SERVICERS
from router_service.launch.deployment import build_application
from router_service.launch.ports import Ports
from router_service.launch.ray_runtime import serve_variables
from router_service.launch.worker_setup import CONTROLLER_VARIABLE
from router_service.planning.plan import Devices, Plan
from router_service.settings import Settings

_NAME = "moeray"
_SERVE_LOGGING = {"log_level": "WARNING", "enable_access_log": False}


@contextmanager
def deployed(plan: Plan, settings: Settings, ports: Ports) -> Iterator[Callable[[], None]]:
    """Yields a function that has the router refuse new requests, and waits for the others."""
    logging.getLogger("ray.serve").disabled = True  # in this process it only narrates the start
    if settings.ray_address:
        _check_cluster()
    variables = serve_variables(ports) | {CONTROLLER_VARIABLE: "1"}
    pool = PoolOwner(plan.model, plan.pool)  # the actors load while Serve starts
    try:
        try:
            serve.start(
                proxy_location="HeadOnly",
                http_options={"host": ports.host, "port": ports.http},
                grpc_options={"port": ports.grpc, "grpc_servicer_functions": SERVICERS},
                logging_config=_SERVE_LOGGING,
                controller_options={"runtime_env": {"env_vars": variables}},
            )
            application = build_application(plan, settings, on_head=True, variables={})
            router = serve.run(application, name=_NAME, logging_config=_SERVE_LOGGING)
        except (RayError, RuntimeError, TimeoutError) as error:
            raise _explain(error) from None
        yield partial(_wind_down, router, settings.shutdown_timeout)
    finally:
        if settings.ray_address:  # a private Ray is about to end, with everything on it
            serve.shutdown()
            pool.stop()


def _wind_down(router: Any, timeout: float) -> None:
    """Drains the router, if it is still there. Serve's own drain would go on admitting requests."""
    with suppress(RayError, RayServeException, TimeoutError):
        router.wind_down.remote(timeout).result(timeout_s=timeout + 4)


def count_devices() -> Devices:
    nodes, here = live_nodes(), ray.get_runtime_context().get_node_id()
    gpus = devices_by_node(nodes, gpus=True)
    return Devices(gpus.get(here, 0), sum(gpus.values()), len(devices_by_node(nodes, gpus=False)))


def _check_cluster() -> None:
    if HEAD_RESOURCE not in live_nodes()[ray.get_runtime_context().get_node_id()]:
        raise StartupError("Run this on the cluster's head node, where Serve needs its ports.")
    if is_serve_running():
        raise StartupError(
            "Ray Serve already runs on this cluster, and its ports cannot be changed while it "
            "does. Stop it with 'serve shutdown'."
        )


def _explain(error: Exception) -> MoerayError:
    """Ray and Serve pass on a failure as the text of its traceback, which ends with the cause."""
    application = serve.status().applications.get(_NAME)
    reports = [each.message for each in application.deployments.values()] if application else []
    text = "\n".join([repr(error), *reports]).strip()
    for kind in StartupError, HubError, CheckpointChanged:
        _, found, message = text.rpartition(f"{kind.__name__}: ")
        if found:
            return StartupError(message)
    return MoerayError(f"The server did not start: {text.splitlines()[-1]}")
