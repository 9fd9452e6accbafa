"""Xiaomi's MiMo-V2-Flash, whose full and sliding-window layers have different shapes.

The published config has keys of its own, which transformers keeps but does not read.
"""

from dataclasses import replace

from moeray.checkpoint.families.common import (
    expert_spec,
    model_spec,
    require,
    sigmoid_gate,
    sliding_layers,
)
from moeray.checkpoint.rope import Config, plain_rope
from moeray.errors import StartupError
from moeray.model.spec import AttentionSpec, ModelSpec

# The publisher's key, and transformers' for the same thing.
TWIN_KEYS = {
    "hybrid_layer_pattern": "layer_types",
    "moe_layer_freq": "mlp_layer_types",
    "layernorm_epsilon": "rms_norm_eps",
    "rope_theta": "rope_parameters",
    "swa_rope_theta": "rope_parameters",
    "partial_rotary_factor": "rope_parameters",
}


def describe(config: Config) -> ModelSpec:
    require(config, n_shared_experts=(None, 0))
    full = _attention(
        config,
        "full_attention",
        prefix="",
        kv_heads=config.num_key_value_heads,
        sinks=getattr(config, "add_full_attention_sink_bias", False),
    )
    windowed = _attention(
        config,
        "sliding_attention",
        prefix="swa_",
        kv_heads=2 * config.num_key_value_heads,
        sinks=getattr(config, "add_swa_attention_sink_bias", True),
    )
    # The published size leaves out the query itself. Only newer transformers allow for that.
    size = getattr(config, "sliding_window_size", None)
    windowed = replace(windowed, window=config.sliding_window if size is None else size + 1)
    slides = getattr(config, "hybrid_layer_pattern", sliding_layers(config))
    sparse = getattr(
        config, "moe_layer_freq", [kind == "sparse" for kind in config.mlp_layer_types]
    )
    if not len(slides) == len(sparse) == config.num_hidden_layers:
        raise ValueError("hybrid_layer_pattern and moe_layer_freq need an entry for each layer")
    return model_spec(
        config,
        [windowed if sliding else full for sliding in slides],
        expert_spec(config, config.n_routed_experts, config.moe_intermediate_size),
        has_experts=lambda layer: sparse[layer],
        gate=sigmoid_gate(config),
        norm_epsilon=getattr(config, "layernorm_epsilon", config.rms_norm_eps),
    )


def _attention(
    config: Config, layer_type: str, prefix: str, kv_heads: int, sinks: bool
) -> AttentionSpec:
    """Reads one type of layer, for which the publisher's keys start with `prefix`."""
    rope = config.rope_parameters.get(layer_type, {})
    if rope.get("rope_type") != "default":
        raise StartupError("The model's RoPE scaling or flat rope_parameters are not supported.")
    head_dim = getattr(config, f"{prefix}head_dim", config.head_dim)
    factor = getattr(config, "partial_rotary_factor", rope.get("partial_rotary_factor", 0.334))
    theta = getattr(config, f"{prefix}rope_theta", rope["rope_theta"])
    value_scale = config.attention_value_scale
    return AttentionSpec(
        heads=getattr(config, f"{prefix}num_attention_heads", config.num_attention_heads),
        kv_heads=getattr(config, f"{prefix}num_key_value_heads", kv_heads),
        head_dim=head_dim,
        v_head_dim=getattr(config, f"{prefix}v_head_dim", config.v_head_dim),
        scale=head_dim**-0.5,
        rope=plain_rope(theta, int(head_dim * factor)),
        bias=config.attention_bias,
        sinks=sinks,
        value_scale=1.0 if value_scale is None else value_scale,
    )
