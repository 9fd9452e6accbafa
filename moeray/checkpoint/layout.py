"""Knows under which names and shapes a checkpoint stores the router's part of a model."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from moeray.checkpoint.experts import moe_block, read_expert
from moeray.checkpoint.projections import Scope
from moeray.checkpoint.saved_layer import read_network, shared_spec
from moeray.checkpoint.tensors import Checkpoint
from moeray.model.spec import AttentionSpec, LatentSpec, ModelSpec
from moeray.quant.formats import ExpertWeights, Weight


@dataclass(frozen=True)
class OuterTensors:
    """What comes before the first layer and after the last."""

    embedding: Tensor
    norm: Tensor
    head: Weight


@dataclass(frozen=True)
class HeadTensors:
    """What makes the queries, keys and values of ordinary attention."""

    qkv: tuple[Weight, Weight, Weight]
    norms: tuple[Tensor, Tensor] | None  # of the queries and the keys


@dataclass(frozen=True)
class LatentTensors:
    """The same for latent attention."""

    query_down: tuple[Weight, Tensor] | None  # and the norm after it
    query: Weight  # each head's plain rows, then its rotated rows
    key_down: Weight  # the latent's rows, then the rotated rows
    latent_norm: Tensor
    expansion: Weight  # each head's key rows, then its value rows


@dataclass(frozen=True)
class LayerTensors:
    """A layer's attention, and its two norms."""

    attention_norm: Tensor
    heads: HeadTensors | LatentTensors
    sinks: Tensor | None
    output: Weight
    gate_norm: Tensor


@dataclass(frozen=True)
class BlockTensors:
    """What follows a layer's attention, but for the routed experts."""

    gate: Weight | None  # None in a dense layer
    local: ExpertWeights | None  # the dense network, or the shared expert
    shared_gate: Weight | None = None


def read_outer(checkpoint: Checkpoint, spec: ModelSpec) -> OuterTensors:
    scope, shape = Scope(checkpoint, ""), (spec.vocab_size, spec.hidden)
    embedding = scope.read("model.embed_tokens.weight", *shape)
    # Like transformers, prefer a stored head even where the config ties it.
    tied = spec.tie_word_embeddings and "lm_head.weight" not in scope
    head = Weight(embedding) if tied else scope.projection("lm_head", *shape)
    return OuterTensors(embedding, scope.read("model.norm.weight", spec.hidden), head)


def read_layer(checkpoint: Checkpoint, spec: ModelSpec, number: int) -> LayerTensors:
    layer, hidden = Scope(checkpoint, f"model.layers.{number}."), spec.hidden
    attention_norm = layer.read("input_layernorm.weight", hidden)
    scope, attention = layer / "self_attn", spec.layers[number]
    latent = attention.latent
    output_inputs = attention.heads * (latent or attention).v_head_dim
    sinks = scope.first_of("sinks", "attention_sink_bias")
    return LayerTensors(
        attention_norm=attention_norm,
        heads=_read_latent(scope, attention, latent, hidden)
        if latent
        else _read_heads(scope, attention, hidden),
        sinks=scope.read(sinks, attention.heads) if attention.sinks else None,
        output=scope.projection("o_proj", hidden, output_inputs, attention.output_bias),
        gate_norm=layer.read("post_attention_layernorm.weight", hidden),
    )


def read_blocks(checkpoint: Checkpoint, spec: ModelSpec) -> Iterator[BlockTensors]:
    """One for each layer."""
    if spec.saved_layer:
        yield _read_saved_block(Scope(checkpoint, ""), spec)
    for number in range(len(spec.layers)):
        block = moe_block(Scope(checkpoint, f"model.layers.{number}."))
        if number not in spec.moe_layers:
            yield BlockTensors(None, block.feed_forward(spec.hidden, spec.dense_width))
            continue
        shared = block / block.first_of("shared_experts", "shared_expert", suffix=".up_proj.weight")
        yield BlockTensors(
            _read_gate(block, spec),
            shared.feed_forward(spec.hidden, spec.shared_width) if spec.shared_width else None,
            block.projection("shared_expert_gate", 1, spec.hidden) if spec.shared_gate else None,
        )


def verify(checkpoint: Checkpoint, spec: ModelSpec) -> None:
    """Check, from the headers alone, that the checkpoint holds this model and nothing else."""
    if not spec.saved_layer:
        read_outer(checkpoint, spec)
    for number in range(len(spec.layers)):
        read_layer(checkpoint, spec, number)
    list(read_blocks(checkpoint, spec))
    for layer in range(len(spec.moe_layers)):
        for expert in range(spec.experts.count):
            read_expert(checkpoint, spec, layer, expert)
    # Layers that predict further tokens do not change the next one. Each has this projection.
    # RoPE's frequencies, which some checkpoints store, follow from the config.
    marks = (name for name in checkpoint.names if name.endswith(".eh_proj.weight"))
    drafts = ("model.mtp.", *(mark.removesuffix("eh_proj.weight") for mark in marks))
    checkpoint.refuse_unread(lambda name: name.startswith(drafts) or name.endswith(".inv_freq"))


def _read_heads(scope: Scope, spec: AttentionSpec, hidden: int) -> HeadTensors:
    queries = scope.projection("q_proj", spec.heads * spec.head_dim, hidden, spec.bias)
    norms = None
    if spec.qk_norm:
        heads, kv_heads = (spec.heads, spec.kv_heads) if spec.qk_norm == "whole" else (1, 1)
        norms = (
            scope.read("q_norm.weight", heads * spec.head_dim),
            scope.read("k_norm.weight", kv_heads * spec.head_dim),
        )
    return HeadTensors((queries, *scope.keys_and_values(spec, hidden)), norms)


def _read_latent(
    scope: Scope, spec: AttentionSpec, latent: LatentSpec, hidden: int
) -> LatentTensors:
    queries, query_down = spec.heads * (latent.plain_width + spec.rope.width), None
    if rank := latent.query_rank:
        norm = scope.read("q_a_layernorm.weight", rank)
        query_down = scope.projection("q_a_proj", rank, hidden, spec.bias), norm
    expanded = spec.heads * (latent.plain_width + latent.v_head_dim)
    return LatentTensors(
        query_down=query_down,
        query=scope.projection("q_b_proj" if rank else "q_proj", queries, rank or hidden),
        key_down=scope.projection("kv_a_proj_with_mqa", spec.head_dim, hidden, spec.bias),
        latent_norm=scope.read("kv_a_layernorm.weight", spec.v_head_dim),
        expansion=scope.projection("kv_b_proj", expanded, spec.v_head_dim),
    )


def _read_gate(block: Scope, spec: ModelSpec) -> Weight:
    name = block.first_of("gate", "router", "router.layer", suffix=".weight")
    biases = {"logits": "bias", "choice": "e_score_correction_bias"}
    count, kind = spec.experts.count, spec.gate.bias
    bias = block.read(f"{name}.{biases[kind]}", count) if kind else None
    return Weight(block.read(f"{name}.weight", count, spec.hidden), bias=bias)


def _read_saved_block(scope: Scope, spec: ModelSpec) -> BlockTensors:
    count, shared = spec.experts.count, None
    bias = scope.read("choice_bias", count) if spec.gate.bias else None
    if spec.shared_width:
        shared = read_network(scope / "shared", shared_spec(spec.experts, spec.shared_width), 0)
    return BlockTensors(Weight(scope.read("gate.weight", count, spec.hidden), bias=bias), shared)
