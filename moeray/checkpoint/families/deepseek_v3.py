"""DeepSeek-V3, with multi-head latent attention."""

from moeray.checkpoint.families.common import attention_spec, deepseek_spec
from moeray.checkpoint.rope import Config, yarn_temperature
from moeray.model.spec import MLASpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    plain, rotated, rank = config.qk_nope_head_dim, config.qk_rope_head_dim, config.kv_lora_rank
    attention = attention_spec(
        config,
        kv_heads=1,
        head_dim=rotated + rank,
        v_head_dim=rank,
        scale=(plain + rotated) ** -0.5 * yarn_temperature(config),
        bias=config.attention_bias,
        output_bias=config.attention_bias,
        latent=MLASpec(config.q_lora_rank, plain, config.v_head_dim, config.rope_interleave),
    )
    return deepseek_spec(config, attention)
