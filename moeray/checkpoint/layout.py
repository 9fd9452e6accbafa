"""Knows under which names and shapes a checkpoint stores the router's part of a model."""

from dataclasses import dataclass

from torch import Tensor

from moeray.checkpoint.experts import mlp_scope, read_expert
from moeray.checkpoint.projections import Scope
from moeray.checkpoint.saved_layer import read_saved_expert, shared_spec
from moeray.checkpoint.tensors import Checkpoint
from moeray.model.spec import AttentionSpec, MLASpec, ModelSpec, MoESpec, SavedLayerSpec
from moeray.quant.formats import ExpertWeights, Weight


@dataclass(frozen=True)
class OuterTensors:
    """The tensors that come before the first layer and after the last."""

    embed_tokens: Tensor
    norm: Tensor
    lm_head: Weight


@dataclass(frozen=True)
class AttentionTensors:
    """The tensors of ordinary attention: multi-head, grouped-query or multi-query."""

    q_proj: Weight
    k_proj: Weight
    v_proj: Weight
    q_norm: Tensor | None  # a layer has both norms or neither
    k_norm: Tensor | None
    sinks: Tensor | None
    o_proj: Weight


@dataclass(frozen=True)
class MLATensors:
    """The tensors of multi-head latent attention."""

    q_a_proj: Weight | None  # None without a `q_lora_rank`, and so is its norm
    q_a_layernorm: Tensor | None
    q_b_proj: Weight  # or else q_proj: each head's plain rows, then its rotated rows
    kv_a_proj: Weight  # the latent's rows, then the rotated rows
    kv_a_layernorm: Tensor
    kv_b_proj: Weight  # each head's key rows, then its value rows
    sinks: Tensor | None
    o_proj: Weight


@dataclass(frozen=True)
class LayerTensors:
    """The tensors of a layer's attention and its two norms."""

    input_layernorm: Tensor
    self_attn: AttentionTensors | MLATensors
    post_attention_layernorm: Tensor


@dataclass(frozen=True)
class MoETensors:
    """The tensors of a MoE block, but for the routed experts."""

    gate: Weight
    shared_expert: ExpertWeights | None
    shared_expert_gate: Weight | None


def read_outer(checkpoint: Checkpoint, spec: ModelSpec) -> OuterTensors:
    scope, shape = Scope(checkpoint, ""), (spec.vocab_size, spec.hidden)
    embed_tokens = scope.read("model.embed_tokens.weight", *shape)
    # Like transformers, prefer a stored lm_head even where the config ties it.
    tied = spec.tie_word_embeddings and "lm_head.weight" not in scope
    lm_head = Weight(embed_tokens) if tied else scope.projection("lm_head", *shape)
    return OuterTensors(embed_tokens, scope.read("model.norm.weight", spec.hidden), lm_head)


def read_layer(checkpoint: Checkpoint, spec: ModelSpec, number: int) -> LayerTensors:
    layer, attention = _layer_scope(checkpoint, number), spec.layers[number]
    input_layernorm = layer.read("input_layernorm.weight", spec.hidden)
    self_attn: AttentionTensors | MLATensors
    if attention.latent:
        self_attn = _read_mla(layer / "self_attn", attention, attention.latent, spec.hidden)
    else:
        self_attn = _read_attention(layer / "self_attn", attention, spec.hidden)
    post_attention_layernorm = layer.read("post_attention_layernorm.weight", spec.hidden)
    return LayerTensors(input_layernorm, self_attn, post_attention_layernorm)


def read_mlp(checkpoint: Checkpoint, spec: ModelSpec, number: int) -> ExpertWeights:
    """Reads the dense MLP of a layer that is not among `spec.moe_layers`."""
    return mlp_scope(_layer_scope(checkpoint, number)).mlp(spec.hidden, spec.dense_width)


def read_moe(checkpoint: Checkpoint, spec: MoESpec, number: int) -> MoETensors:
    """Reads the MoE block of a layer. `number` is one of `spec.moe_layers`."""
    if isinstance(spec, SavedLayerSpec):
        return _read_saved_moe(Scope(checkpoint, ""), spec)
    block = mlp_scope(_layer_scope(checkpoint, number))
    gate, shared_expert, shared_expert_gate = _read_gate(block, spec), None, None
    if spec.shared_width:
        name = block.first_of("shared_experts", "shared_expert", suffix=".up_proj.weight")
        shared_expert = (block / name).mlp(spec.hidden, spec.shared_width)
    if spec.shared_gate:
        shared_expert_gate = block.projection("shared_expert_gate", 1, spec.hidden)
    return MoETensors(gate, shared_expert, shared_expert_gate)


