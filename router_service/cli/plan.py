"""`moeray plan`."""

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from pydantic import BaseModel, Field, NonNegativeInt, TypeAdapter, ValidationError

from expert_actors.placement import planner
from expert_actors.placement.measures import (
    Loads,
    Placement,
    StoreCapacity,
    count_moves,
    has_room,
    imbalance,
)
from moeray.errors import InvalidRequest
from moeray.validation import describe
from router_service.cli.flags import AsJson
from router_service.settings import MAX_ACTORS

_Count = Annotated[float, Field(ge=0, allow_inf_nan=False)]
_LoadsFile = Annotated[list[Annotated[list[_Count], Field(min_length=1)]], Field(min_length=1)]


class _PlanFile(BaseModel):
    """The part of an earlier `--json` output that `--current` reads."""

    placement: list[list[list[NonNegativeInt]]]  # [layer][actor][expert ids]


def plan(
    loads: Annotated[Path, typer.Option(help="A JSON file of tokens, as [layer][expert].")],
    actors: Annotated[int, typer.Option(min=1, max=MAX_ACTORS, help="How many actors.")],
    slots: Annotated[int, typer.Option(min=1, help="How many experts of a layer each can hold.")],
    replicas: Annotated[int, typer.Option(min=1, help="The fewest copies of each expert.")] = 1,
    current: Annotated[
        Path | None, typer.Option(help="An earlier --json output, to move as little as possible.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Plan a placement for some loads, without a server."""
    tokens = _read_loads(loads)
    layers, experts = tokens.shape
    stores = [StoreCapacity(min(slots, experts))] * actors
    if not has_room(stores, experts, replicas):
        raise InvalidRequest(
            f"{actors} actors with {slots} slots cannot hold {replicas} x {experts} experts."
        )
    before = _read_placement(current, layers, experts) if current else None
    start = np.zeros((actors, layers, experts), np.bool_)
    if before is not None:
        start[: len(before)] = before[:actors]
    after = planner.plan_placement(tokens, stores, start, replicas)

    report: dict[str, Any] = {"imbalance": imbalance(tokens, stores, after)}
    report["moves"] = count_moves(start, after)
    if before is not None:
        report["imbalance_before"] = imbalance(tokens, stores[:1] * len(before), before)
    ids = [[np.flatnonzero(held).tolist() for held in layer] for layer in after.swapaxes(0, 1)]
    if as_json:
        print(json.dumps(report | {"placement": ids}))
        return
    for layer, held in enumerate(ids):
        print(f"layer {layer}:", " | ".join(" ".join(map(str, own)) for own in held))
    was = f" (was {report['imbalance_before']:.3f})" if current else ""
    print(f"Imbalance {report['imbalance']:.3f}{was}, with {report['moves']:,} experts to load.")


def _read(path: Path, kind: Any) -> Any:
    try:
        return TypeAdapter(kind).validate_python(json.loads(path.read_bytes()))
    except OSError as error:
        raise InvalidRequest(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError as error:
        raise InvalidRequest(f"{path} has the wrong form: {describe(error)}") from None
    except (ValueError, RecursionError) as error:
        raise InvalidRequest(f"{path} is not valid JSON: {error}.") from None


def _read_loads(path: Path) -> Loads:
    layers = _read(path, _LoadsFile)
    for number, layer in enumerate(layers):
        if len(layer) != len(layers[0]):
            raise InvalidRequest(
                f"In {path}, layer {number} has {len(layer)} experts and layer 0 {len(layers[0])}."
            )
    return np.array(layers)


def _read_placement(path: Path, layers: int, experts: int) -> Placement:
    ids = _read(path, _PlanFile).placement
    if len(ids) != layers or not all(ids):
        raise InvalidRequest(f"{path} must place actors in each of the loads' {layers} layers.")
    placement = np.zeros((max(map(len, ids)), layers, experts), np.bool_)
    for layer, actors in enumerate(ids):
        for actor, held in enumerate(actors):
            if max(held, default=0) >= experts:
                raise InvalidRequest(
                    f"{path} has expert {max(held)}, but the loads have {experts}."
                )
            placement[actor, layer, held] = True
    return placement
