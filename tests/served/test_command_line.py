import importlib.metadata
import json
import os
import re

import psutil
import pytest

from router_service.cli.terminal import printable
from tests.support.served import moeray

pytestmark = pytest.mark.slow


def test_status_lists_the_actors(server):
    actors = json.loads(moeray("status", "--server", server.address, "--json").stdout)["actors"]
    described = [(actor["id"], actor["node"], actor["device"], actor["state"]) for actor in actors]
    assert described == [(number, "127.0.0.1", "cpu", "ready") for number in range(2)]
    table = moeray("status", "--server", server.address).stdout
    for actor in actors:
        assert "ExpertActor" in psutil.Process(actor["pid"]).cmdline()[0]
        assert str(actor["pid"]) in table


def test_generate_prints_the_answer_alone_and_the_load_beside_it(server):
    result = moeray("generate", "Hi", "--server", server.address, "--max-tokens", 9)
    answer = server.client.generate([{"role": "user", "content": "Hi"}], max_tokens=9)
    assert result.stdout == answer.text.replace("\r", "\n") + "\n"
    assert "Tokens per expert" in result.stderr


def test_a_batch_keeps_its_order_and_survives_bad_lines(server, tmp_path):
    turns = [{"role": "user", "content": "b"}]
    lines = [
        '"a"',
        "{",
        "",
        json.dumps({"messages": turns, "id": 7, "max_tokens": 2}),
        '{"prompt": "a", "top_p": 5}',
    ]
    (tmp_path / "in").write_bytes(
        "\r\n".join(lines + ['"a"'] * 40).encode("utf-8-sig") + b'\n"\xff"'
    )
    result = moeray(
        "generate", "--input", tmp_path / "in", "--server", server.address, "--max-tokens", 9
    )
    results = [json.loads(line) for line in result.stdout.splitlines()]
    assert [each["line"] for each in results] == [1, 2, *range(4, 47)]
    assert [each["line"] for each in results if "error" in each] == [2, 5, 46]
    assert (results[2]["id"], results[2]["text"]) == (
        7,
        server.client.generate(turns, max_tokens=2).text,
    )
    assert result.returncode == 1
    for message in (
        "Line 2: It is not valid JSON",
        "Line 5: top_p",
        "Line 46: It is not UTF-8",
        "45/45",
    ):
        assert message in result.stderr


def test_chat_remembers_its_turns_until_it_is_reset(server):
    before = server.client.load().prompt_tokens
    result = moeray(
        "chat", "--server", server.address, "--max-tokens", 1, input="a\n\nb\n/reset\na\n"
    )
    turns = [{"role": "user", "content": "a"}]
    read, first = (
        server.client.load().prompt_tokens - before,
        server.client.generate(turns, max_tokens=1),
    )
    second = server.client.generate(
        [*turns, first.message, {"role": "user", "content": "b"}], max_tokens=1
    )
    assert result.stdout == f"{first.text}\n{second.text}\n{first.text}\n"
    assert read == 2 * first.prompt_tokens + second.prompt_tokens


def test_control_characters_are_shown_and_not_obeyed():
    assert printable("a\x1b[2J\r\x9b\tb\n") == "a\\x1b[2J\\x0d\\x9b\tb\n"


def test_bench_measures_both_protocols(server):
    before = server.metrics()["moeray_generation_tokens_total",]
    result = moeray("bench", server.url, server.address, "--rounds", 1, "--json")
    for address in server.url, server.address:
        figures = json.loads(result.stdout)[address]
        assert list(figures) == ["single", "concurrent", "prefill"]
        assert all(rate > 0 for (rate,) in figures.values())
    generated = server.metrics()["moeray_generation_tokens_total",] - before
    assert generated == 2 * (4 * 8 + 64 + 16 * 64 + 1)


def test_a_batch_from_standard_input_passes_its_columns_on(server):
    line = json.dumps({"prompt": "a", "n": 2, "regex": "b", "gold": 1, "text": "mine"})
    result = moeray("generate", "--input", "-", "--server", server.address, input=line)
    answers = [json.loads(line) for line in result.stdout.splitlines()]
    assert [(a["index"], a["text"], a["gold"], a["input_text"]) for a in answers] == [
        (index, "b", 1, "mine") for index in range(2)
    ]
    assert result.stderr.count("'gold' is not an option") == 1


def test_the_http_port_is_told_from_the_grpc_port(server):
    for address in server.url, server.url.removeprefix("http://"):
        message = moeray("status", "--server", address).stderr
        assert re.search("HTTP (address|port)|speaks HTTP", message)
        assert message.endswith("gRPC port as HOST:PORT, which by default is 127.0.0.1:9000.\n")


def test_the_version():
    assert moeray("--version").stdout == f"moeray {importlib.metadata.version('moeray')}\n"


def test_an_idle_top_shows_the_load_so_far_and_a_pipe_gets_whole_rows(server):
    server.client.generate("a", max_tokens=2)
    narrow = os.environ | {"COLUMNS": "30"}
    view = moeray("top", "--server", server.address, "--once", "--interval", 0.1, env=narrow).stdout
    assert "Idle now. Tokens per expert since the start" in view
    table = moeray("status", "--server", server.address, env=narrow).stdout
    for actor in server.client.status().actors:
        row = rf"{actor.pid} +127.0.0.1 +cpu +ready +shared-memory +{actor.experts} +{actor.rows:,}"
        assert re.search(row, view)
        assert re.search(row, table)
