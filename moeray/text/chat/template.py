"""Renders chats with a model's template, after a trial chat has shown what that supports."""

import inspect
import json
from collections.abc import Collection
from contextlib import suppress
from dataclasses import astuple
from typing import Any

from pydantic_core import from_json

from moeray.errors import InvalidRequest
from moeray.text.chat import tool_calls
from moeray.text.chat.escaping import ESCAPE, Escaper, control_tokens
from moeray.text.chat.output_parser import ReasoningMarkers
from moeray.text.json_text import replace_lone_surrogate_escapes
from moeray.text.request import ChatMessage, GenerationRequest, MessageToolCall, Tool

Json = dict[str, Any]

_REASONING_MARKERS = {  # by the token that gives it away
    "</think>": ReasoningMarkers("<think>", "</think>"),
    "<|channel|>": ReasoningMarkers(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        answer_opening="<|channel|>final<|message|>",
    ),
}
_TOOL_CALL_FORMATS = {  # by how the template writes the trial call
    "<function=trial_call>\n<parameter=key>\nvalue": tool_calls.PADDED_XML,
    "<function=trial_call>": tool_calls.XML,
    '<tool_call>\n{"name": "trial_call"': tool_calls.HERMES,
}
_TRIAL_CHAT = [
    ChatMessage(role="user", content="?"),
    ChatMessage(
        role="assistant",
        tool_calls=[MessageToolCall(name="trial_call", arguments='{"key": "value"}')],
    ),
    ChatMessage(role="tool", content="!"),
]
_TRIAL_TOOL = Tool(
    name="trial_tool", description="?", parameters={"type": "object", "properties": {}}
)
_TOOLS_NOTE = (
    'You can call these tools. To do so, answer with only a JSON list of {"name": ..., '
    '"arguments": ...}.\n'
)


class ChatTemplate:
    """A model's chat template, and how that model marks reasoning and tool calls."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._reserved_variables = {
            "messages",
            *inspect.signature(tokenizer.apply_chat_template).parameters,
        }
        self._reserved_variables -= {"documents"}
        source = str(tokenizer.chat_template)
        added_tokens = tokenizer.get_added_vocab()
        self._has_developer_role = "developer" in source
        self.reasoning_markers = _detect_reasoning_markers(source, added_tokens)

        self._renders_tools = _TRIAL_TOOL.name in self._render_trial(_TRIAL_CHAT[:1])
        trial = self._render_trial(_TRIAL_CHAT)
        self._renders_tool_calls = "trial_call" in trial
        self.tool_call_format = _detect_tool_call_format(source, added_tokens, trial)

        self.control_tokens = control_tokens(tokenizer.backend_tokenizer, source)
        self._escape = Escaper(self.control_tokens)
        self._escape_except_markers = Escaper(self.control_tokens - {*self._markers()})

    @property
    def markers(self) -> str:
        """The reasoning and tool call markers, joined. Their tokens are decoded even if special."""
        return "".join(self._markers())

    def render(self, messages: list[ChatMessage], request: GenerationRequest) -> str:
        """Returns the prompt's text, with all but the template's own control tokens escaped."""
        reserved = request.template_variables.keys() & self._reserved_variables
        if reserved:
            raise InvalidRequest(f"{min(reserved)} cannot be given to the chat template.")
        if request.callable_tools and not (request.requires_tool_call or self.tool_call_format):
            raise InvalidRequest(
                "This model's way of writing tool calls is not known, so tool_choice 'auto' is "
                "not supported. Use 'required', or name a tool."
            )
        turns = list(map(self._to_turn, messages))
        tools = self._escape(list(map(_tool_json, request.tools)))
        if tools and not self._renders_tools:
            note = _TOOLS_NOTE + json.dumps(tools, ensure_ascii=False)
            turns[0]["content"] = f"{note}\n\n{turns[0]['content']}"
        try:
            return self._render(turns, tools, self._escape(request.template_variables))
        except Exception as error:  # a template is a program, and can fail in any way
            reason = str(error).replace(ESCAPE, "")
            raise InvalidRequest(f"The chat template refused the messages: {reason:.300}") from None

    def _markers(self) -> list[str]:
        reasoning = astuple(self.reasoning_markers) if self.reasoning_markers else ()
        format = self.tool_call_format or tool_calls.PLAIN_LIST
        return [*reasoning, *format.openings, format.closing]

    def _render(self, turns: list[Json], tools: list[Json], variables: Json) -> str:
        text: str = self._tokenizer.apply_chat_template(
            turns, tools or None, add_generation_prompt=True, tokenize=False, **variables
        )
        return text

    def _render_trial(self, messages: list[ChatMessage]) -> str:
        with suppress(Exception):
            return self._render(list(map(_message_json, messages)), [_tool_json(_TRIAL_TOOL)], {})
        return ""

    def _to_turn(self, message: ChatMessage) -> Json:
        """Returns the escaped message. What the template would drop is moved into the content."""
        turn: Json = self._escape(_message_json(message))
        if message.role in ("assistant", "system", "developer"):
            # These quote earlier answers or describe the wanted ones, so their markers are real.
            turn["content"] = self._escape_except_markers(message.content)
        if message.role == "developer" and not self._has_developer_role:
            turn["role"] = "system"
        if message.role == "tool" and not (self._renders_tools or self._renders_tool_calls):
            turn["role"] = "user"
        if message.tool_calls and not self._renders_tool_calls:
            calls = [(call.name, _parse_arguments(call)) for call in message.tool_calls]
            opening = self.tool_call_format.openings[0] if self.tool_call_format else ""
            turn["content"] += opening + self._escape(tool_calls.write_calls(calls))
            del turn["tool_calls"]
        return turn


def _detect_reasoning_markers(
    source: str, added_tokens: Collection[str]
) -> ReasoningMarkers | None:
    for token, markers in _REASONING_MARKERS.items():
        if token in added_tokens and token in source:
            return markers
    return None


def _detect_tool_call_format(
    source: str, added_tokens: Collection[str], trial: str
) -> tool_calls.ToolCallFormat | None:
    if "<|tool_call|>" in added_tokens:
        return tool_calls.GRANITE_3_0 if "assistant_tool_call" in source else tool_calls.GRANITE_3_1
    for sample, format in _TOOL_CALL_FORMATS.items():
        if sample in trial:
            return format
    return None


def _message_json(message: ChatMessage) -> Json:
    """Returns the message in the form that templates expect, without its empty fields."""
    turn: Json = {"role": message.role, "content": message.content}
    if message.name:
        turn["name"] = message.name
    if message.tool_call_id:
        turn["tool_call_id"] = message.tool_call_id
    if message.reasoning:
        turn["reasoning_content"] = message.reasoning
        if not message.content:  # gpt-oss reads this name, and refuses it beside content
            turn["thinking"] = message.reasoning
    if message.tool_calls:
        turn["tool_calls"] = list(map(_tool_call_json, message.tool_calls))
    return turn


def _tool_call_json(call: MessageToolCall) -> Json:
    function = {"name": call.name, "arguments": _parse_arguments(call)}
    return {"id": call.id, "type": "function", "function": function}


def _parse_arguments(call: MessageToolCall) -> Json:
    """Parses as much as it can, because a call that was cut off must not end the whole chat."""
    text = replace_lone_surrogate_escapes(call.arguments.encode())
    with suppress(ValueError):
        arguments = from_json(text, allow_partial="trailing-strings")
        if isinstance(arguments, dict):
            return arguments
    return {}


def _tool_json(tool: Tool) -> Json:
    return {"type": "function", "function": tool.model_dump(exclude_none=True)}
