"""Qwen3-MoE, which normalises each head's queries and keys."""

from moeray.checkpoint.families.common import attention_spec, qwen_spec
from moeray.checkpoint.rope import Config
from moeray.model.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    bias, window = config.attention_bias, config.sliding_window
    attention = attention_spec(config, window=window, bias=bias, output_bias=bias, qk_norm="head")
    return qwen_spec(config, [attention] * config.num_hidden_layers)
