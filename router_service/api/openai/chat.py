"""The body of /v1/chat/completions."""

from typing import Annotated, Literal

from pydantic import AliasChoices, Field

from moeray.errors import InvalidRequest
from moeray.text.request import MAX_MESSAGES, MAX_TOOLS, GenerationRequest
from router_service.api.openai.body import Body, Integer, Json, StrictModel
from router_service.api.openai.unsupported import IN_A_CHAT, IN_A_MESSAGE, IN_A_TOOL


class _ContentPart(StrictModel):
    """One part of a message's content. Only text is supported."""

    type: str
    text: str = ""


class _Function(StrictModel):
    """The function in a tool, in a tool choice or in an earlier call."""

    unsupported = IN_A_TOOL

    name: str
    description: str | None = None
    parameters: Json | None = None
    arguments: str | None = None  # in an earlier call


class _WrappedFunction(StrictModel):
    """OpenAI's wrapper around a function: a tool, the choice of one, or a call of one."""

    unsupported = IN_A_TOOL

    type: Literal["function"] = "function"
    id: str = ""
    function: _Function

    def function_fields(self, *names: str) -> Json:
        """Returns the function's name, and those of the fields in `names` that are set."""
        return self.function.model_dump(include={"name", *names}, exclude_none=True)


_Tools = Annotated[list[_WrappedFunction], Field(max_length=MAX_TOOLS, fail_fast=True)]


class _Message(StrictModel):
    """One of a chat's messages."""

    unsupported = IN_A_MESSAGE

    role: str
    content: str | Annotated[list[_ContentPart], Field(max_length=1024, fail_fast=True)] | None = (
        None
    )
    reasoning: str | None = Field(
        None, validation_alias=AliasChoices("reasoning_content", "reasoning")
    )
    name: str | None = None
    tool_calls: _Tools | None = None
    tool_call_id: str | None = None

    def translate(self) -> Json:
        names = {"role", "content", "reasoning", "name", "tool_call_id"}
        fields = self.model_dump(include=names, exclude_none=True)
        if isinstance(self.content, list):
            other = {part.type for part in self.content} - {"text"}
            if other:
                raise InvalidRequest(f"Content of type {min(other)!r:.60} is not supported.")
            fields["content"] = "\n".join(part.text for part in self.content)
        calls = [
            {"id": call.id} | call.function_fields("arguments") for call in self.tool_calls or []
        ]
        return fields | {"tool_calls": calls}


class ChatBody(Body):
    """The body of a chat completion request."""

    unsupported = IN_A_CHAT

    messages: list[_Message] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    logprobs: bool | None = None
    top_logprobs: Integer | None = None
    tools: _Tools | None = None
    tool_choice: Literal["auto", "none", "required"] | _WrappedFunction | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: Json | None = None

    def translate(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs needs logprobs to be true.")
        num_logprobs = None
        if self.logprobs:
            num_logprobs = self.top_logprobs or 0
        variables: Json = {}
        if self.reasoning_effort:
            variables["reasoning_effort"] = self.reasoning_effort
        variables.update(self.chat_template_kwargs or {})
        fields: Json = {
            "messages": [message.translate() for message in self.messages],
            "logprobs": num_logprobs,
            "tools": [
                tool.function_fields("description", "parameters") for tool in self.tools or []
            ],
            "parallel_tool_calls": self.parallel_tool_calls is not False,
            "template_variables": variables,
        }
        if isinstance(self.tool_choice, _WrappedFunction):
            fields |= {"tool_choice": "required", "tool_name": self.tool_choice.function.name}
        elif self.tool_choice:
            fields["tool_choice"] = self.tool_choice
        return self._to_request(fields)