def verify(checkpoint: Checkpoint, spec: ModelSpec | SavedLayerSpec) -> None:
    """Checks, from the headers alone, that the checkpoint holds this model and nothing else."""
    if isinstance(spec, ModelSpec):
        read_outer(checkpoint, spec)
        for number in range(spec.num_layers):
            read_layer(checkpoint, spec, number)
            if number not in spec.moe_layers:
                read_mlp(checkpoint, spec, number)
    for number in spec.moe_layers:
        read_moe(checkpoint, spec, number)
    for layer in range(len(spec.moe_layers)):
        for expert in range(spec.experts.count):
            read_expert(checkpoint, spec, layer, expert)
    # Multi-token prediction (MTP) layers do not change the next token. Each has an eh_proj.
    # RoPE's frequencies, which some checkpoints store, follow from the config.
    marks = (name for name in checkpoint.names if name.endswith(".eh_proj.weight"))
    mtp = ("model.mtp.", *(mark.removesuffix("eh_proj.weight") for mark in marks))
    checkpoint.refuse_unread(lambda name: name.startswith(mtp) or name.endswith(".inv_freq"))


def _layer_scope(checkpoint: Checkpoint, number: int) -> Scope:
    return Scope(checkpoint, f"model.layers.{number}.")


def _read_attention(scope: Scope, spec: AttentionSpec, hidden: int) -> AttentionTensors:
    q_proj = scope.projection("q_proj", spec.heads * spec.head_dim, hidden, spec.bias)
    q_norm = k_norm = None
    if spec.qk_norm:
        heads, kv_heads = (spec.heads, spec.kv_heads) if spec.qk_norm == "whole" else (1, 1)
        q_norm = scope.read("q_norm.weight", heads * spec.head_dim)
        k_norm = scope.read("k_norm.weight", kv_heads * spec.head_dim)
    k_proj, v_proj = scope.keys_and_values(spec, hidden)
    return AttentionTensors(
        q_proj=q_proj,
        k_proj=k_proj,
        v_proj=v_proj,
        q_norm=q_norm,
        k_norm=k_norm,
        sinks=_read_sinks(scope, spec),
        o_proj=scope.projection("o_proj", hidden, spec.output_width, spec.output_bias),
    )


def _read_mla(scope: Scope, spec: AttentionSpec, mla: MLASpec, hidden: int) -> MLATensors:
    queries = spec.heads * (mla.qk_nope_head_dim + spec.rope.width)
    if rank := mla.q_lora_rank:
        q_a_layernorm = scope.read("q_a_layernorm.weight", rank)
        q_a_proj = scope.projection("q_a_proj", rank, hidden, spec.bias)
        q_b_proj = scope.projection("q_b_proj", queries, rank)
    else:
        q_a_proj, q_a_layernorm = None, None
        q_b_proj = scope.projection("q_proj", queries, hidden)
    kv_lora_rank = spec.v_head_dim
    expanded = spec.heads * (mla.qk_nope_head_dim + mla.v_head_dim)
    return MLATensors(
        q_a_proj=q_a_proj,
        q_a_layernorm=q_a_layernorm,
        q_b_proj=q_b_proj,
        kv_a_proj=scope.projection("kv_a_proj_with_mqa", spec.head_dim, hidden, spec.bias),
        kv_a_layernorm=scope.read("kv_a_layernorm.weight", kv_lora_rank),
        kv_b_proj=scope.projection("kv_b_proj", expanded, kv_lora_rank),
        sinks=_read_sinks(scope, spec),
        o_proj=scope.projection("o_proj", hidden, spec.heads * mla.v_head_dim, spec.output_bias),
    )


def _read_sinks(scope: Scope, spec: AttentionSpec) -> Tensor | None:
    if not spec.sinks:
        return None
    return scope.read(scope.first_of("sinks", "attention_sink_bias"), spec.heads)


def _read_gate(block: Scope, spec: MoESpec) -> Weight:
    name = block.first_of("gate", "router", "router.layer", suffix=".weight")
    biases = {"logits": "bias", "choice": "e_score_correction_bias"}
    count, kind = spec.experts.count, spec.gate.bias
    bias = block.read(f"{name}.{biases[kind]}", count) if kind else None
    return Weight(block.read(f"{name}.weight", count, spec.hidden), bias=bias)


def _read_saved_moe(scope: Scope, spec: SavedLayerSpec) -> MoETensors:
    count, shared_expert = spec.experts.count, None
    bias = scope.read("choice_bias", count) if spec.gate.bias else None
    if spec.shared_width:
        shared = shared_spec(spec.experts, spec.shared_width)
        shared_expert = read_saved_expert(scope / "shared", shared, 0)
    gate = Weight(scope.read("gate.weight", count, spec.hidden), bias=bias)
    return MoETensors(gate, shared_expert, shared_expert_gate=None)
