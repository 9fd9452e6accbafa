"""Ray's nodes: those that there are, and those that the pool asks the autoscaler for."""

import asyncio
from typing import Any

import ray

from expert_actors.pool.cluster import Nodes
from expert_actors.pool.state import PoolState
from expert_actors.ray_internals import HEAD_RESOURCE, autoscaler_status, kv_get

ON_HEAD: dict[str, Any] = {"num_cpus": 0, "resources": {HEAD_RESOURCE: 0.001}}

_POLL_SECONDS = 2.0
_STATUS_TIMEOUT_SECONDS = 10


def live_nodes() -> Nodes:
    return {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}


def set_device_request(gpus: int, cores: int) -> None:
    """Tells Ray's autoscaler what the pool could use. This stands until the next request.

    Actors start at once on the devices that are there, so the autoscaler sees nothing pending.
    """
    from ray.autoscaler.sdk import request_resources  # slow to import, and rarely needed

    request_resources(bundles=[{"GPU": 1}] * gpus + [{"CPU": 1}] * cores)


async def request_devices(gpus: int, cores: int) -> bool:
    """Sets the request, and waits for the autoscaler to say whether its limits allow that.

    Only version 2 answers. Under version 1, which grants what it can, or with no autoscaler, the
    request stands and this waits for ever.
    """
    set_device_request(gpus, cores)
    asked = await asyncio.to_thread(autoscaler_status, _STATUS_TIMEOUT_SECONDS)
    while True:
        await asyncio.sleep(_POLL_SECONDS)
        status = await asyncio.to_thread(autoscaler_status, _STATUS_TIMEOUT_SECONDS)
        if status.seen_version > asked.cluster_version:
            return status.is_feasible


def release_devices(namespace: str) -> None:
    """Lets the autoscaler take back any machines that a pool, now ended, had asked for."""
    saved = kv_get(namespace)
    if saved and PoolState.from_bytes(saved).has_requested_devices:
        set_device_request(gpus=0, cores=0)
