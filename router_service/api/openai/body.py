"""What the bodies of both of OpenAI's routes have in common."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from moeray.errors import InvalidRequest
from moeray.text.request import MAX_BIASES, GenerationRequest
from router_service.api.openai.unsupported import IN_STREAM_OPTIONS, Unsupported


def _whole(value: Any) -> Any:
    """JSON has one kind of number, and some writers give every one a decimal point."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


Json = dict[str, Any]
Integer = Annotated[int, BeforeValidator(_whole)]
Strings = Annotated[list[str], Field(fail_fast=True)]

_ANY_OBJECT = {"type": "object"}
_SAME_NAMES = {
    *("n", "max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "ignore_eos"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias"),
    *("cache_salt", "routed_experts", "stop_token_ids"),
}


class Strict(BaseModel):
    """A part of a body. Of the fields that it does not have, it refuses the `unsupported`."""

    model_config = ConfigDict(strict=True, extra="allow")
    unsupported: ClassVar[Unsupported] = {}

    @model_validator(mode="after")
    def _refuse_unsupported(self) -> Self:
        extra = self.model_extra or {}
        for name in sorted(extra.keys() & self.unsupported.keys()):
            if extra[name] not in (None, "", [], {}, *self.unsupported[name]):
                raise ValueError(f"{name} is not supported")
        return self


class StreamOptions(Strict):
    unsupported = IN_STREAM_OPTIONS

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class _NamedSchema(Strict):
    content: Json | None = Field(None, alias="schema")


class _ResponseFormat(Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    content: Json | None = Field(None, alias="schema")  # llama.cpp's place for it

    def to_schema(self) -> Json | None:
        named = self.json_schema.content if self.json_schema else None
        given = self.content if named is None else named
        if self.type == "text":
            return None
        if given is None and self.type == "json_schema":
            raise InvalidRequest("response_format.json_schema.schema is missing.")
        return _ANY_OBJECT if given is None else given


class _StructuredOutputs(Strict):
    """vLLM's extension."""

    json_schema: Json | str | None = Field(default=None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Strings | None = None


class Body(Strict):
    """Null means the default, except that max_tokens then has no limit."""

    model: str | None = None
    n: Integer | None = None
    best_of: Integer | None = None
    max_tokens: Integer | None = None
    max_completion_tokens: Integer | None = None
    temperature: float | None = None
    top_k: Integer | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Json | None = Field(None, max_length=MAX_BIASES)
    seed: Integer | None = None
    stop: str | Strings | None = None
    stop_token_ids: list[Integer] | None = Field(None, max_length=MAX_BIASES, fail_fast=True)
    ignore_eos: bool | None = None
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

    def _request(self, own: Json) -> GenerationRequest:
        """`own` has the route's fields."""
        penalised = self.presence_penalty or self.frequency_penalty
        if penalised or self.repetition_penalty not in (None, 1):
            for name in "repeat_last_n", "last_n_tokens_size":  # llama.cpp's window for them
                if (self.model_extra or {}).get(name) not in (None, -1):
                    raise InvalidRequest(f"{name} is not supported.")
        if self.best_of not in (None, self.n or 1):
            raise InvalidRequest("best_of is not supported.")
        fields = self.model_dump(include=_SAME_NAMES, exclude_none=True) | self._format() | own
        if self.max_completion_tokens is not None:
            fields["max_tokens"] = self.max_completion_tokens
        stop = list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or []))
        return GenerationRequest.model_validate(fields | {"stop": stop, "default_temperature": 1.0})

    def _format(self) -> Json:
        vllm, openai = self.structured_outputs or _StructuredOutputs(), self.response_format
        if other := [name for name, value in (vllm.model_extra or {}).items() if value]:
            raise InvalidRequest(f"structured_outputs.{other[0]:.60} is not supported.")
        given: list[tuple[str, object]] = [
            ("json_schema", self.guided_json),
            ("json_schema", vllm.json_schema),
            ("json_schema", _ANY_OBJECT if vllm.json_object else None),
            ("json_schema", openai.to_schema() if openai else None),
            *(("regex", each) for each in (self.guided_regex, vllm.regex)),
            *(("choices", each) for each in (self.guided_choice, vllm.choice)),
        ]
        if len(given := [(name, value) for name, value in given if value is not None]) > 1:
            raise InvalidRequest("Give the answer only one format.")
        if given == [("choices", [])]:
            raise InvalidRequest("The list of choices is empty.")
        return dict(given)
