"""Costly grammars and broken uploads, beside a stream."""

import json
import random
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import psutil
import pytest

from tests.support.chaos import undisturbed_traffic
from tests.support.grammars import ENDLESS_REGEX, chain_of_references
from tests.support.requests import REQUESTS
from tests.support.served import is_alive, wait_until

pytestmark = pytest.mark.slow

MIB = 1 << 20


def random_regex(draw, depth=4):
    if not depth:
        return draw.choice(["a", ".", r"\w", "[^b]", "(", r"\pL", "(?=a)", ""])
    inner, other = random_regex(draw, depth - 1), random_regex(draw, draw.randrange(depth))
    repeat = draw.choice(["*", "+", "?", "{1000}", "{2,900}"])
    return draw.choice([f"({inner}){repeat}", f"({inner}|{other})", inner + other])


def random_schema(draw, depth=4):
    if not depth:
        patterned = {"type": "string", "pattern": random_regex(draw)}
        return draw.choice(
            [{}, {"$ref": "#"}, {"type": "integer", "multipleOf": 999_983}, patterned]
        )
    parts = [random_schema(draw, depth - 1) for _ in range(3)]
    return draw.choice(
        [
            {draw.choice(["allOf", "anyOf", "oneOf"]): parts},
            {"type": "array", "items": parts[0], "minItems": draw.choice([1, 10**4, 10**9])},
            {
                "type": "object",
                "properties": dict(zip("abc", parts, strict=True)),
                "required": ["a"],
            },
            {"type": "object", "propertyNames": parts[0], "additionalProperties": parts[1]},
        ]
    )


def random_format(draw):
    tool = {"function": {"name": "f", "parameters": random_schema(draw)}}
    return draw.choice(
        [
            {"guided_regex": random_regex(draw)},
            {"guided_json": random_schema(draw)},
            {"tools": [tool], "tool_choice": "required"},
        ]
    )


def ask(server, format):
    body = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 6, "n": 2} | format
    response = server.http.post("/v1/chat/completions", json=body)
    assert response.status_code in (200, 400), response.text
    return response.status_code


def upload(server, body, promised):
    """Send a body, or the start of one, and leave without waiting for the answer."""
    url = urlsplit(server.url)
    head = f"POST /v1/completions HTTP/1.1\r\nhost: localhost\r\ncontent-length: {promised}\r\n\r\n"
    with socket.create_connection((url.hostname, url.port)) as connection, suppress(OSError):
        connection.sendall(head.encode() + body)


def random_upload(server, draw):
    body = json.dumps({"prompt": draw.choice(["a", " ", "word "]) * 1_600_000}).encode()
    body = body.ljust(draw.choice([8 * MIB - 1, 8 * MIB - 1, 9 * MIB]))
    upload(server, body[: draw.choice([None, -1, -1, 4 * MIB])], promised=len(body))


def attack(server, seed):
    draw = random.Random(seed)
    formats = [{"guided_json": chain_of_references(1000)}, {"guided_regex": ENDLESS_REGEX}]
    formats += [random_format(draw) for _ in range(20)]
    with ThreadPoolExecutor(3) as threads:
        statuses = threads.map(lambda format: ask(server, format), formats)
        for _ in range(30):
            random_upload(server, draw)
        return set(statuses)


def test_the_router_lives_the_stream_keeps_its_bits_and_memory_returns(server):
    def footprint():
        processes = list(filter(is_alive, router.children(recursive=True)))
        with suppress(psutil.NoSuchProcess):
            return len(processes), sum(p.memory_full_info().uss for p in (router, *processes))
        return footprint()

    def has_returned():
        processes, memory = footprint()
        return processes == 1 and memory < before + 32 * MIB  # of the 600 that were uploaded

    router = psutil.Process(server.client.status().routers[0].pid)
    with undisturbed_traffic(server, REQUESTS[:1]):
        assert ask(server, {"guided_regex": "a"}) == 200  # which starts the workers' parent
        _, before = footprint()
        for seed in range(3):
            assert attack(server, seed) == {200, 400}
    wait_until(has_returned, 60)
    assert server.client.status().routers[0].pid == router.pid
    assert "Traceback" not in server.log()
