"""`moeray inspect`."""

import json
from dataclasses import asdict
from typing import Annotated

import typer
from pydantic import ByteSize, TypeAdapter, ValidationError

from moeray.checkpoint.hub import HubError
from moeray.errors import StartupError
from moeray.model.spec import DType, Quantize
from router_service.cli.flags import AsJson
from router_service.cli.terminal import printable
from router_service.settings import load_settings


def inspect(
    model: Annotated[str, typer.Argument(help="A hub name or a folder.")],
    actor_memory: Annotated[
        str,
        typer.Option(
            metavar="SIZE",
            help="The memory for one actor's experts. The default is what an 80 GB GPU offers.",
        ),
    ] = "64GB",
    revision: Annotated[str | None, typer.Option(help="As for 'moeray serve'.")] = None,
    dtype: Annotated[DType | None, typer.Option(help="As for 'moeray serve'.")] = None,
    quantize: Annotated[Quantize | None, typer.Option(help="As for 'moeray serve'.")] = None,
    as_json: AsJson = False,
) -> None:
    """Say whether a model is supported and what it needs, without downloading its weights."""
    try:
        budget = TypeAdapter(ByteSize).validate_python(actor_memory)
    except ValidationError:
        raise typer.BadParameter("--actor-memory must be a size such as 80GB or 24GiB.") from None
    from router_service.planning.needs import assess  # loads torch

    settings = load_settings(
        {"model": model, "revision": revision, "dtype": dtype, "quantize": quantize}
    )
    try:
        needs = assess(settings, budget)
    except StartupError as error:
        if as_json and not isinstance(error, HubError):
            print(json.dumps({"supported": False, "reason": str(error)}, indent=2))
        raise
    if as_json:
        print(json.dumps({"supported": True, **asdict(needs)}, indent=2))
        return

    checked = "its tensors match" if needs.tensors_checked else "it has no weights to check"
    kv_cache = f"{_size(needs.kv_token_bytes)} a token"
    if needs.kv_window_bytes:
        kv_cache += f", and {_size(needs.kv_window_bytes)} a sequence for its windows"
    if needs.actors:
        actors = (
            f"{needs.actors} to serve, {needs.actors_to_survive_loss} to survive losing one, "
            f"with {_size(budget)} each beside the router"
        )
    else:
        actors = f"{_size(budget)} cannot hold one expert of each layer"
    lines = {
        "Layers": f"{needs.layers}, of which {needs.moe_layers} have {needs.experts} experts",
        "Router": f"{_size(needs.router_bytes)} of weights in {needs.router_format}",
        "KV cache": kv_cache,
        "Context": f"up to {needs.max_positions:,} tokens",
        "An expert": f"{_size(needs.expert_bytes)} in {needs.expert_format}",
        "All experts": _size(needs.pool_bytes),
        "Actors": actors,
    }
    print(f"{printable(model)} is supported, and {checked}.")
    for name, text in lines.items():
        print(f"  {name:12} {text}")


def _size(size: int) -> str:
    return ByteSize(size).human_readable(decimal=True, separator=" ")
