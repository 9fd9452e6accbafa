"""What the API's features cost on Granite, and what one request can do to another's stream.

    python -m benchmarks.api_costs [PART ...]

The parts are formats, prefix, stalls and memory. The default is all.
"""

import json
import secrets
import socket
import threading
import time
from contextlib import suppress
from itertools import islice, pairwise
from pathlib import Path

import jsonschema

from benchmarks.reporting import chosen, spread
from moeray import InvalidRequest
from moeray.settings import DEFAULT_MODEL
from router_service.bench.workloads import prose_tokens
from tests.support.chaos import process_of
from tests.support.served import serving

PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string"},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "city": {"type": "string"},
        "role": {"enum": ["cook", "pilot", "teacher"]},
        "hobbies": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
    },
    "required": ["name", "age", "city", "role", "hobbies"],
    "additionalProperties": False,
}
ASK = [
    {"role": "system", "content": "Answer in JSON."},
    {"role": "user", "content": "Invent people."},
]
RULES = {
    "greedy": {"ignore_eos": True},
    "top-p": {"ignore_eos": True, "temperature": 1, "top_p": 0.95},
    "schema": {
        "temperature": 1,
        "top_p": 0.95,
        "json_schema": {"type": "array", "items": PERSON, "minItems": 3},
    },
}


def formats(server):
    client = server.client
    answers = client.generate_many([ASK], n=110, temperature=1, max_tokens=150, json_schema=PERSON)
    finished = [json.loads(answer.text) for answer in answers if answer.finish_reason == "stop"]
    valid = sum(map(jsonschema.Draft202012Validator(PERSON).is_valid, finished))
    print(f"{valid} valid of {len(finished)} that finished, of 110")
    # Different prompts, so that greedy answers do not all go to the same experts.
    prompts = [
        [ASK[0], {"role": "user", "content": f"Describe {n + 3} people of {1100 + 53 * n}."}]
        for n in range(16)
    ]
    for streams in 1, 16:
        rates = {name: [] for name in RULES}
        for _ in range(5):
            for name, rule in RULES.items():
                times = []
                for prompt in [prompts[:streams]] * 2:
                    start = time.perf_counter()
                    client.generate_many(prompt, max_tokens=41 if times else 1, **rule)
                    times.append(time.perf_counter() - start)
                rates[name].append(40 * streams / (times[1] - times[0]))
        print(streams, "streams, tokens/s:", {name: spread(runs) for name, runs in rates.items()})


def prefix(server):
    prose = prose_tokens(DEFAULT_MODEL)
    for _ in range(3):
        shared, times = list(islice(prose, 1024)), []
        for prompt in shared + list(islice(prose, 16)), shared + list(islice(prose, 16)), shared:
            start = time.perf_counter()
            server.client.generate(prompt, max_tokens=1)
            times.append(1e3 * (time.perf_counter() - start))
        cold, some, none = map(round, times)
        print(f"First token, ms: cold {cold}, with 16 new tokens {some}, with none {none}")


def stalls(server):
    def huge_text():
        assert server.http.post("/v1/completions", content=text).status_code == 400

    def huge_list():
        assert server.http.post("/v1/completions", content=ids).status_code == 400

    def huge_grammar():
        with suppress(InvalidRequest):
            server.client.generate("a", max_tokens=0, json_schema=schema)

    def deaf_client():
        body = json.dumps({"prompt": "a", "max_tokens": 150, "logprobs": 20, "stream": True})
        with socket.socket() as deaf:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1)
            deaf.connect((server.http.base_url.host, server.http.base_url.port))
            head = (
                f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
            )
            deaf.sendall(f"{head}\r\n\r\n{body}".encode())
            time.sleep(4)

    text = json.dumps({"prompt": "some words " * 750_000})
    ids = json.dumps({"prompt": [1234] * 500_000})
    schema = {
        "properties": {
            secrets.token_hex(4): {"type": "integer", "minimum": n, "maximum": 7919 * n}
            for n in range(3000)
        }
    }
    for trouble in lambda: time.sleep(3), huge_text, huge_list, huge_grammar, deaf_client:
        stream, times = server.client.stream("Once", ignore_eos=True), []
        next(stream)
        (thread := threading.Thread(target=trouble)).start()
        while thread.is_alive() or len(times) < 3:
            times.append(time.perf_counter())
            next(stream)
        stream.close()
        gap = max(b - a for a, b in pairwise([*times, time.perf_counter()]))
        print(
            f"{trouble.__name__}: took {times[-1] - times[0]:.1f} s, longest gap {1e3 * gap:.0f} ms"
        )


def memory(_):
    with serving(DEFAULT_MODEL, "--no-prefix-cache") as server:
        router, prose = process_of(server, "ServeReplica"), prose_tokens(DEFAULT_MODEL)
        for tokens in 512, 2048, 4096, 8192:
            server.client.generate(list(islice(prose, tokens)), max_tokens=1)
            status = Path(f"/proc/{router.pid}/status").read_text()
            peak = int(status.partition("VmHWM:")[2].split()[0]) >> 10
            print(
                f"{tokens} tokens: router at {router.memory_info().rss >> 20} MiB, peak {peak} MiB"
            )


if __name__ == "__main__":
    parts = chosen(formats, prefix, stalls, memory)
    with serving(DEFAULT_MODEL) as running:
        for part in parts:
            part(running)
