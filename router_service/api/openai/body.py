"""What the bodies of both of OpenAI's routes have in common."""

from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    create_model,
    model_validator,
)

from moeray.errors import InvalidRequest
from moeray.text.request import MAX_BIASES, GenerationRequest, SamplingParams
from router_service.api.openai.unsupported import IN_STREAM_OPTIONS, PENALTY_WINDOWS, Unsupported


def _int_if_whole(value: Any) -> Any:
    """Accepts 2.0 for 2, because some JSON writers give every number a decimal point."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


Json = dict[str, Any]
Integer = Annotated[int, BeforeValidator(_int_if_whole)]
Strings = Annotated[list[str], Field(fail_fast=True)]

_ANY_OBJECT = {"type": "object"}
_SAME_NAMES = {*SamplingParams.model_fields, "cache_salt", "routed_experts"}


class StrictModel(BaseModel):
    """A JSON object in a body. It ignores unknown fields, but refuses the `unsupported` ones."""

    model_config = ConfigDict(strict=True, extra="allow")
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        extra = self.model_extra or {}
        for name in sorted(extra.keys() & self.unsupported.keys()):
            if extra[name] not in (None, "", [], {}, *self.unsupported[name]):
                raise ValueError(f"{name} is not supported")
        return self


class StreamOptions(StrictModel):
    """OpenAI's `stream_options`: when a stream reports its usage."""

    unsupported = IN_STREAM_OPTIONS

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _NamedSchema(StrictModel):
    """OpenAI's `response_format.json_schema`."""

    content: Json | None = Field(None, alias="schema")


class _ResponseFormat(StrictModel):
    """OpenAI's `response_format`."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    content: Json | None = Field(None, alias="schema")  # llama.cpp's place for it

    def to_schema(self) -> Json | None:
        if self.type == "text":
            return None
        if self.json_schema and self.json_schema.content is not None:
            return self.json_schema.content
        if self.content is not None:
            return self.content
        if self.type == "json_schema":
            raise InvalidRequest("response_format.json_schema.schema is missing.")
        return _ANY_OBJECT


class _StructuredOutputs(StrictModel):
    """vLLM's `structured_outputs`."""

    json_schema: Json | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Strings | None = None


def _sampling_fields() -> dict[str, Any]:
    """Returns SamplingParams' fields as nullable ones. GenerationRequest checks their limits."""
    fields: dict[str, Any] = {}
    for name, field in SamplingParams.model_fields.items():
        annotation: Any = field.annotation
        if annotation in (int, int | None):
            annotation = Integer
        fields[name] = (annotation | None, None)
    return fields


if TYPE_CHECKING:  # a type checker cannot subclass a class that is made at run time
    _SamplingBody = StrictModel
else:
    _SamplingBody = create_model("_SamplingBody", __base__=StrictModel, **_sampling_fields())


class Body(_SamplingBody):
    """The fields that both routes take: all of SamplingParams', and those below.

    Null means the default, except that max_tokens then has no limit.
    """

    # The sampling options that JSON writes in another way.
    logit_bias: Json | None = Field(None, max_length=MAX_BIASES)
    stop: str | Strings | None = None
    stop_token_ids: list[Integer] | None = Field(None, max_length=MAX_BIASES, fail_fast=True)

    model: str | None = None
    best_of: Integer | None = None
    max_completion_tokens: Integer | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    routed_experts: bool | None = Field(
        None, validation_alias=AliasChoices("routed_experts", "return_routed_experts")
    )

    response_format: _ResponseFormat | None = None
    structured_outputs: _StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: Strings | None = None

    def _to_request(self, route_fields: Json) -> GenerationRequest:
        """Builds the request from the fields that both routes take, and the route's own."""
        fields = self.model_dump(include=_SAME_NAMES, exclude_none=True)
        self._refuse_penalty_windows(fields)
        if self.best_of not in (None, fields.get("n") or 1):
            raise InvalidRequest("best_of is not supported.")
        fields |= self._format_fields() | route_fields
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        fields["stop"] = [stop for stop in stops if stop]
        fields["default_temperature"] = 1.0
        return GenerationRequest.model_validate(fields)

    def _refuse_penalty_windows(self, fields: Json) -> None:
        has_penalty = (
            fields.get("presence_penalty", 0) != 0
            or fields.get("frequency_penalty", 0) != 0
            or fields.get("repetition_penalty", 1) != 1
        )
        extra = self.model_extra or {}
        for name in PENALTY_WINDOWS:
            if has_penalty and extra.get(name) not in (None, -1):
                raise InvalidRequest(f"{name} is not supported.")

    def _format_fields(self) -> Json:
        """Returns the answer's format, whichever server's spelling the body uses for it."""
        vllm = self.structured_outputs or _StructuredOutputs()
        for name, value in (vllm.model_extra or {}).items():
            if value:
                raise InvalidRequest(f"structured_outputs.{name:.60} is not supported.")
        spellings: list[tuple[str, object]] = [
            ("json_schema", self.guided_json),
            ("json_schema", vllm.json_schema),
            ("json_schema", _ANY_OBJECT if vllm.json_object else None),
            ("json_schema", self.response_format.to_schema() if self.response_format else None),
            ("regex", self.guided_regex),
            ("regex", vllm.regex),
            ("choices", self.guided_choice),
            ("choices", vllm.choice),
        ]
        given = [(name, value) for name, value in spellings if value is not None]
        if len(given) > 1:
            raise InvalidRequest("Give the answer only one format.")
        if given == [("choices", [])]:
            raise InvalidRequest("The list of choices is empty.")
        return dict(given)
