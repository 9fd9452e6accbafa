"""`moeray scale`, `moeray drain` and `moeray rebalance`."""

from typing import Annotated

import typer

from moeray.client import DEFAULT_ADDRESS, Client
from router_service.cli.flags import Server
from router_service.cli.prometheus import query_loads
from router_service.cli.terminal import show_result
from router_service.cli.views import actor_table, describe_resilience


def scale(
    actors: Annotated[int, typer.Argument(help="How many actors the pool should have.")],
    server: Server = DEFAULT_ADDRESS,
) -> None:
    """Grow or shrink the pool while it serves."""
    with Client(server) as client:
        client.scale(actors)
        _show_pool(client)


def drain(
    actor: Annotated[int, typer.Argument(help="The actor's id, as `moeray status` shows it.")],
    server: Server = DEFAULT_ADDRESS,
) -> None:
    """Move an actor's experts elsewhere and end it."""
    with Client(server) as client:
        client.drain(actor)
        _show_pool(client)


def rebalance(
    server: Server = DEFAULT_ADDRESS,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would move.")] = False,
    prometheus: Annotated[
        str | None, typer.Option(metavar="URL", help="Plan from this Prometheus' history.")
    ] = None,
    window: Annotated[
        str | None, typer.Option(help="How much history, such as 30m or 7d.", show_default="1h")
    ] = None,
) -> None:
    """Move and replicate experts to balance the recent load."""
    if window and not prometheus:
        raise typer.BadParameter("--window needs --prometheus.")
    with Client(server) as client:
        loads = None
        if prometheus:
            status = client.status()
            loads = query_loads(prometheus, window or "1h", status.layer_numbers, status.experts)
        result = client.rebalance(loads, dry_run=dry_run)
    before, after = result.imbalance_before, result.imbalance_after
    if result.moves:
        verb = "Would load" if dry_run else "Loaded"
        print(f"{verb} {result.moves:,} experts: imbalance {before:.3f} -> {after:.3f}.")
    else:
        print(f"Nothing to move: imbalance {before:.3f}.")


def _show_pool(client: Client) -> None:
    status = client.status()
    print(describe_resilience(status))
    show_result(actor_table(status))
