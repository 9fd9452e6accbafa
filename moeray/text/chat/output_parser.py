"""Splits an answer, as it streams, into reasoning, text and tool calls."""

import json
import uuid
from dataclasses import dataclass, field
from typing import Literal

from moeray.results import ToolCall
from moeray.text.chat.tool_calls import ToolCallFormat, Tools
from moeray.text.detokenizer import partial_marker_start

# In the order in which they come. In "start" it is not yet known whether the model will reason.
_Phase = Literal["start", "reasoning", "answer", "tool_calls"]


@dataclass(frozen=True)
class ReasoningMarkers:
    """The strings with which a model marks its reasoning."""

    opening: str
    closing: str
    answer_opening: str = ""  # what opens an answer without reasoning


@dataclass
class ParsedDelta:
    """The text, reasoning and tool calls that one `push` has made certain."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class OutputParser:
    """The parser of one answer's reasoning and tool calls.

    It holds text back only while that could be part of a marker. Tool calls come whole, at the end.
    """

    def __init__(
        self,
        reasoning_markers: ReasoningMarkers | None = None,
        starts_in_reasoning: bool = False,
        format: ToolCallFormat | None = None,
        tools: Tools | None = None,
        max_tool_calls: int | None = None,
    ) -> None:
        self._markers = reasoning_markers
        self._format = format
        self._tools = tools or {}
        self._max_tool_calls = max_tool_calls
        self._phase: _Phase = "answer"
        if starts_in_reasoning:
            self._phase = "reasoning"
        elif reasoning_markers:
            self._phase = "start"
        self._after_marker = starts_in_reasoning
        self._held = ""

    def push(self, text: str, last: bool) -> ParsedDelta:
        """Takes the answer's next text. One push can pass through several phases."""
        self._held += text
        delta = ParsedDelta()
        if self._markers and self._phase == "start":
            self._parse_start(self._markers, last)
        if self._markers and self._phase == "reasoning":
            delta.reasoning, has_ended = self._take_until((self._markers.closing,), last)
            if has_ended:
                self._skip_marker(self._markers.closing, "answer")
        if self._phase == "answer":
            delta.text = self._parse_answer(last)
        if self._format and self._phase == "tool_calls" and last:
            rest, calls = self._format.split(self._held, self._tools)
            delta.text += rest
            for name, arguments in calls[: self._max_tool_calls]:
                call_id = f"call_{uuid.uuid4().hex[:24]}"
                encoded = json.dumps(arguments, ensure_ascii=False)
                delta.tool_calls.append(ToolCall(call_id, name, encoded))
        return delta

    def _parse_start(self, markers: ReasoningMarkers, last: bool) -> None:
        start = self._held.lstrip()
        may_be_marker = markers.opening.startswith(start) or markers.answer_opening.startswith(
            start
        )
        if start.startswith(markers.opening):
            self._skip_marker(markers.opening, "reasoning")
        elif markers.answer_opening and start.startswith(markers.answer_opening):
            self._skip_marker(markers.answer_opening, "answer")
        elif last or not may_be_marker:
            self._phase = "answer"

    def _parse_answer(self, last: bool) -> str:
        openings = self._format.openings if self._format else ()
        if self._format and not openings:  # the whole answer is a list of calls
            self._phase = "tool_calls"
            return ""
        text, has_call = self._take_until(openings, last)
        if has_call:
            self._phase = "tool_calls"
        return text

    def _skip_marker(self, marker: str, next_phase: _Phase) -> None:
        self._held = self._held.partition(marker)[2]
        self._phase = next_phase
        self._after_marker = True

    def _take_until(self, markers: tuple[str, ...], last: bool) -> tuple[str, bool]:
        """Returns the text that is certain, and whether one of `markers` follows it.

        Line breaks next to a marker belong to the marker.
        """
        held = self._held
        if self._after_marker:
            held = held.lstrip("\n")
            self._after_marker = held == ""
        found = [index for marker in markers if (index := held.find(marker)) >= 0]
        if found:
            text = held[: min(found)].rstrip("\n")
        elif markers and not last:
            text = held[: partial_marker_start(held, markers)].rstrip("\n")
        else:
            text = held
        self._held = held[len(text) :]
        return text, bool(found)
