"""Reads a line of `moeray generate --input`, with the HTTP API's own bodies."""

import json
from dataclasses import dataclass
from typing import Any

from moeray import InvalidRequest
from moeray.client.options import Options, Prompt
from moeray.client.requests import replace_lone_surrogates
from moeray.text.request import GenerationRequest, validating
from moeray.text.request import Prompt as ValidatedPrompt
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
_IS_CHAT_URL = {"/v1/chat/completions": True, "/v1/completions": False}


@dataclass(frozen=True)
class Line:
    """A line, taken apart into its request's fields and the columns that are only passed on."""

    fields: Json
    columns: Json
    url: object = None  # in a line of OpenAI's batch files

    @classmethod
    def parse(cls, text: str) -> "Line":
        try:
            text.encode()  # raises for the bytes that `read_lines` could not decode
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
            url = content.pop("url", None)
            body = content.pop("body")
            content |= body
        fields = {}
        columns = {}
        for name, value in content.items():
            if name not in _REQUEST_FIELDS:
                columns[name] = value
            elif value is not None:
                fields[name] = value
        return cls(fields, columns, url)

    def request(self, chat: bool, defaults: Json) -> tuple[list[Prompt], Any]:
        """Returns the prompts and options for the client. With `chat`, text is a user's message."""
        if self.url is not None and (not isinstance(self.url, str) or self.url not in _IS_CHAT_URL):
            raise InvalidRequest(f"url must be {' or '.join(_IS_CHAT_URL)}.")
        if ("prompt" in self.fields) == ("messages" in self.fields):
            raise InvalidRequest('It must have either "prompt" or "messages".')
        if self.fields.get("echo"):
            raise InvalidRequest("echo is not supported here. Use prompt_logprobs.")
        chat = _IS_CHAT_URL.get(str(self.url), chat)
        fields = _as_http(defaults | self.fields, chat)
        client_options = {name: fields.pop(name) for name in fields.keys() & _CLIENT_OPTIONS}
        if not isinstance(fields.get("logprobs", False), bool):  # a count, as the client takes it
            client_options["logprobs"] = fields.pop("logprobs")
        body_type = ChatBody if "messages" in fields else CompletionBody
        with validating():
            given = body_type.model_validate_json(json.dumps(fields)).translate()
            request = GenerationRequest.model_validate(
                given.model_dump(exclude_unset=True) | client_options
            )
        prompts = [_client_prompt(prompt, chat) for prompt in request.prompts]
        return prompts, request.model_dump(include=set(Options.__annotations__), exclude_unset=True)


def _client_prompt(prompt: ValidatedPrompt, chat: bool) -> Prompt:
    if prompt.messages:
        return [message.model_dump() for message in prompt.messages]
    if prompt.token_ids:
        return prompt.token_ids
    if chat and prompt.text:  # one of a list of texts
        return _as_chat(prompt.text)
    return prompt.text


def _as_http(fields: Json, chat: bool) -> Json:
    """Rewrites the Python client's forms as HTTP's: messages as a prompt, and unwrapped tools."""
    match fields.get("prompt"):
        case [dict(), *_]:
            fields["messages"] = fields.pop("prompt")
        case str(text) if chat and text:
            fields["messages"] = _as_chat(fields.pop("prompt"))
    _wrap_functions(fields, "tools")
    if isinstance(messages := fields.get("messages"), list):
        for message in messages:
            _wrap_functions(message, "tool_calls")
    return fields


def _as_chat(text: str) -> list[Json]:
    return [{"role": "user", "content": text}]


def _wrap_functions(parent: Any, key: str) -> None:
    """Puts OpenAI's wrapper around each bare function in the list `parent[key]`."""
    if not (isinstance(parent, dict) and isinstance(parent.get(key), list)):
        return
    for index, item in enumerate(parent[key]):
        if isinstance(item, dict) and "name" in item and "function" not in item:
            parent[key][index] = {"id": item.get("id", ""), "function": item}
