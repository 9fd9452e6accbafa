"""The parts of a `ModelSpec` that several families read in the same way."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

from moeray.checkpoint.rope import Config, max_positions, read_rope
from moeray.errors import StartupError
from moeray.model.spec import AttentionSpec, ExpertSpec, GateSpec, ModelSpec


def model_spec(
    config: Config,
    layers: Iterable[AttentionSpec],
    experts: ExpertSpec,
    has_experts: Callable[[int], bool] = lambda layer: True,
    **overrides: Any,
) -> ModelSpec:
    """Builds the spec from the usual keys. `overrides` are further fields of `ModelSpec`."""
    usual = {"norm_epsilon": config.rms_norm_eps, "dense_width": config.intermediate_size}
    return ModelSpec(
        vocab_size=config.vocab_size,
        hidden=config.hidden_size,
        max_positions=max_positions(config),
        layers=tuple(layers),
        moe_layers=tuple(filter(has_experts, range(config.num_hidden_layers))),
        experts=experts,
        tie_word_embeddings=config.tie_word_embeddings,
        **usual | overrides,
    )


def attention_spec(
    config: Config, *, partial_rope: bool = False, **overrides: Any
) -> AttentionSpec:
    """Reads grouped-query attention. `overrides` are fields of `AttentionSpec`."""
    factor = config.rope_parameters.get("partial_rotary_factor", 1)
    if factor != 1 and not partial_rope:
        raise StartupError(f"The model's partial_rotary_factor, {factor!r}, is not supported.")
    width = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    usual = {
        "heads": config.num_attention_heads,
        "kv_heads": config.num_key_value_heads,
        "head_dim": width,
        "v_head_dim": width,
        "scale": width**-0.5,
        "rope": read_rope(config, width),
    }
    return AttentionSpec(**usual | overrides)


def sliding_layers(config: Config) -> list[bool]:
    """Says for each layer whether it has a sliding window."""
    if other := set(config.layer_types) - {"full_attention", "sliding_attention"}:
        raise StartupError(f"The model's layer type {min(other)!r} is not supported.")
    return [kind == "sliding_attention" for kind in config.layer_types]


def with_windows(config: Config, full: AttentionSpec) -> list[AttentionSpec]:
    """Gives each layer `full`, with the config's window if the layer slides."""
    window = config.sliding_window
    return [replace(full, window=window) if slides else full for slides in sliding_layers(config)]


def expert_spec(config: Config, count: int, width: int) -> ExpertSpec:
    require(config, hidden_act=("silu",))
    return ExpertSpec(count, config.num_experts_per_tok, config.hidden_size, width)


def sigmoid_gate(config: Config) -> GateSpec:
    """Reads DeepSeek-V3's gate: sigmoid scores, ranked with a bias and in groups."""
    require(config, scoring_func=("sigmoid",), topk_method=("noaux_tc",))
    return GateSpec(
        scores="sigmoid",
        normalise=bool(config.norm_topk_prob),
        scale=float(config.routed_scaling_factor),
        bias="choice",
        groups=config.n_group,
        top_groups=config.topk_group,
    )


def qwen_spec(config: Config, layers: list[AttentionSpec], **overrides: Any) -> ModelSpec:
    """Builds what the Qwen families share, around their own `layers`."""
    require(config, dual_chunk_attention_config=(None,))
    return model_spec(
        config,
        layers,
        expert_spec(config, config.num_experts, config.moe_intermediate_size),
        lambda n: n not in config.mlp_only_layers and (n + 1) % config.decoder_sparse_step == 0,
        gate=GateSpec(normalise=config.norm_topk_prob),
        **overrides,
    )


def deepseek_spec(config: Config, attention: AttentionSpec) -> ModelSpec:
    """Builds a model with dense first layers, then shared experts and a sigmoid gate."""
    require(config, moe_layer_freq=(1,), index_topk=(None,))
    return model_spec(
        config,
        [attention] * config.num_hidden_layers,
        expert_spec(config, config.n_routed_experts, config.moe_intermediate_size),
        lambda layer: layer >= config.first_k_dense_replace,
        gate=sigmoid_gate(config),
        shared_width=config.n_shared_experts * config.moe_intermediate_size,
    )


def require(config: Config, **allowed: tuple[Any, ...]) -> None:
    """Refuses a key that is present with any other value."""
    for key, values in allowed.items():
        if (value := getattr(config, key, values[0])) not in values:
            raise StartupError(f"The model's {key}, {value!r}, is not supported.")
