"""Whatever is sent, the answer is never a 500 or INTERNAL."""

import asyncio
import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeray import InvalidRequest
from moeray.client.options import Options
from router_service.api.openai.chat import ChatBody
from router_service.api.openai.completions import CompletionBody
from tests.support.crowd import crowd
from tests.support.served import wait_until

pytestmark = pytest.mark.slow

WORDS = st.sampled_from(
    [
        *("role", "content", "user", "tool", "type", "text", "function", "name", "arguments", "{}"),
        *("parameters", "properties", "$ref", "#", "enum", "object", "json_schema", "schema"),
        *("json_object", "json", "regex", "choice", "required", "none", "tool_calls", "1", ""),
    ]
) | st.text(max_size=4)
NUMBERS = st.integers(-2, 3) | st.integers() | st.floats() | st.floats(0, 1)
VALUES = st.recursive(
    st.none() | st.booleans() | NUMBERS | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
FUNCTIONS = st.fixed_dictionaries(
    {"name": WORDS}, optional={"parameters": VALUES, "arguments": WORDS}
)
WRAPPED = st.lists(st.fixed_dictionaries({"function": FUNCTIONS}), max_size=2)
MESSAGES = st.lists(
    st.fixed_dictionaries({"role": WORDS}, optional={"content": WORDS, "tool_calls": WRAPPED}),
    max_size=3,
)


def changes(names):
    endless = {"max_tokens", "max_completion_tokens"}
    values = NUMBERS | VALUES | WRAPPED | MESSAGES
    return st.dictionaries(st.sampled_from(sorted(set(names) - endless)), values, max_size=2)


CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2}
TOOL = {"tools": [{"function": {"name": "a"}}], "tool_choice": "required"}


@pytest.mark.parametrize(
    ("path", "body", "names"),
    [
        ("/v1/completions", {"prompt": "a", "max_tokens": 2}, CompletionBody.model_fields),
        ("/v1/chat/completions", CHAT, ChatBody.model_fields),
        ("/v1/chat/completions", CHAT | TOOL, [*TOOL, "messages", "chat_template_kwargs"]),
        ("/tokenize", CHAT, ["prompt", "messages", "tools", "add_special_tokens"]),
        ("/detokenize", {}, ["tokens"]),
    ],
    ids=["completions", "chat", "tools", "tokenize", "detokenize"],
)
@settings(max_examples=150)
@given(data=st.data())
def test_over_http(server, path, body, names, data):
    response = server.http.post(path, content=json.dumps(body | data.draw(changes(names))))
    assert response.status_code in (200, 400, 404), response.text
    assert '"server_error"' not in response.text


@settings(max_examples=400)
@given(prompt=st.just(CHAT["messages"]) | WORDS | VALUES, options=changes(Options.__annotations__))
def test_over_grpc(server, prompt, options):
    with suppress(InvalidRequest):
        assert server.client.generate_many([prompt], max_tokens=2, **options)


def test_a_crowd_gets_answers_or_refusals_and_leaves_nothing(server):
    outcomes = asyncio.run(crowd(server, clients=256, seconds=3))
    assert outcomes.keys() == {"answered", "cancelled", "refused"}
    wait_until(lambda: server.client.status().kv_cache_usage == 0, seconds=2)
    assert len(server.client.generate_many(["a"], n=18, max_tokens=1)) == 18
