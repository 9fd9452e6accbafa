"""What a client can ask for, and how that becomes a protobuf message."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal, TypedDict

from moeray.errors import InvalidRequest
from moeray.v1 import inference_pb2 as pb

Json = Mapping[str, Any]

Prompt = str | Sequence[int] | Sequence[Json]
"""Text, token ids, or chat messages such as `{"role": "user", "content": "Hello"}`."""

_PARTS: dict[str, Any] = {
    "details": pb.Details,
    "format": pb.Format,
    "chat": pb.Chat,
    "sampling": pb.Sampling,
}
_PART_OF = {name: part for part, kind in _PARTS.items() for name in kind.DESCRIPTOR.fields_by_name}


class ChatOptions(TypedDict, total=False):
    tools: Sequence[Json]  # each has a name, and may have a description and parameters
    tool_choice: Literal["auto", "none", "required"]
    tool_name: str
    parallel_tool_calls: bool
    template_variables: Json


class Options(ChatOptions, total=False):
    """The keywords of `generate` and `stream`. docs/api.md describes them."""

    n: int
    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]
    seed: int | None
    stop: str | Sequence[str]
    stop_token_ids: Sequence[int]
    ignore_eos: bool
    json_schema: Json | None
    regex: str | None
    choices: Sequence[str]
    logprobs: int | None
    prompt_logprobs: int | None
    routed_experts: bool
    cache_salt: str


def check_one_answer(options: Options) -> None:
    """Refuses options that ask `generate` for more than the one answer it returns."""
    if options.get("n", 1) != 1:
        raise InvalidRequest("For more than one answer, use generate_many or stream.")


@contextmanager
def building_request() -> Iterator[None]:
    try:
        yield
    except (
        AttributeError,
        LookupError,
        OverflowError,
        RecursionError,
        TypeError,
        ValueError,
    ) as error:
        raise InvalidRequest(f"The request cannot be sent: {error}") from None


def generation_request(kind: type[Any], prompts: Sequence[Prompt], options: Json) -> Any:
    with building_request():
        if isinstance(prompts, str) or not len(prompts):
            raise ValueError("prompts must be a list of at least one")
        first, *more = map(_prompt, prompts)
        fields: dict[str, Any] = {"prompt": first} | ({"more_prompts": more} if more else {})
        for name, value in options.items():
            part = fields.setdefault(_PART_OF[name], {}) if name in _PART_OF else fields
            part[name] = None if value is None else _for_protobuf(name, value)
        return kind(**fields)


def _prompt(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"text": without_half_characters(prompt)}
    if len(prompt) and isinstance(prompt[0], Mapping):
        return {"messages": without_half_characters(list(prompt))}
    return {"token_ids": prompt}


def without_half_characters(value: Any) -> Any:
    """A JSON value that UTF-8 can carry: a lone surrogate becomes the replacement character."""
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, Mapping):
        return dict(map(without_half_characters, value.items()))
    return list(map(without_half_characters, value)) if isinstance(value, list | tuple) else value


def _for_protobuf(name: str, value: Any) -> Any:
    value = without_half_characters(value)
    match name:
        case "stop" | "choices" if isinstance(value, str):
            return [value]
        case "json_schema" | "template_variables" | "parameters":
            return json.dumps(value)
        case "max_tokens" if isinstance(value, int):  # a ceiling, however high
            return min(value, 2**31 - 1)
        case "logit_bias":
            return {int(token): bias for token, bias in value.items()}
        case "tools":  # OpenAI's wrapping is taken off
            bare = (tool.get("function", tool).items() for tool in value)
            return [
                {k: _for_protobuf(k, v) for k, v in tool if k != "strict" and v is not None}
                for tool in bare
            ]
    return value
