"""OLMoE, which normalises the queries and keys of all heads together."""

from moeray.checkpoint.families.common import attention_spec, expert_spec, model_spec, require
from moeray.checkpoint.rope import Config
from moeray.model.spec import GateSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    require(config, clip_qkv=(None,), sliding_window=(None,))
    bias = config.attention_bias
    attention = attention_spec(config, bias=bias, output_bias=bias, qk_norm="whole")
    return model_spec(
        config,
        [attention] * config.num_hidden_layers,
        expert_spec(config, config.num_experts, config.intermediate_size),
        gate=GateSpec(normalise=config.norm_topk_prob),
    )
