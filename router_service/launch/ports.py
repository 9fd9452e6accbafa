"""Checks the server's ports, and finds free ones."""

import errno
import socket
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from ipaddress import ip_address

import psutil

from moeray.errors import StartupError
from router_service.settings import Settings


@dataclass(frozen=True)
class Ports:
    """Where the server listens for gRPC and for HTTP."""

    host: str  # an IP address
    grpc: int
    http: int

    @property
    def grpc_address(self) -> str:
        return self._join(self.grpc)

    @property
    def http_url(self) -> str:
        return f"http://{self._join(self.http)}"

    def _join(self, port: int) -> str:
        return f"[{self.host}]:{port}" if ":" in self.host else f"{self.host}:{port}"


@contextmanager
def hold_ports(settings: Settings) -> Iterator[Ports]:
    """Keeps the ports bound, so that none of Ray's many processes is given one by chance.

    Serve can still listen on them, because both sides set SO_REUSEADDR and this one never listens.
    """
    with (
        _bind(settings.host, settings.grpc_port, "--grpc-port") as grpc,
        _bind(settings.host, settings.http_port, "--http-port") as http,
    ):
        host, grpc_port, *_ = grpc.getsockname()
        yield Ports(host, grpc_port, http.getsockname()[1])


def check_listeners(ports: Ports, processes: Collection[int]) -> None:
    """Refuses to serve if a socket is open to more addresses than the user asked for.

    Keeping Ray and Serve off the network rests on their internals, so the result is checked. Our
    two ports must be on the chosen host, and any other port of `processes` on loopback.
    """
    host = ip_address(ports.host)
    for connection in psutil.net_connections("tcp"):
        if connection.status != psutil.CONN_LISTEN or not connection.laddr:
            continue
        ip, port = connection.laddr
        address = ip_address(ip.removeprefix("::ffff:"))
        if port in (ports.grpc, ports.http):
            is_exposed = address.is_unspecified and not host.is_unspecified
        else:
            is_exposed = connection.pid in processes and not address.is_loopback
        if is_exposed:
            raise StartupError(
                f"Ray listens on {address}, port {port}, which would open the server to other "
                "machines. Install the versions in constraints.txt."
            )


def _bind(host: str, port: int, flag: str) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    bound = socket.socket(family)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
        return bound
    except (OSError, TypeError) as error:
        bound.close()
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(f"Port {port} is taken. Choose another with {flag}.") from None
        reason = getattr(error, "strerror", error)
        raise StartupError(f"Cannot listen on {host!r}, port {port}: {reason}.") from None
