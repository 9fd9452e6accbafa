"""Builds the application that a Serve config names, for `serve deploy`, `ray up` and KubeRay.

No command stays running there, so Serve owns the pool, through an actor of the deployment.
"""

import time
from pathlib import Path
from typing import Any

import ray
import yaml
from ray import serve
from ray.exceptions import RayTaskError
from ray.serve.config import DeploymentActorConfig
from ray.serve.exceptions import RayServeException

from expert_actors.failures import explain
from expert_actors.lifetime import PoolOwner
from expert_actors.nodes import ON_HEAD, live_nodes
from expert_actors.ray_internals import HEAD_RESOURCE
from moeray.errors import MoerayError, StartupError
from router_service.launch.application import count_devices
from router_service.launch.deployment import build_application, router_options
from router_service.launch.worker_setup import worker_variables
from router_service.planning.plan import Plan
from router_service.service.access import secure_settings
from router_service.settings import ClusterSettings, Settings, load_cluster_settings

_NODE_WAIT_SECONDS = 1800  # a new cloud machine has to boot and install torch


def build(arguments: dict[str, Any]) -> serve.Application:
    try:
        settings, nodes = _run(_read_settings, ON_HEAD, arguments)
        _wait_for_nodes(nodes)
        ray_options, on_head = _choose_nodes(settings)
        plan = _run(_plan, ray_options, settings)
        if plan.remark:  # which nobody would see in a log
            raise StartupError(f"{plan.remark} To serve on CPUs, set 'device: cpu'.")
    except (MoerayError, RayTaskError) as error:  # Serve would try any other kind four times
        raise RayServeException(str(explain(error))) from None
    owner = DeploymentActorConfig(
        name="pool",
        actor_class=ray.remote(PoolOwner),
        init_args=(plan.model, plan.pool),
        actor_options=ON_HEAD,
    )
    return build_application(
        plan,
        settings,
        on_head,
        worker_variables(settings.log_level),  # the owner inherits them, and the pool from it
        deployment_actors=[owner],
        health_check_timeout_s=10,  # Serve gives up on a silent router after three of these
        graceful_shutdown_timeout_s=settings.shutdown_timeout,
    )


def _run(function: Any, ray_options: dict[str, Any], *arguments: object) -> Any:
    """Calls `function` in a process of its own, whose end frees the memory of its libraries."""
    return ray.get(ray.remote(max_calls=1, **ray_options)(function).remote(*arguments))


def _read_settings(arguments: dict[str, Any]) -> tuple[Settings, int]:
    """The settings, and how many nodes to wait for.

    It runs on the head, which alone has the keys and the file in which `ray up` lists the nodes.
    """
    settings = load_cluster_settings(arguments)
    launcher = Path("~/ray_bootstrap_config.yaml").expanduser()
    launched = yaml.safe_load(launcher.read_bytes()) if launcher.exists() else {}
    kinds = launched.get("available_node_types", {}).values()
    nodes = settings.nodes or 1 + sum(kind.get("min_workers", 0) for kind in kinds)
    return secure_settings(settings, "0.0.0.0"), nodes


def _wait_for_nodes(wanted: int) -> None:
    deadline = time.monotonic() + _NODE_WAIT_SECONDS
    while (joined := len(live_nodes())) < wanted:
        if time.monotonic() > deadline:
            raise StartupError(f"Only {joined} of {wanted} nodes have joined the cluster.")
        time.sleep(0.5)


def _choose_nodes(settings: ClusterSettings) -> tuple[dict[str, Any], bool]:
    """Ray's options for a node that routers may run on, and whether to keep to the head.

    A sole router is best there, since losing the head ends everything anyway.
    """
    nodes = live_nodes().values()
    kind = "GPU" if settings.device != "cpu" and any("GPU" in node for node in nodes) else "CPU"
    fit = [node for node in nodes if kind in node]
    if len(fit) < settings.routers:
        raise StartupError(
            f"Each router needs a node with a {kind}. There are {len(fit)}, for {settings.routers}."
        )
    on_head = settings.routers == 1 and any(HEAD_RESOURCE in node for node in fit)
    return router_options(on_head, kind == "GPU"), on_head


def _plan(settings: ClusterSettings) -> Plan:
    from router_service.planning.preflight import plan_server

    return plan_server(settings, count_devices)
