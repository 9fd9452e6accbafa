"""Writes what an answer must look like as a grammar, in llguidance's dialect of Lark."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from llguidance import regex_to_lark

from moeray.grammar.schemas import Schema, rewrite_schema

# With free whitespace a model can go on adding it for ever.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


@dataclass(frozen=True)
class ToolCallGrammar:
    """The grammar of tool calls: one of `openings`, if there are any, and then a JSON list."""

    arguments: Mapping[str, Schema]  # by the tool's name; empty if any text may follow
    parallel: bool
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
            rules["json"] = _json_rule(self.json_schema)
        if self.regex is not None:
            rules["regex"] = f"/{regex_to_lark(self.regex, 'dw')}/"
        if self.choices:
            rules["CHOICE"] = " | ".join(map(_literal, self.choices))
        if self.calls:
            rules["calls"] = _tool_calls_rule(self.calls)
        lines = (f"{name}: {rule}" for name, rule in rules.items())
        return "\n".join([f"start: {' | '.join(rules)}", *lines])


def _tool_calls_rule(calls: ToolCallGrammar) -> str:
    opening = f"({' | '.join(map(_literal, calls.openings))})" if calls.openings else ""
    if not calls.arguments:
        return f"{opening} /(?s:.*)/"
    more = '(", " call)*' if calls.parallel else ""
    alternatives = "\n| ".join(
        _tool_call_rule(name, schema) for name, schema in calls.arguments.items()
    )
    return f'{opening} "[" call {more} "]"\ncall: {alternatives}'


def _tool_call_rule(name: str, schema: Schema) -> str:
    """Returns one tool's rule. Its schema is compiled alone, so that its references still hold."""
    start = f'{{"name": {_literal(name)}, "arguments": '
    return f'{_literal(start)} {_json_rule({"type": "object"} | schema)} "}}"'


def _json_rule(schema: Schema) -> str:
    return f"%json {json.dumps(rewrite_schema(schema) | {'x-guidance': _JSON_STYLE})}"


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
