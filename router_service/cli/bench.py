"""`moeray bench`."""

import asyncio
import json
from contextlib import AsyncExitStack
from itertools import tee
from statistics import median
from typing import Annotated

import typer
from rich import box
from rich.table import Table

from router_service.bench.targets import connect
from router_service.bench.workloads import WARM_UP, WORKLOADS, measure, prose_tokens
from router_service.cli.flags import AsJson
from router_service.cli.terminal import announce, printable, show_result

Figures = dict[str, dict[str, list[float]]]  # tokens a second, by server, workload and round


def bench(
    servers: Annotated[
        list[str] | None,
        typer.Argument(
            help="OpenAI-style URLs, or HOST:PORT for moeray's gRPC. Several take turns.",
            show_default="http://127.0.0.1:8000",
        ),
    ] = None,
    workload: Annotated[
        list[str] | None,
        typer.Option(
            help=f"One of {', '.join(WORKLOADS)}. It may be repeated.", show_default="all"
        ),
    ] = None,
    rounds: Annotated[int, typer.Option(min=1, help="How often to run each workload.")] = 3,
    tokenizer: Annotated[
        str | None, typer.Option(help="Makes the prompts.", show_default="the first server's model")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Measure running servers in tokens a second."""
    names = list(dict.fromkeys(workload or WORKLOADS))
    if unknown := set(names) - WORKLOADS.keys():
        raise typer.BadParameter(f"There is no workload {min(unknown)!r}.")
    figures = asyncio.run(_run(servers or ["http://127.0.0.1:8000"], names, rounds, tokenizer))
    if as_json:
        print(json.dumps(figures, indent=2))
        return
    table = Table("workload", *map(printable, figures), box=box.SIMPLE_HEAD)
    table.caption = f"Tokens a second: the median of {rounds} rounds, and their range."
    for name in names:
        runs = [by_workload[name] for by_workload in figures.values()]
        cells = (f"{median(run):.1f} ({min(run):.1f} to {max(run):.1f})" for run in runs)
        table.add_row(f"{name}: {WORKLOADS[name]}", *cells)
    show_result(table)


async def _run(servers: list[str], names: list[str], rounds: int, tokenizer: str | None) -> Figures:
    """Measures the servers in turn on the same prompts, so that drift affects all alike."""
    async with AsyncExitStack() as stack:
        targets = {server: connect(server) for server in servers}
        for target in targets.values():
            stack.push_async_callback(target.close)
        prose = prose_tokens(tokenizer or await targets[servers[0]].model())
        prose_for = dict(zip(targets, tee(prose, len(targets)), strict=True))
        announce("Warming up")
        for server, target in targets.items():
            await measure(target, WARM_UP, prose_for[server])
        figures: Figures = {server: {name: [] for name in names} for server in targets}
        for number in range(rounds):
            announce(f"Round {number + 1} of {rounds}")
            for name in names:
                for server, target in targets.items():
                    rate = await measure(target, WORKLOADS[name], prose_for[server])
                    figures[server][name].append(rate)
        return figures
