"""The router's weights, expanded from any quantised format and packed for its back end."""

from dataclasses import dataclass

from torch import Tensor

from moeray.checkpoint.layout import (
    LayerTensors,
    MLATensors,
    read_layer,
    read_mlp,
    read_moe,
    read_outer,
)
from moeray.checkpoint.tensors import Checkpoint
from moeray.kernels.interface import AnyBackend
from moeray.model.attention import Attention, Matrix, pack_together
from moeray.model.mla import MLAAttention
from moeray.model.spec import AttentionSpec, GateSpec, ModelSpec, MoESpec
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


def load_blocks(checkpoint: Checkpoint, spec: MoESpec, backend: AnyBackend) -> list[Block]:
    """What the mixer needs, for each layer."""
    return [_load_block(checkpoint, spec, number, backend) for number in range(spec.num_layers)]


def _load_block(checkpoint: Checkpoint, spec: MoESpec, number: int, backend: AnyBackend) -> Block:
    if isinstance(spec, ModelSpec) and number not in spec.moe_layers:
        return Block(None, _pack_network(read_mlp(checkpoint, spec, number), spec, backend), None)
    moe = read_moe(checkpoint, spec, number)
    shared, shared_gate = moe.shared_expert, moe.shared_expert_gate
    return Block(
        gate=backend.pack_gate(spec.gate, moe.gate),
        local=_pack_network(shared, spec, backend) if shared else None,
        shared_gate=shared_gate and backend.pack_gate(_ONE_SIGMOID, shared_gate),
    )


def load_weights(checkpoint: Checkpoint, spec: ModelSpec, backend: AnyBackend) -> Weights:
    """What the decoder needs around that."""
    outer = read_outer(checkpoint, spec)
    layers = (
        _pack_layer(read_layer(checkpoint, spec, number), attention, spec, backend)
        for number, attention in enumerate(spec.layers)
    )
    return Weights(
        embedding=backend.device.copy(outer.embed_tokens, backend.dtype),
        layers=tuple(layers),
        norm=backend.device.copy(outer.norm.float() / spec.logit_divisor),
        head=pack_together(backend, outer.lm_head),
    )


def _pack_layer(
    tensors: LayerTensors, attention: AttentionSpec, spec: ModelSpec, backend: AnyBackend
) -> LayerWeights:
    copy = backend.device.copy
    return LayerWeights(
        attention_norm=copy(tensors.input_layernorm),
        heads=MLAAttention(tensors.self_attn, attention, backend)
        if isinstance(tensors.self_attn, MLATensors)
        else Attention(tensors.self_attn, attention, spec.norm_epsilon, backend),
        sinks=None if tensors.self_attn.sinks is None else copy(tensors.self_attn.sinks),
        output=pack_together(backend, tensors.self_attn.o_proj),
        gate_norm=copy(tensors.post_attention_layernorm),
    )


def _pack_network(network: ExpertWeights, spec: MoESpec, backend: AnyBackend) -> MLP:
    up = network.up
    if network.gate:
        first = backend.pack_gated(network.gate.expand(), up.expand())
    else:
        first = backend.pack(up.expand(), up.bias, spec.experts.activation)
    return MLP(len(up.values), first, pack_together(backend, network.down))
