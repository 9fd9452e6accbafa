"""Draws a server's state, and the load on its experts and actors."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from rich import box
from rich.table import Table
from rich.text import Text

from moeray import Status
from router_service.cli.terminal import printable

_SHADES = " ░▒▓█"
_COLOURS = "default", "blue", "cyan", "yellow", "red"
_THRESHOLDS = [0.25, 0.75, 1.25, 2.0]  # times an even share


def count_expert_tokens(routed: NDArray[np.int32], experts: int) -> NDArray[np.int64]:
    """From routing [tokens, layers, top_k] to tokens [layers, experts]."""
    return np.stack(
        [np.bincount(layer.ravel(), minlength=experts) for layer in routed.swapaxes(0, 1)]
    )


def heat_map(
    load: NDArray[np.int64],
    numbers: list[int],
    width: int,
    height: int | None = None,
    heading: str = "Tokens per expert",
) -> Text:
    """Where layers or experts outnumber the room, a cell shows the busiest that it spans."""
    layers, experts = load.shape
    shares = load / np.maximum(load.mean(axis=1, keepdims=True), 1e-9)
    room = max(width - 6, 1)
    rows = np.arange(0, layers, -(-layers // max(height or layers, 4)))
    columns = np.arange(0, experts, -(-experts // room))
    cells = np.maximum.reduceat(np.maximum.reduceat(shares, rows), columns, axis=1)
    repeat = 2 if 2 * len(columns) <= room else 1
    text = Text(f"{heading}, by layer (rows) and expert (columns 0 to {experts - 1}):\n")
    for layer, levels in zip(rows, np.digitize(cells, _THRESHOLDS), strict=True):
        shades = ((_SHADES[level] * repeat, _COLOURS[level]) for level in levels)
        text += Text.assemble(f"{numbers[layer]:3} |", *shades, "|\n")
    text += "    From"
    for level, start in enumerate(_THRESHOLDS, 1):
        text += Text.assemble(" ", (_SHADES[level], _COLOURS[level]), f" {start:g}x")
    return text + f" an even share. The busiest has {shares.max():.1f}x."


def describe(status: Status) -> str:
    health = "healthy" if status.healthy else f"NOT HEALTHY. {status.problem}"
    nodes = sorted(router.node for router in status.routers)
    routers = f" on {len(nodes)} routers ({', '.join(nodes)})" if len(nodes) > 1 else ""
    return printable(
        f"{status.model}: {health}\n"
        f"{status.layers} layers of {status.experts} experts, {describe_precision(status)}, "
        f"{status.kernels} kernels, {describe_context(status)}\n"
        f"{status.requests_running} requests running{routers}, {status.requests_waiting} waiting, "
        f"KV cache {status.kv_cache_usage:.0%} full\n"
        f"Imbalance {status.imbalance:.2f}, fewest replicas {status.fewest_replicas}, "
        f"{status.moves:,} experts moved, {status.restarts:,} actors replaced\n"
        f"{describe_promises(status)}"
    )


def describe_precision(status: Status) -> str:
    return " with ".join(filter(None, [status.dtype, status.quantize]))


def describe_context(status: Status) -> str:
    longest = status.max_model_len
    return f"context: {longest:,} tokens" if longest else "a single layer, for Forward"


def describe_promises(status: Status) -> str:
    answers = [
        "yes" if room else "no" for room in (status.survives_actor_loss, status.survives_node_loss)
    ]
    mixed = "\nThe pool may mix unlike devices, so the same request can give other bits."
    return (
        f"Room to survive losing an actor: {answers[0]}; a node: {answers[1]}"
        f"{'' if status.same_bits else mixed}"
    )


def actor_table(status: Status, busy_shares: Mapping[int, float] | None = None) -> Table:
    """It shows each actor's total busy time, or else its entry in `busy_shares`."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in "actor", "pid", "node", "device", "state", "link", "experts", "rows", "busy":
        table.add_column(name, overflow="fold")
    for actor in status.actors:
        cells = actor.id, actor.pid, actor.node, actor.device, actor.state, actor.link
        busy = f"{busy_shares[actor.id]:.0%}" if busy_shares else f"{actor.busy_seconds:.1f} s"
        load = f"{actor.experts:,}", f"{actor.rows:,}", busy
        table.add_row(*(printable(str(cell)) for cell in cells), *load)
    return table
