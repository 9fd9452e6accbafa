"""IBM's Granite MoE, which scales its embedding, residuals, attention and logits."""

from moeray.checkpoint.families.common import attention_spec, expert_spec, model_spec
from moeray.checkpoint.rope import Config
from moeray.model.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    bias = config.attention_bias
    attention = attention_spec(
        config, scale=config.attention_multiplier, bias=bias, output_bias=bias
    )
    return model_spec(
        config,
        [attention] * config.num_hidden_layers,
        expert_spec(config, config.num_local_experts, config.intermediate_size),
        embedding_scale=config.embedding_multiplier,
        residual_scale=config.residual_multiplier,
        logit_divisor=config.logits_scaling,
    )
