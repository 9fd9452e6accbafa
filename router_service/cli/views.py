"""Draws a server's state, and the load on its experts and actors."""

import math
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
_THRESHOLDS = [0.25, 0.75, 1.25, 2.0]  # times the mean load of a layer's experts


def count_expert_tokens(routed: NDArray[np.int32], experts: int) -> NDArray[np.int64]:
    """Counts routing [tokens, layers, top_k] into each expert's tokens [layers, experts]."""
    return np.stack(
        [np.bincount(layer.ravel(), minlength=experts) for layer in routed.swapaxes(0, 1)]
    )


def heat_map(
    load: NDArray[np.int64],
    layer_numbers: list[int],
    width: int,
    height: int | None = None,
    heading: str = "Tokens per expert",
) -> Text:
    """Draws `load`. Where layers or experts do not fit, a cell shows the busiest that it spans."""
    layers, experts = load.shape
    relative_load = load / np.maximum(load.mean(axis=1, keepdims=True), 1e-9)
    room = max(width - 6, 1)
    max_rows = max(height or layers, 4)
    rows = np.arange(0, layers, math.ceil(layers / max_rows))
    columns = np.arange(0, experts, math.ceil(experts / room))
    cells = np.maximum.reduceat(np.maximum.reduceat(relative_load, rows), columns, axis=1)
    cell_width = 2 if 2 * len(columns) <= room else 1
    text = Text(f"{heading}, by layer (rows) and expert (columns 0 to {experts - 1}):\n")
    for layer, levels in zip(rows, np.digitize(cells, _THRESHOLDS), strict=True):
        shades = ((_SHADES[level] * cell_width, _COLOURS[level]) for level in levels)
        text += Text.assemble(f"{layer_numbers[layer]:3} |", *shades, "|\n")
    text += "    From"
    for level, start in enumerate(_THRESHOLDS, 1):
        text += Text.assemble(" ", (_SHADES[level], _COLOURS[level]), f" {start:g}x")
    return text + f" an even share. The busiest has {relative_load.max():.1f}x."


def describe_status(status: Status) -> str:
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
        f"{describe_resilience(status)}"
    )


def describe_precision(status: Status) -> str:
    return " with ".join(name for name in (status.dtype, status.quantize) if name)


def describe_context(status: Status) -> str:
    if status.max_model_len:
        return f"context: {status.max_model_len:,} tokens"
    return "a single layer, for Forward"


def describe_resilience(status: Status) -> str:
    actor = "yes" if status.survives_actor_loss else "no"
    node = "yes" if status.survives_node_loss else "no"
    text = f"Room to survive losing an actor: {actor}; a node: {node}"
    if not status.same_bits:
        text += "\nThe pool may mix unlike devices, so the same request can give other bits."
    return text


def actor_table(status: Status, busy_fractions: Mapping[int, float] | None = None) -> Table:
    """Lists the actors, with their total busy time or else their entry in `busy_fractions`."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in "actor", "pid", "node", "device", "state", "link", "experts", "rows", "busy":
        table.add_column(name, overflow="fold")
    for actor in status.actors:
        cells = actor.id, actor.pid, actor.node, actor.device, actor.state, actor.link
        busy = (
            f"{busy_fractions[actor.id]:.0%}" if busy_fractions else f"{actor.busy_seconds:.1f} s"
        )
        load = f"{actor.experts:,}", f"{actor.rows:,}", busy
        table.add_row(*(printable(str(cell)) for cell in cells), *load)
    return table
