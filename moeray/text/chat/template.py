"""Renders conversations with a model's own template, whose habits it learns by trying it."""

import inspect
import json
from contextlib import suppress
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
_FORMATS = {  # by how the template writes the trial call
    "<function=trial_call>\n<parameter=key>\nvalue": tool_calls.PADDED_XML,
    "<function=trial_call>": tool_calls.XML,
    '<tool_call>\n{"name": "trial_call"': tool_calls.HERMES,
}
_TRIAL = [
    ChatMessage(role="user", content="?"),
    ChatMessage(
        role="assistant",
        tool_calls=[MessageToolCall(name="trial_call", arguments='{"key": "value"}')],
    ),
    ChatMessage(role="tool", content="!"),
]
_TOOLS_NOTE = (
    'You can call these tools. To do so, answer with only a JSON list of {"name": ..., '
    '"arguments": ...}.\n'
)


class ChatTemplate:
    """A model's chat template, and how that model marks reasoning and tool calls."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._reserved = {"messages", *inspect.signature(tokenizer.apply_chat_template).parameters}
        self._reserved -= {"documents"}
        added, source = tokenizer.get_added_vocab(), str(tokenizer.chat_template)
        self._knows_developer = "developer" in source
        self.reasoning_markers = next(
            (t for token, t in _REASONING_MARKERS.items() if token in added and token in source),
            None,
        )

        tool = Tool(
            name="trial_tool", description="?", parameters={"type": "object", "properties": {}}
        )
        self._shows_tools = tool.name in self._try(_TRIAL[:1], tool)
        written = self._try(_TRIAL, tool)
        self._shows_calls = "trial_call" in written
        self.tool_call_format = next((f for sign, f in _FORMATS.items() if sign in written), None)
        if "<|tool_call|>" in added:
            is_first = "assistant_tool_call" in source
            self.tool_call_format = tool_calls.GRANITE_3_0 if is_first else tool_calls.GRANITE_3_1

        self.control_tokens = control_tokens(tokenizer.backend_tokenizer, source)
        self._escape = Escaper(self.control_tokens)
        self._escape_but_answers_markers = Escaper(self.control_tokens - {*self._markers()})

    @property
    def markers(self) -> str:
        """Text that holds every token which an answer must show, even if that is special."""
        return "".join(self._markers())

    def render(self, messages: list[ChatMessage], request: GenerationRequest) -> str:
        """The prompt, in which all but the template's own control tokens are escaped."""
        if reserved := request.template_variables.keys() & self._reserved:
            raise InvalidRequest(f"{min(reserved)} cannot be given to the chat template.")
        if request.callable_tools and not (request.requires_tool_call or self.tool_call_format):
            raise InvalidRequest(
                "This model's way of writing tool calls is not known, so tool_choice 'auto' is "
                "not supported. Use 'required', or name a tool."
            )
        turns = list(map(self._adapt, messages))
        tools = self._escape(list(map(_tool_json, request.tools)))
        if tools and not self._shows_tools:
            note = _TOOLS_NOTE + json.dumps(tools, ensure_ascii=False)
            turns[0]["content"] = f"{note}\n\n{turns[0]['content']}"
        try:
            return self._render(turns, tools, self._escape(request.template_variables))
        except Exception as error:  # a template is a program, and can fail in any way
            reason = str(error).replace(ESCAPE, "")
            raise InvalidRequest(f"The chat template refused the messages: {reason:.300}") from None

    def _markers(self) -> list[str]:
        marks = vars(self.reasoning_markers).values() if self.reasoning_markers else ()
        format = self.tool_call_format or tool_calls.PLAIN_LIST
        return [*marks, *format.openings, format.closing]

    def _render(self, turns: list[Json], tools: list[Json], variables: Json) -> str:
        text: str = self._tokenizer.apply_chat_template(
            turns, tools or None, add_generation_prompt=True, tokenize=False, **variables
        )
        return text

    def _try(self, messages: list[ChatMessage], tool: Tool) -> str:
        with suppress(Exception):
            return self._render(list(map(_message_json, messages)), [_tool_json(tool)], {})
        return ""

    def _adapt(self, message: ChatMessage) -> Json:
        """What the template would drop, it gets as text."""
        turn: Json = self._escape(_message_json(message))
        if message.role in ("assistant", "system", "developer"):  # these quote or ask for answers
            turn["content"] = self._escape_but_answers_markers(message.content)
        if message.role == "developer" and not self._knows_developer:
            turn["role"] = "system"
        if message.role == "tool" and not (self._shows_tools or self._shows_calls):
            turn["role"] = "user"
        if message.tool_calls and not self._shows_calls:
            made = [(call.name, _arguments(call)) for call in message.tool_calls]
            opening = self.tool_call_format.openings[0] if self.tool_call_format else ""
            turn["content"] += opening + self._escape(tool_calls.write_calls(made))
            del turn["tool_calls"]
        return turn


def _message_json(message: ChatMessage) -> Json:
    extras = {
        "name": message.name,
        "tool_call_id": message.tool_call_id,
        "reasoning_content": message.reasoning,
        "thinking": not message.content and message.reasoning,  # gpt-oss refuses to have both
        "tool_calls": [
            {
                "id": c.id,
                "type": "function",
                "function": {"name": c.name, "arguments": _arguments(c)},
            }
            for c in message.tool_calls
        ],
    }
    return {"role": message.role, "content": message.content} | {
        k: v for k, v in extras.items() if v
    }


def _arguments(call: MessageToolCall) -> Json:
    """As much of them as can be read. A call that was cut off must not end the whole chat."""
    text = replace_lone_surrogate_escapes(call.arguments.encode())
    with suppress(ValueError):
        if isinstance(arguments := from_json(text, allow_partial="trailing-strings"), dict):
            return arguments
    return {}


def _tool_json(tool: Tool) -> Json:
    return {"type": "function", "function": tool.model_dump(exclude_none=True)}
