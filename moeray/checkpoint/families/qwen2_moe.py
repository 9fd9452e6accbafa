"""Qwen1.5-MoE and Qwen2-MoE, whose shared expert has a gate of its own."""

from moeray.checkpoint.families.common import attention_spec, qwen_spec, with_windows
from moeray.checkpoint.rope import Config
from moeray.model.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    return qwen_spec(
        config,
        with_windows(config, attention_spec(config, bias=config.qkv_bias)),
        shared_width=config.shared_expert_intermediate_size,
        shared_gate=True,
    )
