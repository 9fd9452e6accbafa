"""Takes an answer apart as it comes: reasoning, then text, then tool calls."""

import json
import uuid
from dataclasses import dataclass, field

from moeray.results import ToolCall
from moeray.text.chat.tool_calls import ToolCallFormat, Tools
from moeray.text.detokenizer import first_possible


@dataclass(frozen=True)
class ReasoningMarkers:
    """How a model marks its reasoning."""

    opening: str
    closing: str
    answer_opening: str = ""  # what opens an answer without reasoning


@dataclass
class ParsedDelta:
    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)


class OutputParser:
    """Calls come whole, at the end. Text is held only while it could be part of a marker."""

    def __init__(
        self,
        reasoning_markers: ReasoningMarkers | None = None,
        opened: bool = False,
        format: ToolCallFormat | None = None,
        tools: Tools | None = None,
        max_tool_calls: int | None = None,
    ) -> None:
        """With `opened`, the prompt has begun the reasoning."""
        self._reasoning_markers, self._format = reasoning_markers, format
        self._tools, self._max_tool_calls = tools or {}, max_tool_calls
        self._phase = "reasoning" if opened else "opening" if reasoning_markers else "answer"
        self._after_marker = opened
        self._held = ""

    def push(self, text: str, last: bool) -> ParsedDelta:
        self._held += text
        parts = ParsedDelta()
        if self._reasoning_markers and self._phase == "opening":
            self._open(self._reasoning_markers, last)
        if self._reasoning_markers and self._phase == "reasoning":
            parts.reasoning, closed = self._take_until((self._reasoning_markers.closing,), last)
            if closed:
                self._pass(self._reasoning_markers.closing, "answer")
        if self._phase == "answer":
            if self._format and not self._format.openings:
                self._phase = "calls"
            else:
                parts.text, opened = self._take_until(
                    self._format.openings if self._format else (), last
                )
                self._phase = "calls" if opened else "answer"
        if self._format and self._phase == "calls" and last:
            rest, calls = self._format.split(self._held, self._tools)
            parts.text += rest
            for name, arguments in calls[: self._max_tool_calls]:
                text = json.dumps(arguments, ensure_ascii=False)
                parts.tool_calls.append(ToolCall(f"call_{uuid.uuid4().hex[:24]}", name, text))
        return parts

    def _open(self, reasoning_markers: ReasoningMarkers, last: bool) -> None:
        start = self._held.lstrip()
        if start.startswith(reasoning_markers.opening):
            self._pass(reasoning_markers.opening, "reasoning")
        elif reasoning_markers.answer_opening and start.startswith(
            reasoning_markers.answer_opening
        ):
            self._pass(reasoning_markers.answer_opening, "answer")
        elif last or not any(
            marker.startswith(start)
            for marker in (reasoning_markers.opening, reasoning_markers.answer_opening)
        ):
            self._phase = "answer"

    def _pass(self, marker: str, phase: str) -> None:
        self._held, self._phase, self._after_marker = self._held.partition(marker)[2], phase, True

    def _take_until(self, markers: tuple[str, ...], last: bool) -> tuple[str, bool]:
        """The certain text, and whether a marker follows. Line breaks beside one belong to it."""
        held = self._held.lstrip("\n") if self._after_marker else self._held
        self._after_marker &= not held
        found = [index for marker in markers if (index := held.find(marker)) >= 0]
        end = len(held)
        if found or (markers and not last):
            end = len(held[: min(found) if found else first_possible(held, markers)].rstrip("\n"))
        self._held = held[end:]
        return held[:end], bool(found)
