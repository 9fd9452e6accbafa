"""Writes what an answer must look like as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llguidance import regex_to_lark

from moeray.grammar.schemas import Schema, enforceable

# With free whitespace a model can go on adding it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class ToolCallGrammar:
    """Tool calls: one of `openings`, if there are any, and then a JSON list of calls."""

    arguments: Mapping[str, Schema]  # by the tool's name; empty if any text may follow
    many: bool
    openings: Sequence[str] = ()


@dataclass(frozen=True)
class Grammar:
    """The answers that a request allows. An answer has to fit one of the parts that are given."""

    json_schema: Schema | None = None
    regex: str | None = None
    choices: Sequence[str] = field(default_factory=list)
    calls: ToolCallGrammar | None = None

    def to_lark(self) -> str:
        rules = {}
        if self.json_schema is not None:
            rules["json"] = _json(self.json_schema)
        if self.regex is not None:
            rules["regex"] = f"/{regex_to_lark(self.regex, 'dw')}/"
        if self.choices:
            rules["CHOICE"] = " | ".join(map(_literal, self.choices))
        if self.calls:
            rules["calls"] = _calls(self.calls)
        lines = (f"{name}: {rule}" for name, rule in rules.items())
        return "\n".join([f"start: {' | '.join(rules)}", *lines])


def _calls(calls: ToolCallGrammar) -> str:
    opening = f"({' | '.join(map(_literal, calls.openings))})" if calls.openings else ""
    if not calls.arguments:
        return f"{opening} /(?s:.*)/"
    more = '(", " call)*' if calls.many else ""
    each = "\n| ".join(_call(name, schema) for name, schema in calls.arguments.items())
    return f'{opening} "[" call {more} "]"\ncall: {each}'


def _call(name: str, schema: Schema) -> str:
    """Each tool's schema is compiled on its own, so that its references still hold."""
    start = f'{{"name": {_literal(name)}, "arguments": '
    return f'{_literal(start)} {_json({"type": "object"} | schema)} "}}"'


def _json(schema: Schema) -> str:
    return f"%json {json.dumps(enforceable(schema) | {'x-guidance': _JSON_STYLE})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
