import io
import json
from pathlib import Path

import pytest

from moeray import InvalidRequest
from router_service.cli.batch import read_lines
from router_service.cli.batch_lines import Line


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\r\n", "\r"])
def test_a_file_saved_on_another_system_reads_like_a_clean_one(tmp_path, encoding, newline):
    (path := tmp_path / "in.jsonl").write_text('"é\u2028"\n\n"b"\n', encoding, newline=newline)
    assert read_lines(path) == {1: '"é\u2028"', 3: '"b"'}


def test_a_missing_or_empty_file_is_named(tmp_path):
    with pytest.raises(InvalidRequest, match=r"Cannot read .*No such file"):
        read_lines(tmp_path / "in.jsonl")
    (tmp_path / "in.jsonl").write_text("\n")
    with pytest.raises(InvalidRequest, match="has no prompts"):
        read_lines(tmp_path / "in.jsonl")


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_refused_whole(tmp_path, indent):
    (path := tmp_path / "in.json").write_text(json.dumps(["a", "b"], indent=indent))
    with pytest.raises(InvalidRequest, match="is one JSON array"):
        read_lines(path)
    path.write_text('["a"]\n"b"\n')  # only its first line is wrong
    assert read_lines(path) == {1: '["a"]', 2: '"b"'}


def test_a_dash_is_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b'"a"\n')))
    assert read_lines(Path("-")) == {1: '"a"'}


def read(content, chat=True):
    line = Line.parse(json.dumps(content))
    (prompt, *more), options = line.request(chat, {"max_tokens": 7, "seed": None})
    assert not more
    if isinstance(prompt, list) and isinstance(prompt[0], dict):
        prompt = [(turn["role"], turn["content"], *turn.get("tool_calls", ())) for turn in prompt]
    return prompt, options, line.columns


HI = [("user", "Hi")]
CALL = {"id": "1", "name": "f", "arguments": "{}"}


@pytest.mark.parametrize(
    ("content", "prompt", "options", "columns"),
    [
        ({"prompt": "Hi", "max_tokens": None, "messages": None}, HI, {"max_tokens": 7}, {}),
        ({"prompt": "Hi", "max_tokens": 3.0, "top_k": 2.0}, HI, {"max_tokens": 3, "top_k": 2}, {}),
        ({"prompt": ["Hi"]}, HI, {}, {}),
        ({"prompt": [4, 5], "logprobs": 2}, [4, 5], {"max_tokens": 7, "logprobs": 2}, {}),
        ({"prompt": "Hi", "logprobs": 0, "regex": "a"}, HI, {"logprobs": 0, "regex": "a"}, {}),
        ({"prompt": "Hi", "logprobs": True, "top_logprobs": 1}, HI, {"logprobs": 1}, {}),
        ({"prompt": "Hi\ud83d"}, [("user", "Hi\ufffd")], {}, {}),
        ({"prompt": "Hi", "gold": None, "task": "sum"}, HI, {}, {"gold": None, "task": "sum"}),
        ({"messages": [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]}, HI, {}, {}),
        (
            {"prompt": "Hi", "response_format": {"type": "json_object"}},
            *(HI, {"json_schema": {"type": "object"}}, {}),
        ),
        (
            {"prompt": [{"role": "assistant", "tool_calls": [CALL]}], "tools": [{"name": "f"}]},
            *([("assistant", "", CALL)], {"tools": [{"name": "f"}]}, {}),
        ),
        (
            {
                "custom_id": "a",
                "method": "POST",
                "url": "/v1/completions",
                "body": {"model": "any", "prompt": "Hi", "max_completion_tokens": 2},
            },
            *("Hi", {"max_tokens": 2}, {"custom_id": "a", "model": "any"}),
        ),
    ],
)
def test_a_line_reads_as_the_http_api_or_the_client_would(content, prompt, options, columns):
    actual_prompt, actual_options, actual_columns = read(content)
    assert (actual_prompt, actual_columns) == (prompt, columns)
    assert {name: actual_options[name] for name in options} == options


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"prompt": "a", "max_tokens": 2.5}, "max_tokens: "),
        ({"prompt": "a", "temperature": "hot"}, "temperature: "),
        ({"prompt": "a", "regex": 5}, "regex: "),
        ({"prompt": "a", "lora_path": "b"}, "lora_path is not supported"),
        ({"messages": [{"content": "a"}]}, "messages.0.role: "),
        ({"messages": "a"}, "messages: "),
        ({"prompt": 5}, "prompt"),
        ({"question": "a"}, '"prompt" or "messages"'),
        ({"url": "/v1/embeddings", "body": {"input": "a"}}, "url must be"),
        ([1], "a string or an object"),
    ],
)
def test_an_error_names_the_field(content, message):
    with pytest.raises(InvalidRequest, match=message):
        read(content)
