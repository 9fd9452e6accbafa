"""What Ray has no option for. tests/served fails without any one of these."""

import os
import shlex
import socket
import sys
from typing import Any

PUBLIC_ADDRESS_VARIABLE = "MOERAY_INTERNAL_GRPC_ADDRESS"
CONTROLLER_VARIABLE = "MOERAY_INTERNAL_CONTROLLER"
# Ray turns `worker_process_setup_hook` into this for a job, but ignores it in an actor's options.
SETUP_HOOK_VARIABLE = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"


def narrow_grpc_addresses() -> None:
    """Serve binds its gRPC servers to every interface.

    The public port goes to the user's host instead, and Serve's own ports to the node's address.
    Behind a Serve config's HAProxy, no port of a router is the public one, and the HAProxy of its
    own node calls it on 127.0.0.1.
    """
    import ray
    from grpc.aio._server import Server

    public_host, _, public_port = os.environ.get(PUBLIC_ADDRESS_VARIABLE, "").rpartition(":")
    add_port = Server.add_insecure_port

    def add_narrow_port(server: Any, address: str) -> int:
        _, _, port = address.rpartition(":")
        if port == public_port:
            return int(add_port(server, f"{public_host}:{port}"))
        node = ray.util.get_node_ip_address()
        if not public_port and port != "0" and node != "127.0.0.1":
            add_port(server, f"127.0.0.1:{port}")
        return int(add_port(server, f"[{node}]:{port}" if ":" in node else f"{node}:{port}"))

    Server.add_insecure_port = add_narrow_port  # type: ignore[assignment, method-assign]


def reuse_http_addresses() -> None:
    """Serve leaves out SO_REUSEADDR, so after a stop its HTTP port stays taken for a minute."""
    bind = socket.socket.bind

    def bind_reusing(listener: socket.socket, address: Any) -> None:
        if listener.type == socket.SOCK_STREAM and isinstance(address, tuple) and address[1]:
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        bind(listener, address)

    socket.socket.bind = bind_reusing  # type: ignore[assignment, method-assign]


def quoted_interpreter() -> dict[str, str]:
    """Fields for a `runtime_env`. Ray starts each worker by a shell, with Python's path unquoted.

    An ordinary path is left out, because a cluster's other nodes may have Python elsewhere.
    """
    quoted = shlex.quote(sys.executable)
    return {} if quoted == sys.executable else {"py_executable": quoted}


def hide_command_line() -> None:
    """Ray shows it in the cluster's list of jobs for good, and it may have keys."""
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


def leave_out_proxy() -> None:
    """Serve starts one even when replicas take requests directly, and the router waits for it."""
    if CONTROLLER_VARIABLE in os.environ:
        from ray.serve._private.proxy_state import ProxyStateManager

        ProxyStateManager._get_target_nodes = lambda *_: []  # type: ignore[method-assign]
