"""What a model needs to be served, from its config and its tensors' headers."""

from dataclasses import dataclass

from moeray.model.spec import ModelSpec
from moeray.preflight import check_model, describe_model
from router_service.settings import Settings

_WEIGHT_SUFFIXES = ".safetensors", ".bin", ".pt", ".pth", ".gguf"


@dataclass(frozen=True)
class Needs:
    """The sizes that `moeray inspect` reports."""

    tensors_checked: bool
    layers: int
    moe_layers: int
    experts: int  # in each of those
    max_positions: int
    router_format: str
    router_bytes: int
    kv_token_bytes: int  # in the layers that attend to everything
    kv_window_bytes: int  # for a sequence, in the others
    expert_format: str
    expert_bytes: int
    pool_bytes: int
    actors: int | None  # None if no number will do
    actors_to_survive_loss: int | None


def assess(settings: Settings, actor_bytes: int) -> Needs:
    """A folder that has no weights is judged by the rest."""
    model = describe_model(settings)
    files, spec, precision = model.files, model.spec, model.precision
    stored = (path.suffix in _WEIGHT_SUFFIXES for path in files.folder.iterdir())
    has_weights = files.revision is not None or any(stored)
    check_model(model, tensors=has_weights)
    slots = model.slots(actor_bytes)
    actors = -(-spec.experts.count // slots) if slots else None
    attention = spec.layers if isinstance(spec, ModelSpec) else ()
    return Needs(
        tensors_checked=has_weights,
        layers=spec.num_layers,
        moe_layers=len(spec.moe_layers),
        experts=spec.experts.count,
        max_positions=spec.max_positions if isinstance(spec, ModelSpec) else 0,
        router_format=precision.router_format.label(precision.dtype),
        router_bytes=model.router_bytes,
        kv_token_bytes=sum(a.kv_width for a in attention if not a.window) * precision.itemsize,
        kv_window_bytes=sum(a.kv_width * (a.window or 0) for a in attention) * precision.itemsize,
        expert_format=spec.experts.format.label(precision.dtype),
        expert_bytes=model.expert_bytes,
        pool_bytes=model.pool_bytes,
        actors=actors,
        actors_to_survive_loss=actors and actors + 1,
    )
