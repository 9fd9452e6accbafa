"""`moeray top`."""

import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.text import Text

from moeray import Load, Status, Timeout, Unavailable
from moeray.client import DEFAULT_ADDRESS, Client
from router_service.cli.flags import Server
from router_service.cli.terminal import printable, show_result, stdout_console
from router_service.cli.views import actor_table, describe_status, heat_map

_WINDOW_UPDATES = 10
_OTHER_LINES = 14  # on the screen, besides the actors and the rows of the heat map


@dataclass(frozen=True)
class _Sample:
    """The server's status and load at one moment."""

    time: float
    status: Status
    load: Load


def top(
    server: Server = DEFAULT_ADDRESS,
    interval: Annotated[float, typer.Option(min=0.1, help="Seconds between updates.")] = 1.0,
    once: Annotated[bool, typer.Option("--once", help="Print one view and end.")] = False,
) -> None:
    """Watch the load on the experts and the actors, over the last ten updates."""
    with Client(server, timeout=5) as client, suppress(KeyboardInterrupt):
        samples = deque([_sample(client)], _WINDOW_UPDATES + 1)
        if once or not stdout_console.is_terminal:
            time.sleep(interval)
            show_result(_view(samples[0], _sample(client)))
            return
        with Live(
            _view(samples[0], samples[0]), console=stdout_console, screen=True, auto_refresh=False
        ) as live:
            while True:
                time.sleep(interval)
                try:
                    samples.append(_sample(client))
                    if samples[-1].load.expert_tokens.sum() < samples[0].load.expert_tokens.sum():
                        samples = deque([samples[-1]], samples.maxlen)  # a router has gone
                    live.update(_view(samples[0], samples[-1]), refresh=True)
                except (Timeout, Unavailable) as error:
                    live.update(Text(printable(str(error))), refresh=True)


def _sample(client: Client) -> _Sample:
    return _Sample(time.monotonic(), client.status(), client.load())


def _view(old: _Sample, new: _Sample) -> RenderableType:
    """Draws what happened between two samples."""
    seconds = max(new.time - old.time, 1e-9)
    generated = (new.load.generation_tokens - old.load.generation_tokens) / seconds
    read = (new.load.prompt_tokens - old.load.prompt_tokens) / seconds
    earlier = {actor.id: actor.busy_seconds for actor in old.status.actors}
    busy = {a.id: (a.busy_seconds - earlier.get(a.id, 0)) / seconds for a in new.status.actors}
    tokens = (new.load.expert_tokens - old.load.expert_tokens).clip(0)
    if tokens.any():
        heading = "Tokens per expert"
    else:
        tokens = new.load.expert_tokens
        heading = "Idle now. Tokens per expert since the start"
    height = stdout_console.height - len(new.status.actors) - _OTHER_LINES
    if tokens.any():
        experts = heat_map(tokens, new.status.layer_numbers, stdout_console.width, height, heading)
    else:
        experts = Text("No expert has had a token yet.")
    return Group(
        Text(describe_status(new.status)),
        Text(f"{generated:,.1f} tokens/s generated, {read:,.1f} tokens/s read", style="bold"),
        actor_table(new.status, busy),
        experts,
    )
