"""The engine's settings, which `LLM` takes as keywords and the server as flags."""

from typing import Literal

from pydantic import BaseModel, ConfigDict, Field

from moeray.model.spec import DType, Quantize

DEFAULT_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


class EngineSettings(BaseModel):
    """Which model to run, in what precision, and how large its steps and its KV cache may be."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, extra="forbid")

    model: str = Field(DEFAULT_MODEL, min_length=1, description="A hub name or a folder.")
    revision: str | None = Field(
        None, min_length=1, description="The hub's branch, tag or commit. By default, main."
    )
    device: Literal["auto", "cpu", "gpu"] = Field(
        "auto", description="Where to compute. auto uses GPUs where there are some."
    )
    dtype: DType | None = Field(
        None,
        description="The precision of weights and of the KV cache. By default bfloat16, or a "
        "saved layer's own.",
    )
    quantize: Quantize | None = Field(
        None,
        description="Round weights and inputs to int8: those of every matrix, or the experts'.",
    )
    max_model_len: int | None = Field(
        None,
        ge=2,
        description="The most tokens in a prompt and its answer. By default, as many as the model "
        "and the KV cache allow.",
    )
    kv_cache_gib: float | None = Field(
        None,
        gt=0,
        le=1e6,
        description="The most memory for the KV cache. By default, half of what is free.",
    )
    prefix_cache: bool = Field(True, description="Reuse the keys and values of repeated prefixes.")
    prefix_cache_gib: float | None = Field(
        None,
        gt=0,
        le=1e6,
        description="The most of the KV cache to keep for that. By default 1, or on a GPU all.",
    )
    max_running: int = Field(64, ge=1, le=65536, description="The most requests in one step.")
    step_tokens: int = Field(512, ge=1, le=65536, description="The most tokens in one step.")
    prompt_tokens_beside_streams: int | None = Field(
        None,
        ge=1,
        description="The most prompt tokens in a step that also decodes. By default, on CPUs, "
        "32 x experts / top-k.",
    )
    speculation: bool = Field(
        True,
        description="Check guesses at a lone stream's next tokens, taken from its text.",
    )
    portable_kernels: bool = Field(
        False, description="Do without AVX-512 BF16 and VNNI, so that unlike CPUs agree."
    )
    cuda_graphs: bool = Field(False, description="Replay small steps as CUDA graphs.")
