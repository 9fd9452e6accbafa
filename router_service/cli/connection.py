"""A client for a running server, or for one that is started just for this command."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from moeray import Client
from router_service.cli.terminal import announce
from router_service.launch.logs import LEVEL_VARIABLE
from router_service.launch.server import running_server
from router_service.settings import load_settings

Model = Annotated[
    str | None, typer.Option(help="Start this model for the while. By default, Granite.")
]
Elsewhere = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Ask this running server instead.")
]
Temperature = Annotated[
    float | None,
    typer.Option(min=0, help="0 takes the likeliest token.", show_default="the model's, or else 0"),
]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]


@contextmanager
def connected(model: str | None, server: str | None) -> Iterator[Client]:
    if model and server:
        raise typer.BadParameter("Give --model or --server, not both.")
    if server:
        with Client(server) as client:
            yield client
        return
    private = {"host": "127.0.0.1", "grpc_port": 0, "http_port": 0}
    quiet = {"log_level": os.environ.get(LEVEL_VARIABLE) or "warning"}
    settings = load_settings(private | quiet | ({"model": model} if model else {}))
    with running_server(settings, announce) as running, running.client() as client:
        yield client
