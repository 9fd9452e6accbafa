"""Every use of Ray's private API. Check each of these when Ray is upgraded.

Check `router_service/launch/ray_workarounds.py` and Serve's variables in `ray_runtime.py` then too.
They rest on how Ray behaves, without importing anything private.

The launcher imports this module before it has set the variables that Ray reads on import, and each
worker imports it as it starts. So Ray is imported only inside the functions.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

HEAD_RESOURCE = "node:__internal_head__"  # only Ray's head node has it
# Ray turns `worker_process_setup_hook` into this for a job, but ignores it in an actor's options.
SETUP_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"


# The key-value store on the head node, which outlives any process of the pool


def kv_get(key: str) -> bytes | None:
    from ray.experimental import internal_kv

    value: bytes | None = internal_kv._internal_kv_get(key)
    return value


def kv_put(key: str, value: bytes, overwrite: bool = True) -> bool:
    """Returns whether the key already had a value."""
    from ray.experimental import internal_kv

    return bool(internal_kv._internal_kv_put(key, value, overwrite=overwrite))


def kv_delete(key: str, by_prefix: bool = False) -> None:
    from ray.experimental import internal_kv

    internal_kv._internal_kv_del(key, del_by_prefix=by_prefix)


# The autoscaler


class AutoscalerStatus(NamedTuple):
    """How far version 2 of the autoscaler has got with the cluster's resource requests."""

    cluster_version: int  # of the cluster's resources and requests, now
    seen_version: int  # the last of those that the autoscaler has looked at
    is_feasible: bool  # whether the requests of that version fit the cluster's limits


def autoscaler_status(timeout: int) -> AutoscalerStatus:
    """Asks the head node, and blocks for up to `timeout` seconds."""
    from ray.core.generated import autoscaler_pb2
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    reply = internal_kv_get_gcs_client().get_cluster_status(timeout_s=timeout)
    status = autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]
    return AutoscalerStatus(
        status.cluster_resource_state.cluster_resource_state_version,
        status.autoscaling_state.last_seen_cluster_resource_state_version,
        not status.autoscaling_state.infeasible_cluster_resource_constraints,
    )


# The driver, and a Ray that it starts for itself


def init_local_ray(folder: Path, memory: int, **options: Any) -> None:
    """Starts a Ray that keeps its files in `folder`, and takes its node to have `memory` bytes."""
    import ray

    ray.init("local", _temp_dir=str(folder), _memory=memory, **options)


def hide_command_line() -> None:
    """Keeps it out of the cluster's list of jobs, which is kept for good: it may contain keys."""
    from ray._private import utils

    utils.get_entrypoint_name = lambda: "moeray"


def silence_driver() -> None:
    """Even with `log_to_driver=False`, Ray prints every worker's death to standard output."""
    from ray._private import worker

    worker._worker_logs_enabled = False


def leave_out_monitors() -> None:
    """A private Ray needs no autoscaler, no usage reports, and nobody to forward its logs.

    Their three processes take 2 s and 170 MiB, and the last keeps dead workers' files open.
    """
    from ray._private.node import Node

    for name in "start_monitor", "start_api_server", "start_log_monitor":
        setattr(Node, name, lambda *_, **__: None)


def end_daemons_at_once() -> None:
    """`ray.shutdown` would wait a second for each to obey SIGTERM, which ours have blocked."""
    from ray._private.node import Node

    kill = Node.kill_all_processes

    def kill_at_once(node: Node, **options: bool) -> None:
        kill(node, **options | {"allow_graceful": False})

    Node.kill_all_processes = kill_at_once  # type: ignore[assignment, method-assign]


# Serve


def is_serve_running() -> bool:
    from ray.serve.context import _get_global_client

    return _get_global_client(raise_if_no_controller_running=False) is not None


def leave_out_proxy() -> None:
    """Keeps Serve's controller, in whose process this is called, from starting a proxy.

    It would start one even when replicas take requests directly, and the router would wait for it.
    """
    from ray.serve._private.proxy_state import ProxyStateManager

    ProxyStateManager._get_target_nodes = lambda *_: []  # type: ignore[method-assign]


def replica_http_addresses() -> list[str]:
    """The addresses of the calling replica and its peers if HAProxy is in front, and else none.

    Only Serve's controller knows them.
    """
    import ray
    from ray import serve
    from ray.serve._private.constants import RAY_SERVE_ENABLE_HA_PROXY
    from ray.serve.context import _get_global_client

    if not RAY_SERVE_ENABLE_HA_PROXY:
        return []
    client: Any = _get_global_client()
    name = serve.get_replica_context().app_name
    groups = ray.get(client._controller.get_target_groups.remote(name, from_proxy_manager=True))
    targets = (target for group in groups if group.protocol == "HTTP" for target in group.targets)
    return [f"{target.ip}:{target.port}" for target in targets]


def configure_ingress(http_protocol: type[Any], grpc_options: Iterable[tuple[str, Any]]) -> None:
    """Sets uvicorn's protocol class and gRPC's server options, for which Serve has no settings.

    Call it in a replica's constructor: Serve starts the replica's servers after that.
    """
    from ray.serve._private.constants import DEFAULT_GRPC_SERVER_OPTIONS
    from uvicorn.protocols.http import auto

    auto.AutoHTTPProtocol = http_protocol
    DEFAULT_GRPC_SERVER_OPTIONS.extend(grpc_options)
