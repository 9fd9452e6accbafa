"""The cluster's nodes: those that there are, and those that the pool asks for."""

from typing import Any

import ray

from expert_actors.ray_internals import HEAD_RESOURCE

ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}}


def live_nodes() -> dict[str, dict[str, float]]:
    """Each one's resources, by its id."""
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def devices_by_node(gpus: bool) -> dict[str, int]:
    """How many each node has, if any. All of a node's CPUs count as one."""
    nodes = live_nodes()
    counts = {n: int(has.get("GPU", 0) if gpus else "CPU" in has) for n, has in nodes.items()}
    return {node: count for node, count in counts.items() if count}


def ask_for_devices(gpus: int = 0, cores: int = 0) -> None:
    """Tell Ray's autoscaler what the pool could use. This stands until the next request.

    Actors start at once on the devices that are there, so the autoscaler sees nothing pending.
    """
    from ray.autoscaler.sdk import request_resources  # slow to import, and rarely needed

    request_resources(bundles=[{"GPU": 1}] * gpus + [{"CPU": 1}] * cores)
