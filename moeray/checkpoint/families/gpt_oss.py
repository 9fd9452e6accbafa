"""OpenAI's gpt-oss, with attention sinks, biased experts and a clamped SwiGLU."""

from dataclasses import replace

from moeray.checkpoint.families.common import attention_spec, expert_spec, model_spec, with_windows
from moeray.checkpoint.rope import Config
from moeray.model.spec import Activation, GateSpec, ModelSpec


def describe(config: Config) -> ModelSpec:
    bias = config.attention_bias
    experts = expert_spec(config, config.num_local_experts, config.intermediate_size)
    slope, limit = getattr(config, "swiglu_alpha", 1.702), getattr(config, "swiglu_limit", 7.0)
    return model_spec(
        config,
        with_windows(config, attention_spec(config, bias=bias, output_bias=bias, sinks=True)),
        replace(experts, bias=True, activation=Activation(slope, limit, offset=1.0)),
        gate=GateSpec(bias="logits"),
    )
