"""Mistral's Mixtral."""

from moeray.checkpoint.families.common import attention_spec, expert_spec, model_spec
from moeray.checkpoint.rope import Config
from moeray.model.spec import ModelSpec


def describe(config: Config) -> ModelSpec:
    return model_spec(
        config,
        [attention_spec(config, window=config.sliding_window)] * config.num_hidden_layers,
        expert_spec(config, config.num_local_experts, config.intermediate_size),
    )
