"""The entry point: the commands, and how errors and signals end them."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from moeray.errors import MoerayError
from router_service.cli.bench import bench
from router_service.cli.chat import chat
from router_service.cli.control import drain, rebalance, scale
from router_service.cli.generate import generate
from router_service.cli.inspect import inspect
from router_service.cli.plan import plan
from router_service.cli.serve import serve
from router_service.cli.status import status
from router_service.cli.terminal import printable
from router_service.cli.top import top

app = typer.Typer(
    help="Serve Mixture-of-Experts language models, with the experts as Ray actors.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # its table cuts long flags short
    pretty_exceptions_enable=False,
)
for command in serve, generate, chat, inspect, status, top, scale, drain, rebalance, plan, bench:
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"moeray {version('moeray')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", "-V", callback=_show_version, help="Print the version and end."),
    ] = False,
) -> None:
    """Declares the options that come before a command."""


def main() -> None:
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    try:
        app()
    except MoerayError as error:
        sys.exit(printable("\n".join([f"Error: {error}", *getattr(error, "__notes__", [])])))
