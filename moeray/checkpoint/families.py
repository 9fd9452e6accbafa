"""One function for each family, from its transformers config to a `ModelSpec`."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from moeray.checkpoint.rope import Config, max_positions, plain_rope, read_rope, yarn_temperature
from moeray.errors import StartupError
from moeray.model.spec import Activation, AttentionSpec, ExpertSpec, GateSpec, MLASpec, ModelSpec


def mimo_v2_flash(config: Config) -> ModelSpec:
    """The published config has keys of its own, which transformers keeps but does not read."""
    _require(config, n_shared_experts=(None, 0))

    def own(key: str, otherwise: Any) -> Any:
        return getattr(config, key, otherwise)

    def attention(kind: str, prefix: str, kv_heads: int, sinks: bool) -> AttentionSpec:
        if (rope := config.rope_parameters.get(kind, {})).get("rope_type") != "default":
            raise StartupError(
                "The model's RoPE scaling or flat rope_parameters are not supported."
            )
        width = own(f"{prefix}head_dim", config.head_dim)
        rotated = width * own("partial_rotary_factor", rope.get("partial_rotary_factor", 0.334))
        return AttentionSpec(
            heads=own(f"{prefix}num_attention_heads", config.num_attention_heads),
            kv_heads=own(f"{prefix}num_key_value_heads", kv_heads),
            head_dim=width,
            v_head_dim=own(f"{prefix}v_head_dim", config.v_head_dim),
            scale=width**-0.5,
            rope=plain_rope(own(f"{prefix}rope_theta", rope["rope_theta"]), int(rotated)),
            bias=config.attention_bias,
            sinks=sinks,
            value_scale=1.0
            if config.attention_value_scale is None
            else config.attention_value_scale,
        )

    kv_heads = config.num_key_value_heads
    full = attention("full_attention", "", kv_heads, own("add_full_attention_sink_bias", False))
    near = attention(
        "sliding_attention", "swa_", 2 * kv_heads, own("add_swa_attention_sink_bias", True)
    )
    # The published size leaves out the query itself. Only newer transformers allow for that.
    size = own("sliding_window_size", None)
    near = replace(near, window=config.sliding_window if size is None else size + 1)
    slides = own("hybrid_layer_pattern", _sliding(config))
    sparse = own("moe_layer_freq", [kind == "sparse" for kind in config.mlp_layer_types])
    if not len(slides) == len(sparse) == config.num_hidden_layers:
        raise ValueError("hybrid_layer_pattern and moe_layer_freq need an entry for each layer")
    return _model(
        config,
        [near if sliding else full for sliding in slides],
        _experts(config, config.n_routed_experts, config.moe_intermediate_size),
        has_experts=lambda layer: sparse[layer],
        gate=_sigmoid_gate(config),
        norm_epsilon=own("layernorm_epsilon", config.rms_norm_eps),
    )


def granite_moe(config: Config) -> ModelSpec:
    bias = config.attention_bias
    attention = _attention(config, scale=config.attention_multiplier, bias=bias, output_bias=bias)
    return _model(
        config,
        [attention] * config.num_hidden_layers,
        _experts(config, config.num_local_experts, config.intermediate_size),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_divisor=config.logits_scaling,
    )


def mixtral(config: Config) -> ModelSpec:
    return _model(
        config,
        [_attention(config, window=config.sliding_window)] * config.num_hidden_layers,
        _experts(config, config.num_local_experts, config.intermediate_size),
    )


def qwen2_moe(config: Config) -> ModelSpec:
    return _qwen(
        config,
        _with_windows(config, _attention(config, bias=config.qkv_bias)),
        shared_width=config.shared_expert_intermediate_size,
        shared_gate=True,
    )


def qwen3_moe(config: Config) -> ModelSpec:
    bias, window = config.attention_bias, config.sliding_window
    attention = _attention(config, window=window, bias=bias, output_bias=bias, qk_norm="head")
    return _qwen(config, [attention] * config.num_hidden_layers)


def olmoe(config: Config) -> ModelSpec:
    _require(config, clip_qkv=(None,), sliding_window=(None,))
    bias = config.attention_bias
    attention = _attention(config, bias=bias, output_bias=bias, qk_norm="whole")
    return _model(
        config,
        [attention] * config.num_hidden_layers,
        _experts(config, config.num_experts, config.intermediate_size),
        gate=GateSpec(normalise=config.norm_topk_prob),
    )


def deepseek_v3(config: Config) -> ModelSpec:
    plain, rotated, rank = config.qk_nope_head_dim, config.qk_rope_head_dim, config.kv_lora_rank
    attention = _attention(
        config,
        kv_heads=1,
        head_dim=rotated + rank,
        v_head_dim=rank,
        scale=(plain + rotated) ** -0.5 * yarn_temperature(config),
        bias=config.attention_bias,
        output_bias=config.attention_bias,
        latent=MLASpec(config.q_lora_rank, plain, config.v_head_dim, config.rope_interleave),
    )
    return _deepseek(config, attention)


def glm4_moe(config: Config) -> ModelSpec:
    norm = "head" if config.use_qk_norm else None
    return _deepseek(config, _attention(config, True, bias=config.attention_bias, qk_norm=norm))


def gpt_oss(config: Config) -> ModelSpec:
    bias = config.attention_bias
    experts = _experts(config, config.num_local_experts, config.intermediate_size)
    slope, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    return _model(
        config,
        _with_windows(config, _attention(config, bias=bias, output_bias=bias, sinks=True)),
        replace(experts, bias=True, activation=Activation(slope, limit, offset=1.0)),
        gate=GateSpec(bias="logits"),
    )


FAMILIES: dict[str, Callable[[Config], ModelSpec]] = {
    "mimo_v2_flash": mimo_v2_flash,
    "granitemoe": granite_moe,
    "mixtral": mixtral,
    "qwen2_moe": qwen2_moe,
    "qwen3_moe": qwen3_moe,
    "olmoe": olmoe,
    "deepseek_v3": deepseek_v3,
    "glm4_moe": glm4_moe,
    "gpt_oss": gpt_oss,
}
# A publisher's key, and transformers' for the same thing. A config may have both if they agree.
TWIN_KEYS = {
    "mimo_v2_flash": {
        "hybrid_layer_pattern": "layer_types",
        "moe_layer_freq": "mlp_layer_types",
        "layernorm_epsilon": "rms_norm_eps",
        **dict.fromkeys(
            ("rope_theta", "swa_rope_theta", "partial_rotary_factor"), "rope_parameters"
        ),
    }
}


def _model(
    config: Config,
    layers: Iterable[AttentionSpec],
    experts: ExpertSpec,
    has_experts: Callable[[int], bool] = lambda layer: True,
    **particulars: Any,
) -> ModelSpec:
    usual = {"norm_epsilon": config.rms_norm_eps, "dense_width": config.intermediate_size}
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden=config.hidden_size,
        max_positions=max_positions(config),
        layers=tuple(layers),
        moe_layers=tuple(filter(has_experts, range(config.num_hidden_layers))),
        experts=experts,
        tie_word_embeddings=config.tie_word_embeddings,
        **usual | particulars,
    )


def _qwen(config: Config, layers: list[AttentionSpec], **particulars: Any) -> ModelSpec:
    _require(config, dual_chunk_attention_config=(None,))
    return _model(
        config,
        layers,
        _experts(config, config.num_experts, config.moe_intermediate_size),
        lambda n: n not in config.mlp_only_layers and (n + 1) % config.decoder_sparse_step == 0,
        gate=GateSpec(normalise=config.norm_topk_prob),
        **particulars,
    )


def _deepseek(config: Config, attention: AttentionSpec) -> ModelSpec:
    _require(config, moe_layer_freq=(1,), index_topk=(None,))
    return _model(
        config,
        [attention] * config.num_hidden_layers,
        _experts(config, config.n_routed_experts, config.moe_intermediate_size),
        lambda layer: layer >= config.first_k_dense_replace,
        gate=_sigmoid_gate(config),
        shared_width=config.n_shared_experts * config.moe_intermediate_size,
    )


def _attention(config: Config, partial_rope: bool = False, **particulars: Any) -> AttentionSpec:
    share = config.rope_parameters.get("partial_rotary_factor", 1)
    if share != 1 and not partial_rope:
        raise StartupError(f"The model's partial_rotary_factor, {share!r}, is not supported.")
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    usual = {
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_dim": width,
        "v_head_dim": width,
        "scale": width**-0.5,
        "rope": read_rope(config, width),
    }
    return AttentionSpec(**usual | particulars)


def _sliding(config: Config) -> list[bool]:
    if other := set(config.layer_types) - {"full_attention", "sliding_attention"}:
        raise StartupError(f"The model's layer type {min(other)!r} is not supported.")
    return [kind == "sliding_attention" for kind in config.layer_types]


def _with_windows(config: Config, full: AttentionSpec) -> list[AttentionSpec]:
    window = config.sliding_window
    return [replace(full, window=window) if slides else full for slides in _sliding(config)]


def _experts(config: Config, count: int, width: int) -> ExpertSpec:
    _require(config, hidden_act=("silu",))
    return ExpertSpec(count, config.num_experts_per_tok, config.hidden_size, width)


def _sigmoid_gate(config: Config) -> GateSpec:
    _require(config, scoring_func=("sigmoid",), topk_method=("noaux_tc",))
    return GateSpec(
        scores="sigmoid",
        normalise=bool(config.norm_topk_prob),
        scale=float(config.routed_scaling_factor),
        bias="choice",
        groups=config.n_group,
        top_groups=config.topk_group,
    )


def _require(config: Config, **allowed: tuple[Any, ...]) -> None:
    """Refuse a key that is present with any other value."""
    for key, values in allowed.items():
        if (value := getattr(config, key, values[0])) not in values:
            raise StartupError(f"The model's {key}, {value!r}, is not supported.")
