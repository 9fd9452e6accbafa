"""The supported families of models, with a file for each that is named after its `model_type`.

To add one, write a `describe` that turns its transformers config into a `ModelSpec`, and list it in
`FAMILIES`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from moeray.checkpoint.families import (
    deepseek_v3,
    glm4_moe,
    gpt_oss,
    granitemoe,
    mimo_v2_flash,
    mixtral,
    olmoe,
    qwen2_moe,
    qwen3_moe,
)
from moeray.checkpoint.rope import Config
from moeray.model.spec import ModelSpec


@dataclass(frozen=True)
class Family:
    """How to read the config of one `model_type`."""

    describe: Callable[[Config], ModelSpec]
    # A publisher's key, and transformers' for the same thing. A config may have both if they agree.
    twin_keys: Mapping[str, str] = field(default_factory=dict)


FAMILIES = {
    "mimo_v2_flash": Family(mimo_v2_flash.describe, mimo_v2_flash.TWIN_KEYS),
    "granitemoe": Family(granitemoe.describe),
    "mixtral": Family(mixtral.describe),
    "qwen2_moe": Family(qwen2_moe.describe),
    "qwen3_moe": Family(qwen3_moe.describe),
    "olmoe": Family(olmoe.describe),
    "deepseek_v3": Family(deepseek_v3.describe),
    "glm4_moe": Family(glm4_moe.describe),
    "gpt_oss": Family(gpt_oss.describe),
}
