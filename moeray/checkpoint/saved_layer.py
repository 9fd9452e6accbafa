"""The folder that `moeray.nn.MoE` saves: a config.json, and the safetensors file that it names.

| Tensor                      | Shape                                                           |
|-----------------------------|-----------------------------------------------------------------|
| gate.weight                 | [experts, hidden]                                               |
| choice_bias                 | [experts], with `loss_free`                                     |
| experts.up, experts.up_bias | [experts, width, hidden] and [experts, width]                   |
| experts.down, .down_bias    | [experts, hidden, width] and [experts, hidden]                  |
| shared.*                    | the same, for one expert as wide as all the shared ones         |

SwiGLU has no biases, and its `up` has twice the rows: the gate's, then the up matrix's.
"""

import json
import os
import re
import secrets
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from safetensors.torch import save_file
from torch import Tensor

from moeray.checkpoint.files import LAYER_TYPE, read_json
from moeray.checkpoint.projections import Scope
from moeray.errors import StartupError
from moeray.model.spec import (
    Activation,
    ActivationKind,
    DType,
    ExpertSpec,
    GateSpec,
    SavedLayerSpec,
)
from moeray.quant.formats import ExpertWeights, Weight
from moeray.validation import describe

FORMAT_VERSION = 1
_WEIGHTS = r"layer-[0-9a-f]{16}\.safetensors"


class LayerConfig(BaseModel):
    """The arguments of `moeray.nn.MoE`, which describes them."""

    model_config = ConfigDict(frozen=True, extra="forbid", title="MoE")

    hidden_size: int = Field(gt=0)
    expert_size: int = Field(gt=0)
    num_experts: int = Field(gt=0)
    top_k: int = Field(gt=0)
    activation: ActivationKind
    gating: Literal["softmax", "sigmoid"]
    normalise: bool
    shared_experts: int = Field(ge=0)
    loss_free: bool

    @property
    def experts(self) -> ExpertSpec:
        sizes = self.num_experts, self.top_k, self.hidden_size, self.expert_size
        activation = Activation(kind=self.activation)
        return ExpertSpec(*sizes, bias=not activation.gated, activation=activation)

    @property
    def gate(self) -> GateSpec:
        return GateSpec(self.gating, self.normalise, bias="choice" if self.loss_free else None)

    @model_validator(mode="after")
    def _check_top_k(self) -> Self:
        if self.top_k > self.num_experts:
            raise ValueError("top_k cannot be more than num_experts")
        return self


class _Stored(BaseModel):
    """The content of a saved layer's config.json, apart from its type and format version."""

    layer: LayerConfig
    dtype: DType
    weights: str = Field(pattern=f"^{_WEIGHTS}$")


def shared_spec(spec: ExpertSpec, width: int) -> ExpertSpec:
    """Describes all the shared experts as a single one of that `width`."""
    return replace(spec, count=1, top_k=1, width=width)


def write(folder: Path, config: LayerConfig, tensors: dict[str, Tensor], dtype: DType) -> None:
    """Saves a layer. The old save stays whole until config.json is replaced, in one rename."""
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / "config.json"
    old = read_json(path) if path.exists() else {"model_type": LAYER_TYPE}
    if old.get("model_type") != LAYER_TYPE:
        raise FileExistsError(f"{folder} holds another kind of model. Save to a folder of its own.")
    weights = folder / f"layer-{secrets.token_hex(8)}.safetensors"
    draft = weights.with_suffix(".json")
    stored = _Stored(layer=config, dtype=dtype, weights=weights.name)
    header = {"model_type": LAYER_TYPE, "format_version": FORMAT_VERSION}
    try:
        draft.write_text(json.dumps(header | stored.model_dump(), indent=2) + "\n")
        save_file(tensors, weights)
        weights.chmod(draft.stat().st_mode)  # safetensors ignores the umask
        _sync(weights, draft)
    except BaseException:
        for own in weights, draft:
            own.unlink(missing_ok=True)
        raise
    draft.replace(path)
    _sync(folder)
    if re.fullmatch(_WEIGHTS, previous := str(old.get("weights"))):
        with suppress(FileNotFoundError):
            (folder / previous).unlink()


def read_config(folder: Path) -> tuple[LayerConfig, SavedLayerSpec]:
    settings: dict[str, Any] = read_json(path := folder / "config.json")
    if settings.get("model_type") != LAYER_TYPE:
        raise StartupError(f"{folder} does not hold a layer that moeray.nn.MoE saved.")
    if (version := settings.get("format_version")) != FORMAT_VERSION:
        raise StartupError(
            f"{path} has format version {version!r}, and this moeray reads {FORMAT_VERSION}."
        )
    try:
        stored = _Stored.model_validate(settings)
    except ValidationError as error:
        raise StartupError(f"{path} is not valid: {describe(error)}") from None
    config = stored.layer
    return config, SavedLayerSpec(
        hidden=config.hidden_size,
        experts=config.experts,
        gate=config.gate,
        shared_width=config.shared_experts * config.expert_size,
        file=stored.weights,
        dtype=stored.dtype,
    )


def read_saved_expert(scope: Scope, spec: ExpertSpec, index: int) -> ExpertWeights:
    """Reads expert `index` from the stacked tensors in `scope`."""
    rows = spec.up_rows
    up = scope.read("up", spec.count, rows, spec.hidden, expert=index)
    down = scope.read("down", spec.count, spec.hidden, spec.width, expert=index)
    if spec.activation.gated:
        return ExpertWeights(*map(Weight, (*up.chunk(2), down)))
    return ExpertWeights(
        None,
        Weight(up, bias=scope.read("up_bias", spec.count, rows, expert=index)),
        Weight(down, bias=scope.read("down_bias", spec.count, spec.hidden, expert=index)),
    )


def _sync(*paths: Path) -> None:
    for path in paths:
        file = os.open(path, os.O_RDONLY)
        try:
            os.fsync(file)
        finally:
            os.close(file)
