"""Turns a protobuf request, or a client's keywords, into a validated GenerationRequest."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from google.protobuf.message import Message

from moeray.client.options import Prompt
from moeray.client.requests import build_message
from moeray.errors import InvalidRequest
from moeray.text.request import (
    MAX_ANSWERS,
    MAX_MESSAGES,
    MAX_VALUES,
    GenerationRequest,
    check_size,
    validating,
)
from moeray.v1 import inference_pb2 as pb

RequestMessage = pb.GenerateRequest | pb.GenerateStreamRequest | pb.TokenizeRequest

_MAX_PARTS = 2 * MAX_MESSAGES


def request_from_options(
    prompts: Sequence[Prompt],
    options: Mapping[str, Any],
    message_type: type[RequestMessage] = pb.GenerateRequest,
) -> GenerationRequest:
    """Returns the request that a server sees of `Client.generate_many(prompts, **options)`.

    It goes by way of the protobuf message, so that conversions, limits and errors are the same.
    With `pb.TokenizeRequest` as `message_type`, it is the request of `Client.tokenize`.
    """
    message = build_message(message_type, prompts, options)
    check_size(size=message.ByteSize())
    return request_from_message(message)


def request_from_message(message: RequestMessage) -> GenerationRequest:
    """Flattens the nested message into a GenerationRequest."""
    prompts = [message.prompt, *getattr(message, "more_prompts", [])[:MAX_ANSWERS]]
    num_tokens = sum(len(prompt.token_ids) for prompt in prompts)
    schema_chars = sum(len(tool.parameters) for tool in message.chat.tools[:_MAX_PARTS])
    check_size(values=num_tokens + schema_chars // 2)  # a JSON value takes two characters or more

    fields: dict[str, Any] = {}
    for name, value in _BoundedConverter().to_dict(message).items():
        if isinstance(value, dict):  # a group of options, such as `sampling`
            fields.update(value)
        else:
            fields[name] = value
    with validating():
        return GenerationRequest.model_validate(fields)


class _BoundedConverter:
    """A converter from one protobuf message to dicts, whose work is bounded whatever its size.

    Lists and maps are cut off above their limits, so validation still refuses them.
    """

    def __init__(self) -> None:
        self._num_parts = 0

    def to_dict(self, message: Message) -> dict[str, Any]:
        """Returns the fields that are set."""
        self._num_parts += 1
        if self._num_parts > _MAX_PARTS:
            raise InvalidRequest(
                f"The request has more than {_MAX_PARTS:,} messages and other parts."
            )
        fields: dict[str, Any] = {}
        for field, value in message.ListFields():
            if isinstance(value, Message):
                value = self.to_dict(value)
            elif isinstance(value, Mapping):
                value = dict(islice(value.items(), _MAX_PARTS))
            elif field.is_repeated and field.message_type:
                value = [self.to_dict(item) for item in value]
            elif field.is_repeated:
                value = value[: MAX_VALUES + 1]
            fields[field.name] = value
        return fields
