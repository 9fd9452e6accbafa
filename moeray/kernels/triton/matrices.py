"""Weights, gates and caches as the Triton kernels take them."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from moeray.kernels.devices import Device
from moeray.kernels.interface import PAGE_TOKENS
from moeray.kernels.slots import ALIGNMENT, PlainSlots, Projection
from moeray.kernels.triton.tiles import Constants, attention_tile, next_power_of_2, rope_tile
from moeray.model.spec import Activation, AttentionSpec, GateSpec
from moeray.quant.formats import PLAIN, Format, Weight


@dataclass(frozen=True)
class Matrix:
    """Packed weights as `grouped_gemm` takes them: one matrix, or one for each head or expert."""

    values: Tensor
    outputs: int
    inputs: int
    bias: Tensor | None = None
    scales: Tensor | None = None
    format: Format = PLAIN
    heads: int = 1
    activation: Activation | None = None
    up_distance: int = 0  # from a gate matrix to its up matrix
    distances: Tensor | None = None  # int64 [experts]


@dataclass(frozen=True)
class Bank:
    """One layer's packed experts."""

    gate_up: Matrix
    down: Matrix
    slots: Mapping[int, Tensor]  # keeps the memory at those distances alive

    @classmethod
    def gather(cls, layout: PlainSlots, slots: Mapping[int, Tensor], device: Device) -> "Bank":
        spec, first = layout.experts, next(iter(slots.values()))
        distances = torch.zeros(spec.count, dtype=torch.int64)
        distances[list(slots)] = torch.tensor([_distance(first, slot) for slot in slots.values()])
        distances, weights = device.copy(distances, torch.int64), layout.view(first)
        leading = weights.gate or weights.up

        def matrix(weight: Weight, inputs: int, activation: Activation | None) -> Matrix:
            return Matrix(
                weight.values.view(torch.uint8) if spec.format.code else weight.values,
                len(weight.values),
                inputs,
                weight.bias,
                weight.scales,
                spec.format,
                activation=activation,
                up_distance=_distance(leading.values, weights.up.values),
                distances=distances,
            )

        gate_up = matrix(leading, spec.hidden, spec.activation)
        return cls(gate_up, matrix(weights.down, spec.width, None), slots)


def pack_matrix(
    weights: list[Weight], activation: Activation | None, device: Device, dtype: torch.dtype
) -> Matrix:
    """Packs one weight, or a gate and an up, whose parts then all lie the same distance apart."""
    (outputs, inputs), first = weights[0].values.shape, weights[0]
    layout = Projection(outputs, inputs, dtype, first.format, first.bias is not None)
    memory = device.empty(len(weights), layout.size, dtype=torch.uint8)
    for own, weight in zip(memory, weights, strict=True):
        layout.pack(weight, own)
    stored, distance = layout.view(memory[0]), _distance(memory[0], memory[-1])
    return Matrix(
        stored.values,
        outputs,
        inputs,
        bias=stored.bias,
        scales=stored.scales,
        format=first.format,
        activation=activation,
        up_distance=distance,
    )


def _distance(first: Tensor, second: Tensor) -> int:
    """How far `second` lies after `first`, in units of ALIGNMENT bytes."""
    distance, rest = divmod(second.data_ptr() - first.data_ptr(), ALIGNMENT)
    assert rest == 0
    return distance


@dataclass(frozen=True)
class Gate:
    """A gate's weights on the device, with the constants of its kernel."""

    weight: Tensor
    bias: Tensor | None
    scale: float
    constants: Constants

    @classmethod
    def pack(cls, spec: GateSpec, weight: Weight, device: Device) -> "Gate":
        constants = {
            "COUNT": len(weight.values),
            "COUNT_BLOCK": next_power_of_2(len(weight.values)),
            "BIAS": spec.bias,
            "SIGMOID": spec.scores == "sigmoid",
            "NORMALISE": spec.normalise,
            "GROUPS": spec.groups,
            "TOP_GROUPS": spec.top_groups,
        }
        bias = None if weight.bias is None else device.copy(weight.bias)
        return cls(device.copy(weight.values), bias, float(spec.scale), constants)


class KVCache:
    """One layer's keys and values, each [pages, kv_heads, PAGE_TOKENS, its width]."""

    def __init__(self, spec: AttentionSpec, pages: int, device: Device, dtype: torch.dtype) -> None:
        shape = pages, spec.kv_heads, PAGE_TOKENS
        self.spec = spec
        self.keys = device.empty(*shape, spec.head_dim, dtype=dtype)
        self.values = None if spec.latent else device.empty(*shape, spec.v_head_dim, dtype=dtype)
        self.rope_tile, self.attention_tile = rope_tile(spec), attention_tile(spec, dtype)
