"""The request that both protocols translate to, and its limits."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json, to_json

from moeray.errors import InvalidRequest
from moeray.text.json_text import replace_lone_surrogate_escapes
from moeray.validation import describe

MAX_REQUEST_BYTES = 8 << 20
MAX_MESSAGE_BYTES = 128 << 20  # any gRPC message; Forward's are the large ones
MAX_VALUES = 1 << 19  # token ids, or values in a JSON body
LARGE_SIZE = 1 << 16  # requests of a greater `size` are tokenized apart from the others
MAX_MESSAGES = 10_000
MAX_ANSWERS = 256
MAX_TOOLS = 128
MAX_BIASES = 1024
MAX_LOGPROBS = 1 << 19
MAX_ROUTED = 1 << 25  # entries of `routed_experts`
MAX_SCHEMA_BYTES = 256 << 10
MAX_SCHEMA_DEPTH = 64
_TEMPLATE_CHARACTERS = 100  # about what a chat template adds to a message or a tool call


def _parse_json(value: Any) -> Any:
    """Parses JSON text, which gRPC sends because protobuf's Struct loses the order of keys."""
    if isinstance(value, str):
        _check_schema_size(len(value))
        return from_json(replace_lone_surrogate_escapes(value.encode()), allow_inf_nan=False)
    return value


def _check_schema_size(size: int) -> None:
    if size > MAX_SCHEMA_BYTES:
        raise ValueError(f"it is larger than {MAX_SCHEMA_BYTES >> 10} KiB")


def _check_json_limits(value: Any) -> Any:
    level = [value]  # the lists and objects at one depth
    for _ in range(MAX_SCHEMA_DEPTH):
        children = (node.values() if isinstance(node, dict) else node for node in level)
        level = [child for group in children for child in group if isinstance(child, dict | list)]
    if level:
        raise ValueError(f"it is nested more than {MAX_SCHEMA_DEPTH} deep")
    _check_schema_size(len(to_json(value)))
    return value


JsonObject = Annotated[
    dict[str, Any], BeforeValidator(_parse_json), AfterValidator(_check_json_limits)
]
NumLogprobs = Annotated[int, Field(ge=0, le=20)]
Penalty = Annotated[float, Field(ge=-2, le=2)]


class _FrozenModel(BaseModel):
    """The base of a request's parts. They are immutable, and refuse unknown fields and NaN."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class MessageToolCall(_FrozenModel):
    """A tool call that the assistant made in an earlier message."""

    id: str = ""
    name: str
    arguments: str = "{}"


class ChatMessage(_FrozenModel):
    """One turn of a conversation."""

    role: str = Field(min_length=1)
    content: str = ""
    reasoning: str = ""
    name: str = ""
    tool_calls: list[MessageToolCall] = Field(default=[], max_length=MAX_ANSWERS, fail_fast=True)
    tool_call_id: str = ""


class Tool(_FrozenModel):
    """A function that the model may call."""

    name: str = Field(pattern=r"^[\w.:-]{1,128}$")
    description: str = ""
    parameters: JsonObject | None = None


class Prompt(_FrozenModel):
    """What to continue: text, chat messages or token ids. Only one of the three is given."""

    text: str = ""
    messages: list[ChatMessage] = Field(default=[], max_length=MAX_MESSAGES, fail_fast=True)
    token_ids: list[int] = Field(default=[], max_length=MAX_VALUES, fail_fast=True)


@dataclass(frozen=True)
class _ModelDefault:
    """Marks an option that, when it is unset, comes from the model's generation_config.json."""

    neutral: float  # the value without an effect, for a model that names none


class SamplingParams(_FrozenModel):
    """How to choose tokens and when to stop: the fields of inference.proto's `Sampling`.

    The HTTP routes and the lines of `moeray generate --input` take every field declared here.
    """

    n: int = Field(default=1, ge=1, le=MAX_ANSWERS)
    max_tokens: int | None = Field(default=None, ge=0)
    temperature: Annotated[float | None, _ModelDefault(0.0)] = Field(default=None, ge=0)
    top_k: Annotated[int | None, _ModelDefault(0)] = Field(default=None, ge=-1)
    top_p: Annotated[float | None, _ModelDefault(1.0)] = Field(default=None, ge=0, le=1)
    min_p: Annotated[float | None, _ModelDefault(0.0)] = Field(default=None, ge=0, le=1)
    repetition_penalty: Annotated[float | None, _ModelDefault(1.0)] = Field(
        default=None, ge=0.01, le=100
    )
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = Field(
        default={}, max_length=MAX_BIASES
    )
    seed: int | None = None
    stop: list[Annotated[str, Field(min_length=1, max_length=256)]] = Field(
        default=[], max_length=32, fail_fast=True
    )
    stop_token_ids: list[int] = Field(default=[], max_length=MAX_BIASES, fail_fast=True)
    ignore_eos: bool = False


