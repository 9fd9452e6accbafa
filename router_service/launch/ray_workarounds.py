"""What Ray has no option for, and can be had without its private API.

tests/served fails without any one of these. `expert_actors.ray_internals` has the rest.
"""

import os
import shlex
import socket
import sys
from typing import Any

PUBLIC_ADDRESS_VARIABLE = "MOERAY_INTERNAL_GRPC_ADDRESS"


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
