"""A client for a running server, or for one that is started just for this command."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import typer

from moeray import Client
from router_service.cli.terminal import announce
from router_service.launch.logs import LEVEL_VARIABLE
from router_service.launch.server import running_server
from router_service.settings import load_settings


@contextmanager
def connected(model: str | None, server: str | None) -> Iterator[Client]:
    """Yields a client of `server`, or else of a private server that runs `model` meanwhile."""
    if model and server:
        raise typer.BadParameter("Give --model or --server, not both.")
    if server:
        with Client(server) as client:
            yield client
        return
    flags = {
        "host": "127.0.0.1",
        "grpc_port": 0,
        "http_port": 0,
        "log_level": os.environ.get(LEVEL_VARIABLE) or "warning",
    }
    if model:
        flags["model"] = model
    settings = load_settings(flags)
    with running_server(settings, announce) as running, running.client() as client:
        yield client
