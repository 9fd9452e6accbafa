"""A random model would say anything, so whatever shape its answers have is the grammar's doing."""

import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import psutil
import pytest
from pydantic import ValidationError

from moeray import InvalidRequest
from moeray.grammar.lark import Grammar
from moeray.grammar.matcher import Matcher
from tests.support.grammars import ENDLESS_REGEX, chain_of_references
from tests.support.local import bits, local_server
from tests.support.served import is_alive, wait_until

pytestmark = pytest.mark.slow

SCHEMA = {
    "$defs": {"size": {"enum": ["small", "très grand", 3]}},
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "age": {"type": "integer", "minimum": -5, "maximum": 120},
        "sizes": {"type": "array", "items": {"$ref": "#/$defs/size"}, "minItems": 1, "maxItems": 3},
        "note": {"anyOf": [{"type": "null"}, {"type": "string", "pattern": "^[a-c]{2}$"}]},
    },
    "required": ["name", "age", "sizes"],
    "additionalProperties": False,
}
TOOLS = [{"name": "add_person", "parameters": SCHEMA}, {"name": "leave"}]
ASK = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 1.5, "seed": 0}


@pytest.fixture(scope="module")
def server(folder):
    with local_server(folder) as server:
        yield server


def test_100_of_100_sampled_answers_fit_their_schema(server):
    answers = server.generate_many(**ASK, n=100, json_schema=SCHEMA)
    assert {answer.finish_reason for answer in answers} == {"stop"}
    assert len({answer.text for answer in answers}) > 90
    for answer in answers:
        jsonschema.validate(json.loads(answer.text), SCHEMA)


def test_regexes_and_choices_hold(server):
    regex, choices = r"\d{2}/(é|😀)+\\", ['a"b', "", "line\nbreak", "\\d"]
    assert all(re.fullmatch(regex, a.text) for a in server.generate_many(**ASK, n=20, regex=regex))
    assert {a.text for a in server.generate_many(**ASK, n=60, choices=choices)} == set(choices)


@pytest.mark.parametrize("named", [False, True])
def test_a_required_call_is_valid_on_a_model_that_knows_no_tools(server, named):
    choice = {"tool_name": "add_person"} if named else {"tool_choice": "required"}
    answers = server.generate_many(**ASK, n=12, tools=TOOLS, parallel_tool_calls=False, **choice)
    for answer in answers:
        (call,) = answer.tool_calls
        assert (answer.text, answer.finish_reason) == ("", "tool_calls")
        jsonschema.validate(
            json.loads(call.arguments), {"const": {}} if call.name == "leave" else SCHEMA
        )
    assert len({answer.tool_calls[0].name for answer in answers}) == 2 - named


def nested(depth):
    return {"items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"regex": "(a"}, "format cannot be used"),
        ({"regex": "(a{1000}){1000}{1000}|(?=a)"}, "format cannot be used"),
        ({"json_schema": {"type": "nothing"}}, "format cannot be used"),
        (
            {
                "json_schema": {
                    "type": "array",
                    "uniqueItems": True,
                    "x-guidance": {"lenient": True},
                }
            },
            "uniqueItems",
        ),
        ({"json_schema": {"$ref": "#/nowhere"}}, "format cannot be used"),
        ({"json_schema": nested(70)}, "nested more than 64"),
        ({"json_schema": {"title": "a" * 300_000}}, "larger than 256 KiB"),
        ({"regex": "a", "choices": ["a"]}, "only one of"),
        ({"regex": "a", "ignore_eos": True}, "ignore_eos"),
        ({"tools": TOOLS, "tool_name": "other"}, "not among the tools"),
        ({"regex": ENDLESS_REGEX, "n": 60}, "format cannot be used"),
    ],
    ids=range(11),
)
def test_a_bad_format_is_refused_and_harms_no_neighbour(server, fields, message):
    plain = ASK | {"max_tokens": 5, "logprobs": 0}
    refusal, neighbour = server.generate_all([ASK | fields, plain])
    assert isinstance(refusal, InvalidRequest | ValidationError)
    assert message in str(refusal)
    assert bits(neighbour) == bits(server.generate(**plain))


def test_a_long_chain_of_references_is_followed(server):
    answer = server.generate(**ASK, json_schema=chain_of_references(1000), max_tokens=12)
    assert answer.text == '{"a": {"a": '


def test_late_masks_hold_up_no_other_request_and_change_no_bit(server, monkeypatch):
    held = ASK | {"json_schema": SCHEMA, "logprobs": 1}
    plain = {"text": "a", "max_tokens": 30, "ignore_eos": True, "logprobs": 0}
    expected = [bits(server.generate(**request)) for request in (held, plain)]
    has_mask, released, asked = Matcher.has_mask, threading.Event(), []

    def late(matcher, answer, timeout=0.0):
        """An answer's masks come after `released`, and even then not at every try."""
        asked.append(answer)
        may_come = answer < 0 or (released.is_set() and len(asked) % 5 > 1)
        return may_come and has_mask(matcher, answer, timeout)

    monkeypatch.setattr(Matcher, "has_mask", late)
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(server.generate, **held)
        try:
            wait_until(lambda: 0 in asked, 120)
            neighbour = server.generate(**plain)
            assert not waiting.done()
        finally:
            released.set()
        assert [bits(waiting.result()), bits(neighbour)] == expected


def test_an_ordinary_grammar_does_not_queue_behind_slow_ones(server):
    slow_compiles = server.router.generation.input_processor.grammars._compiler._slow_compiles
    with ThreadPoolExecutor() as threads, slow_compiles, slow_compiles:
        slow = threads.submit(server.generate, **ASK, regex=ENDLESS_REGEX)
        assert server.generate(**ASK, choices=["x"]).text == "x"
        assert not slow.done()
    assert isinstance(slow.exception(), InvalidRequest)


def grammar_processes(server):
    """The workers' parent, and the workers."""
    parent = psutil.Process(
        server.router.generation.input_processor.grammars._compiler._parent[0].pid
    )
    return parent, list(filter(is_alive, parent.children()))


def test_workers_end_with_their_requests_and_their_parent_is_replaced(server):
    server.generate(**ASK, regex="a+", max_tokens=3)
    wait_until(lambda: not grammar_processes(server)[1])
    parent, _ = grammar_processes(server)
    parent.kill()
    wait_until(lambda: not is_alive(parent))
    assert server.generate(**ASK, regex="abc").text == "abc"


def test_a_worker_that_dies_fails_only_its_own_request(server):
    compiler = server.router.generation.input_processor.grammars._compiler
    wait_until(lambda: compiler._parent is None or not grammar_processes(server)[1])
    doomed = compiler.compile(Grammar(regex="ab"), threading.Event())
    (process,) = grammar_processes(server)[1]
    other = compiler.compile(Grammar(regex="ab"), threading.Event())
    process.kill()
    wait_until(lambda: not is_alive(process))
    for matcher in doomed, other:
        matcher.advance(0, *server.router.generation.input_processor.tokenizer.encode_marker("a"))
        assert matcher.has_mask(0, timeout=60)
    assert any(other.mask(0))
    with pytest.raises(InvalidRequest, match="too complex"):
        doomed.mask(0)
