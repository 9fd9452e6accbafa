"""Builds a request's protobuf message from a client's prompts and keywords."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from moeray.client.options import Json, Options, Prompt
from moeray.errors import InvalidRequest
from moeray.v1 import inference_pb2 as pb

MAX_INT32 = 2**31 - 1

# The field of the request in which each option is nested, such as "sampling" for "top_k".
_GROUP_OF = {
    option.name: group.name
    for group in pb.GenerateRequest.DESCRIPTOR.fields
    if group.message_type not in (None, pb.Prompt.DESCRIPTOR)
    for option in group.message_type.fields
}


def check_one_answer(options: Options) -> None:
    """Refuses options that ask `generate` for more than the one answer it returns."""
    if options.get("n", 1) != 1:
        raise InvalidRequest("For more than one answer, use generate_many or stream.")


@contextmanager
def building_request() -> Iterator[None]:
    """Reports a value that protobuf or NumPy cannot convert as an InvalidRequest."""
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


def check_prompt_list(prompts: Sequence[Prompt]) -> None:
    """Refuses an empty list, and a string, which would be read as a prompt for each character."""
    with building_request():
        if isinstance(prompts, str) or not len(prompts):
            raise ValueError("prompts must be a list of at least one")


def build_message(message_type: type[Any], prompts: Sequence[Prompt], options: Json) -> Any:
    """Returns a GenerateRequest, a GenerateStreamRequest or a TokenizeRequest."""
    with building_request():
        check_prompt_list(prompts)
        first, *more = map(_prompt_fields, prompts)
        fields: dict[str, Any] = {"prompt": first}
        if more:
            fields["more_prompts"] = more
        for name, value in options.items():
            if value is not None:
                value = _to_field(name, value)
            if name in _GROUP_OF:
                fields.setdefault(_GROUP_OF[name], {})[name] = value
            else:
                fields[name] = value
        return message_type(**fields)


def replace_lone_surrogates(value: Any) -> Any:
    """Returns a JSON value that UTF-8 can carry: each lone surrogate becomes U+FFFD."""
    if isinstance(value, str) and not value.isascii():
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, Mapping):
        return {replace_lone_surrogates(k): replace_lone_surrogates(v) for k, v in value.items()}
    if isinstance(value, list | tuple):
        return list(map(replace_lone_surrogates, value))
    return value


def _prompt_fields(prompt: Any) -> dict[str, Any]:
    if isinstance(prompt, Mapping):
        raise TypeError("a chat must be a list of messages, and prompts a list of chats")
    if isinstance(prompt, str):
        return {"text": replace_lone_surrogates(prompt)}
    if len(prompt) > 0 and isinstance(prompt[0], Mapping):
        return {"messages": replace_lone_surrogates(list(prompt))}
    return {"token_ids": prompt}


def _to_field(name: str, value: Any) -> Any:
    """Converts a keyword's value to the type of the protobuf field of that name."""
    value = replace_lone_surrogates(value)
    match name:
        case "stop" | "choices" if isinstance(value, str):
            return [value]
        case "json_schema" | "template_variables" | "parameters":
            return json.dumps(value)
        case "max_tokens" if isinstance(value, int):  # it is only a ceiling, so any size is valid
            return min(value, MAX_INT32)
        case "logit_bias":
            return {int(token): bias for token, bias in value.items()}
        case "tools":
            return [_tool_fields(tool) for tool in value]
    return value


def _tool_fields(tool: Json) -> dict[str, Any]:
    function = tool.get("function", tool)  # OpenAI wraps it
    return {
        name: _to_field(name, value)
        for name, value in function.items()
        if name != "strict" and value is not None
    }
