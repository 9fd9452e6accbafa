"""The ways in which models write tool calls."""

import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial, reduce
from operator import getitem
from typing import Any

from pydantic_core import from_json

from moeray.text.request import Tool

Tools = Mapping[str, Tool]
Calls = list[tuple[str, dict[str, Any]]]  # names and arguments

_PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True)
class ToolCallFormat:
    """`read` takes what lies between the markers, and gives the calls and any text after them.

    It raises ValueError if there are none. The first opening is the one that the model writes.
    """

    openings: tuple[str, ...]
    closing: str
    read: Callable[[str, Tools], tuple[Calls, str]]
    is_list: bool = False  # one opening is followed by a JSON list of all the calls

    def split(self, text: str, tools: Tools) -> tuple[str, Calls]:
        """The calls in `text`, and the rest. What cannot be read as a known call stays text."""
        calls: Calls = []

        def take(block: re.Match[str]) -> str:
            with suppress(RecursionError, ValueError):
                found, after = self.read(block[1], tools)
                if found and all(name in tools for name, _ in found):
                    calls.extend(found)
                    return after.rstrip()
            return block[0]

        opening = "|".join(map(re.escape, self.openings)) or r"\A"
        closing = rf"{re.escape(self.closing)}|\Z" if self.closing else r"\Z"
        rest = re.sub(rf"\s*(?:{opening})(.*?)(?:{closing})", take, text, flags=re.DOTALL)
        return rest.rstrip() if calls else rest, calls


def write_calls(calls: Calls) -> str:
    listed = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return json.dumps(listed, ensure_ascii=False)


def _read_json(text: str, tools: Tools) -> tuple[Calls, str]:
    _, end = json.JSONDecoder().raw_decode(text := text.lstrip())
    content, calls = from_json(text[:end], allow_inf_nan=False), []
    for call in content if isinstance(content, list) else [content]:
        match call:
            case {"name": str(name)} if isinstance(arguments := call.get("arguments", {}), dict):
                calls.append((name, arguments))
            case _:
                raise ValueError
    return calls, text[end:]


def _read_xml(padding: str, text: str, tools: Tools) -> tuple[Calls, str]:
    if not (function := re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", text, re.DOTALL)):
        raise ValueError
    name, arguments = function[1], {}
    root = (tools[name].parameters if name in tools else None) or {}
    properties = root.get("properties")
    for key, value in re.findall(r"<parameter=([^>]+)>(.*?)</parameter>", function[2], re.DOTALL):
        schema = properties.get(key) if isinstance(properties, dict) else None
        arguments[key] = _typed(
            value.removeprefix(padding).removesuffix(padding), _types(schema, root)
        )
    return [(name, arguments)], ""


def _typed(text: str, kinds: list[Any]) -> Any:
    """Strings come without quotes, so only the schema can tell the string 5 from the number."""
    with suppress(ValueError):
        value = from_json(_PYTHON_CONSTANTS.get(text.strip(), text), allow_inf_nan=False)
        if "string" not in kinds or (value is None and "null" in kinds):
            return value
    return text


def _types(schema: Any, root: dict[str, Any]) -> list[Any]:
    match schema:
        case {"type": kinds}:
            return kinds if isinstance(kinds, list) else [kinds]
        case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
            return [kind for option in options for kind in _types(option, root)]
        case {"enum": [str(), *_]} | {"const": str()}:
            return ["string"]
        case {"$ref": str(path)} if root:
            with suppress(LookupError, TypeError):  # only one is followed, so that none can loop
                return _types(reduce(getitem, path.split("/")[1:], root), {})
    return []


PLAIN_LIST = ToolCallFormat((), "", _read_json, is_list=True)  # a required call, for every model
GRANITE_3_0 = ToolCallFormat(
    ("<|tool_call|>", "<tool_call>"), "</tool_call>", _read_json, is_list=True
)
# Its template asks for the special token, but the model spells out the other.
GRANITE_3_1 = replace(GRANITE_3_0, openings=("<tool_call>", "<|tool_call|>"))
HERMES = ToolCallFormat(("<tool_call>",), "</tool_call>", _read_json)
XML = ToolCallFormat(("<tool_call>",), "</tool_call>", partial(_read_xml, ""))
PADDED_XML = ToolCallFormat(("<tool_call>",), "</tool_call>", partial(_read_xml, "\n"))
