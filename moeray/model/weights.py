"""The router's weights, expanded from any quantised format and packed for its back end."""

from dataclasses import dataclass

from torch import Tensor

from moeray.checkpoint.layout import (
    LatentTensors,
    LayerTensors,
    read_blocks,
    read_layer,
    read_outer,
)
from moeray.checkpoint.tensors import Checkpoint
from moeray.kernels.interface import AnyBackend
from moeray.model.attention import Attention, Matrix, pack_together
from moeray.model.mla import MLAAttention
from moeray.model.spec import AttentionSpec, GateSpec, ModelSpec
from moeray.quant.formats import ExpertWeights

_ONE_SIGMOID = GateSpec("sigmoid", normalise=False)


@dataclass(frozen=True)
class MLP:
    """A dense layer's feed-forward network, or a shared expert."""

    width: int
    gate_up: Matrix
    down: Matrix


@dataclass(frozen=True)
class LayerWeights:
    attention_norm: Tensor
    heads: Attention | MLAAttention
    sinks: Tensor | None
    output: Matrix
    gate_norm: Tensor


@dataclass(frozen=True)
class Block:
    gate: object | None  # None in a dense layer
    local: MLP | None
    shared_gate: object | None


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    layers: tuple[LayerWeights, ...]
    norm: Tensor  # with any divisor of the logits
    head: Matrix


def load_blocks(checkpoint: Checkpoint, spec: ModelSpec, backend: AnyBackend) -> list[Block]:
    """What the mixer needs, for each layer."""
    return [
        Block(
            gate=block.gate and backend.pack_gate(spec.gate, block.gate),
            local=_pack_network(block.local, spec, backend) if block.local else None,
            shared_gate=block.shared_gate and backend.pack_gate(_ONE_SIGMOID, block.shared_gate),
        )
        for block in read_blocks(checkpoint, spec)
    ]


def load_weights(checkpoint: Checkpoint, spec: ModelSpec, backend: AnyBackend) -> Weights:
    """What the decoder needs around that."""
    outer = read_outer(checkpoint, spec)
    layers = (
        _pack_layer(read_layer(checkpoint, spec, number), attention, spec, backend)
        for number, attention in enumerate(spec.layers)
    )
    return Weights(
        embedding=backend.device.copy(outer.embedding, backend.dtype),
        layers=tuple(layers),
        norm=backend.device.copy(outer.norm.float() / spec.logit_divisor),
        head=pack_together(backend, outer.head),
    )


def _pack_layer(
    tensors: LayerTensors, attention: AttentionSpec, spec: ModelSpec, backend: AnyBackend
) -> LayerWeights:
    copy = backend.device.copy
    return LayerWeights(
        attention_norm=copy(tensors.attention_norm),
        heads=MLAAttention(tensors.heads, attention, backend)
        if isinstance(tensors.heads, LatentTensors)
        else Attention(tensors.heads, attention, spec.norm_epsilon, backend),
        sinks=None if tensors.sinks is None else copy(tensors.sinks),
        output=pack_together(backend, tensors.output),
        gate_norm=copy(tensors.gate_norm),
    )


def _pack_network(network: ExpertWeights, spec: ModelSpec, backend: AnyBackend) -> MLP:
    up = network.up
    if network.gate:
        first = backend.pack_gated(network.gate.expand(), up.expand())
    else:
        first = backend.pack(up.expand(), up.bias, spec.experts.activation)
    return MLP(len(up.values), first, pack_together(backend, network.down))
