"""GLM-4.5, which has DeepSeek-V3's MoE blocks and grouped-query attention."""

from moeray.checkpoint.families.common import attention_spec, deepseek_spec
from moeray.checkpoint.rope import Config
from moeray.model.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    norm = "head" if config.use_qk_norm else None
    attention = attention_spec(config, partial_rope=True, bias=config.attention_bias, qk_norm=norm)
    return deepseek_spec(config, attention)
