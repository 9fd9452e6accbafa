"""The formats in which models write tool calls, and their parsers."""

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
    """The way in which a family of models writes tool calls.

    `parse` takes what lies between an opening and the closing, and returns the calls and any text
    after them. It raises ValueError if there are none. The model writes the first of the openings.
    """

    openings: tuple[str, ...]
    closing: str
    parse: Callable[[str, Tools], tuple[Calls, str]]
    is_list: bool = False  # one opening is followed by a JSON list of all the calls

    def split(self, text: str, tools: Tools) -> tuple[str, Calls]:
        """Returns `text` without its calls, and the calls. What is not a known call stays text."""
        calls: Calls = []

        def extract(block: re.Match[str]) -> str:
            with suppress(RecursionError, ValueError):
                found, after = self.parse(block[1], tools)
                if found and all(name in tools for name, _ in found):
                    calls.extend(found)
                    return after.rstrip()
            return block[0]

        opening = "|".join(map(re.escape, self.openings)) or r"\A"
        closing = rf"{re.escape(self.closing)}|\Z" if self.closing else r"\Z"
        rest = re.sub(rf"\s*(?:{opening})(.*?)(?:{closing})", extract, text, flags=re.DOTALL)
        if calls:
            rest = rest.rstrip()
        return rest, calls


def write_calls(calls: Calls) -> str:
    listed = [{"name": name, "arguments": arguments} for name, arguments in calls]
    return json.dumps(listed, ensure_ascii=False)


def _parse_json(text: str, tools: Tools) -> tuple[Calls, str]:
    text = text.lstrip()
    _, end = json.JSONDecoder().raw_decode(text)  # only to find where the value ends
    content = from_json(text[:end], allow_inf_nan=False)
    if not isinstance(content, list):
        content = [content]
    calls: Calls = []
    for call in content:
        match call:
            case {"name": str(name)} if isinstance(arguments := call.get("arguments", {}), dict):
                calls.append((name, arguments))
            case _:
                raise ValueError
    return calls, text[end:]


def _parse_xml(padding: str, text: str, tools: Tools) -> tuple[Calls, str]:
    """Parses `<function=NAME><parameter=KEY>VALUE</parameter>...`, with `padding` around VALUE."""
    function = re.fullmatch(r"\s*<function=([^>]+)>(.*)</function>\s*", text, re.DOTALL)
    if not function:
        raise ValueError
    name, body = function.groups()
    if name not in tools:
        raise ValueError
    root = tools[name].parameters or {}
    arguments = {}
    properties = root.get("properties")
    for key, value in re.findall(r"<parameter=([^>]+)>(.*?)</parameter>", body, re.DOTALL):
        schema = properties.get(key) if isinstance(properties, dict) else None
        unpadded = value.removeprefix(padding).removesuffix(padding)
        arguments[key] = _parse_value(unpadded, _schema_types(schema, root))
    return [(name, arguments)], ""


def _parse_value(text: str, types: list[Any]) -> Any:
    """Parses a parameter. Strings have no quotes, so only the schema can tell "5" from 5."""
    with suppress(ValueError):
        value = from_json(_PYTHON_CONSTANTS.get(text.strip(), text), allow_inf_nan=False)
        if "string" not in types or (value is None and "null" in types):
            return value
    return text


def _schema_types(schema: Any, root: dict[str, Any]) -> list[Any]:
    """Returns the JSON types that `schema` names."""
    match schema:
        case {"type": types}:
            return types if isinstance(types, list) else [types]
        case {"anyOf": list(options)} | {"oneOf": list(options)} | {"allOf": list(options)}:
            return [kind for option in options for kind in _schema_types(option, root)]
        case {"enum": [str(), *_]} | {"const": str()}:
            return ["string"]
        case {"$ref": str(path)} if root:
            with suppress(LookupError, TypeError):  # only one is followed, so that none can loop
                return _schema_types(reduce(getitem, path.split("/")[1:], root), {})
    return []


PLAIN_LIST = ToolCallFormat((), "", _parse_json, is_list=True)  # a required call, for every model
GRANITE_3_0 = ToolCallFormat(
    ("<|tool_call|>", "<tool_call>"), "</tool_call>", _parse_json, is_list=True
)
# Its template asks for the special token, but the model spells out the other.
GRANITE_3_1 = replace(GRANITE_3_0, openings=("<tool_call>", "<|tool_call|>"))
HERMES = ToolCallFormat(("<tool_call>",), "</tool_call>", _parse_json)
XML = ToolCallFormat(("<tool_call>",), "</tool_call>", partial(_parse_xml, ""))
PADDED_XML = ToolCallFormat(("<tool_call>",), "</tool_call>", partial(_parse_xml, "\n"))
