"""Reads a line of `moeray generate --input`, with the HTTP API's own bodies."""

import json
from dataclasses import dataclass
from typing import Any

from moeray import InvalidRequest
from moeray.client.options import Options, Prompt
from moeray.client.requests import replace_lone_surrogates
from moeray.text.request import GenerationRequest, validating
from router_service.api.openai.chat import ChatBody
from router_service.api.openai.completions import CompletionBody
from router_service.api.openai.unsupported import PENALTY_WINDOWS

Json = dict[str, Any]

_HTTP_FIELDS = {*ChatBody.model_fields, *CompletionBody.model_fields}
# The Python client's options that HTTP spells otherwise, such as json_schema.
_CLIENT_OPTIONS = Options.__annotations__.keys() - _HTTP_FIELDS
# Some servers have fields of these names, but in a file they are far likelier to be data.
_ALWAYS_COLUMNS = {"model", "task", "reasoning", "thinking"}
_REQUEST_FIELDS = {
    *_HTTP_FIELDS,
    *_CLIENT_OPTIONS,
    *ChatBody.unsupported,
    *CompletionBody.unsupported,
    *PENALTY_WINDOWS,
    "return_routed_experts",
} - _ALWAYS_COLUMNS
_URLS = {"/v1/chat/completions": True, "/v1/completions": False}  # whether each is a chat


@dataclass(frozen=True)
class Line:
    """A line, taken apart into its request's fields and the columns that are only passed on."""

    fields: Json
    columns: Json
    url: object = None  # in a line of OpenAI's batch files

    @classmethod
    def parse(cls, text: str) -> "Line":
        try:
            text.encode()
            content = replace_lone_surrogates(json.loads(text))
        except UnicodeError:
            raise InvalidRequest("It is not UTF-8.") from None
        except (RecursionError, ValueError) as error:
            raise InvalidRequest(f"It is not valid JSON: {getattr(error, 'msg', error)}.") from None
        if isinstance(content, str):
            content = {"prompt": content}
        if not isinstance(content, dict):
            raise InvalidRequest("It must be a string or an object.")
        url = None
        if isinstance(content.get("body"), dict) and not content.keys() & {"prompt", "messages"}:
            content.pop("method", None)
            url, body = content.pop("url", None), content.pop("body")
            content |= body
        fields = {
            name: v for name, v in content.items() if name in _REQUEST_FIELDS and v is not None
        }
        return cls(
            fields, {name: v for name, v in content.items() if name not in _REQUEST_FIELDS}, url
        )

    def request(self, chat: bool, defaults: Json) -> tuple[list[Prompt], Any]:
        """The prompts and options for the client. With `chat`, a text is a user's message."""
        if self.url is not None and (not isinstance(self.url, str) or self.url not in _URLS):
            raise InvalidRequest(f"url must be {' or '.join(_URLS)}.")
        if ("prompt" in self.fields) == ("messages" in self.fields):
            raise InvalidRequest('It must have either "prompt" or "messages".')
        if self.fields.get("echo"):
            raise InvalidRequest("echo is not supported here. Use prompt_logprobs.")
        chat = _URLS.get(str(self.url), chat)
        fields = _as_http(defaults | self.fields, chat)
        own = {name: fields.pop(name) for name in fields.keys() & _CLIENT_OPTIONS}
        if not isinstance(fields.get("logprobs", False), bool):  # a count, as the client takes it
            own["logprobs"] = fields.pop("logprobs")
        kind = ChatBody if "messages" in fields else CompletionBody
        with validating():
            given = kind.model_validate_json(json.dumps(fields)).translate()
            request = GenerationRequest.model_validate(given.model_dump(exclude_unset=True) | own)
        prompts: list[Prompt] = [
            [message.model_dump() for message in each.messages] or each.token_ids or each.text
            for each in request.prompts
        ]
        if chat:  # a list of texts
            prompts = [_as_chat(p) if p and isinstance(p, str) else p for p in prompts]
        return prompts, request.model_dump(include=set(Options.__annotations__), exclude_unset=True)


def _as_http(fields: Json, chat: bool) -> Json:
    """The Python client takes messages as a prompt, and tools and calls without their wrapping."""
    match fields.get("prompt"):
        case [dict(), *_]:
            fields["messages"] = fields.pop("prompt")
        case str(text) if chat and text:
            fields["messages"] = _as_chat(fields.pop("prompt"))
    _wrap(fields, "tools")
    if isinstance(messages := fields.get("messages"), list):
        for message in messages:
            _wrap(message, "tool_calls")
    return fields


def _as_chat(text: str) -> list[Json]:
    return [{"role": "user", "content": text}]


def _wrap(holder: Any, name: str) -> None:
    if isinstance(holder, dict) and isinstance(holder.get(name), list):
        holder[name] = [
            {"id": each.get("id", ""), "function": each}
            if isinstance(each, dict) and "function" not in each and "name" in each
            else each
            for each in holder[name]
        ]