# The options for which a model can have a default, each with its value that has no effect.
NEUTRAL_SAMPLING: dict[str, float] = {
    name: marker.neutral
    for name, field in SamplingParams.model_fields.items()
    for marker in field.metadata
    if isinstance(marker, _ModelDefault)
}


class GenerationRequest(SamplingParams, Prompt):
    """A validated request: its first prompt, and its options. docs/api.md describes them."""

    more_prompts: list[Prompt] = Field(default=[], max_length=MAX_ANSWERS - 1, fail_fast=True)
    cache_salt: str = Field(default="", max_length=256)
    default_temperature: float = 0.0  # the protocol's, for a model that has no default

    json_schema: JsonObject | None = None
    regex: str | None = Field(default=None, max_length=1 << 14)
    choices: Annotated[list[str], AfterValidator(_check_json_limits)] = Field(
        default=[], max_length=4096, fail_fast=True
    )

    tools: list[Tool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: Literal["auto", "none", "required"] = "auto"
    tool_name: str = ""  # the one that must be called
    parallel_tool_calls: bool = True
    template_variables: JsonObject = {}

    logprobs: NumLogprobs | None = None
    prompt_logprobs: NumLogprobs | None = None
    routed_experts: bool = False

    @property
    def prompts(self) -> list[Prompt]:
        return [self, *self.more_prompts]

    @property
    def has_format(self) -> bool:
        return self.json_schema is not None or self.regex is not None or bool(self.choices)

    @property
    def size(self) -> int:
        """Roughly how many characters there are to tokenize."""
        size = sum(len(tool.description) + len(to_json(tool.parameters)) for tool in self.tools)
        for prompt in self.prompts:
            size += len(prompt.text) + len(prompt.token_ids)
            for message in prompt.messages:
                size += len(message.role) + len(message.name) + _TEMPLATE_CHARACTERS
                size += len(message.content) + len(message.reasoning)
                for call in message.tool_calls:
                    size += len(call.name) + len(call.arguments) + _TEMPLATE_CHARACTERS
        return size

    @property
    def requires_tool_call(self) -> bool:
        return self.tool_choice == "required" or bool(self.tool_name)

    @property
    def callable_tools(self) -> list[Tool]:
        """The tools that `tool_choice` and `tool_name` let the model call."""
        if self.tool_choice == "none":
            return []
        return [tool for tool in self.tools if self.tool_name in ("", tool.name)]

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        num_formats = [
            self.json_schema is not None,
            self.regex is not None,
            bool(self.choices),
        ].count(True)
        if len(self.prompts) * self.n > MAX_ANSWERS:
            raise ValueError(f"prompts times n can be at most {MAX_ANSWERS}")
        if num_formats > 1:
            raise ValueError("give only one of a JSON schema, a regex and choices")
        if self.requires_tool_call and not self.callable_tools:
            raise ValueError("tool_choice asks for a tool that is not among the tools")
        if self.ignore_eos and (self.has_format or self.requires_tool_call):
            raise ValueError("ignore_eos cannot go with a format or a required tool call")
        if self.tools and not all(prompt.messages for prompt in self.prompts):
            raise ValueError("tools need chat messages")
        return self


def check_size(size: int = 0, values: int = 0) -> None:
    """Refuses an oversized request before it is parsed, because parsing blocks the event loop."""
    if size > MAX_REQUEST_BYTES:
        raise InvalidRequest(f"The request is larger than {MAX_REQUEST_BYTES >> 20} MiB.")
    if values > MAX_VALUES:
        raise InvalidRequest(f"The request has more than {MAX_VALUES:,} values.")


@contextmanager
def validating() -> Iterator[None]:
    """Reports pydantic's ValidationError as an InvalidRequest."""
    try:
        yield
    except ValidationError as error:
        raise InvalidRequest(describe(error)) from None
