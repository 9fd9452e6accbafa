import json
import re

import httpx
import pytest

from moeray import InvalidRequest
from tests.support.served import wait_until

pytestmark = pytest.mark.slow

GREEDY = {"prompt": "héllo", "max_tokens": 12, "temperature": 0, "ignore_eos": True}


def complete(server, **body):
    return server.http.post("/v1/completions", json=body).raise_for_status().json()


def stream(server, **body):
    response = server.http.post("/v1/completions", json=body | {"stream": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *events, done, rest = response.text.split("\n\n")
    assert (done, rest) == ("data: [DONE]", "")
    return [json.loads(event.removeprefix("data: ")) for event in events]


def test_a_completion_is_the_grpc_answer(server):
    answer = server.client.generate(**GREEDY, logprobs=0)
    completion = complete(server, **GREEDY, logprobs=0)
    (choice,) = completion["choices"]
    assert (choice["text"], choice["finish_reason"]) == (answer.text, "length")
    assert choice["logprobs"]["token_logprobs"] == [entry.logprob for entry in answer.logprobs]
    assert completion["usage"] == {
        "prompt_tokens": 6,
        "completion_tokens": 12,
        "total_tokens": 18,
        "prompt_tokens_details": {"cached_tokens": 0},
    }


def test_a_stream_adds_up_to_the_whole_and_ends_with_usage(server):
    whole = complete(server, **GREEDY, echo=True, logprobs=2)
    options = {"include_usage": True}
    *chunks, last = stream(server, **GREEDY, echo=True, logprobs=2, stream_options=options)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == whole["choices"][0]["text"]
    for name, values in whole["choices"][0]["logprobs"].items():
        assert [value for choice in choices for value in choice["logprobs"][name]] == values
    assert (last["choices"], last["usage"]) == ([], whole["usage"])


def test_scoring_as_lm_eval_asks_for_it(server):
    body = {"prompt": [[40, 41, 42]], "echo": True, "logprobs": 1, "max_tokens": 1, "seed": 1}
    (choice,) = complete(server, **body, temperature=0)["choices"]
    scores, top = choice["logprobs"]["token_logprobs"], choice["logprobs"]["top_logprobs"]
    assert choice["text"].startswith("HIJ")
    assert [score is None for score in scores] == [True, False, False, False]
    assert scores[-1] == max(top[-1].values())


def test_what_benchmark_clients_send_is_accepted(server):
    (card,) = server.http.get("/v1/models").json()["data"]
    extras = {"stop": None, "logprobs": None, "repetition_penalty": 1.0, "user": "me", "n": 1}
    options = {"include_usage": True, "continuous_usage_stats": True}
    body = GREEDY | extras | {"model": card["id"], "max_completion_tokens": 3}
    chunks = stream(server, **body, stream_options=options)
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3, 3]
    assert card["root"] == card["id"]


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        ('{"prompt": ""}', 400, "prompt is empty"),
        ('{"prompt": "", "stream": true}', 400, "prompt is empty"),
        ('{"prompt": [99999999999999999999]}', 400, "out of range"),
        ('{"prompt": [1, "a"]}', 400, "prompt.token_ids.1"),
        ('{"prompt": ["a", ""]}', 400, "prompt is empty"),
        ('{"prompt": "a", "temperature": NaN}', 400, "temperature"),
        ('{"prompt": "a", "best_of": 2}', 400, "best_of is not supported"),
        ('{"prompt": "a", "model": "other"}', 404, "not served here"),
        ('{"prompt": "a", "max_tokens": 1.5}', 400, "max_tokens"),
        ('{"prompt": "a", "min_tokens": 2}', 400, "min_tokens is not supported"),
        ('{"prompt": "a", "stop": [' + "1," * 3_000_000 + "1]}", 400, "more than 524,288 values"),
        ("{}", 400, "prompt: Field required"),
        ("[" * 100_000, 400, "Invalid JSON"),
        (" " * (9 << 20), 400, "larger than 8 MiB"),
    ],
    ids=range(14),
)
def test_a_bad_body_gets_openais_error(server, body, status, message):
    response = server.http.post("/v1/completions", content=body)
    assert response.status_code == status
    assert message in response.json()["error"]["message"]


def test_a_body_with_a_byte_order_mark_is_read(server):
    response = server.http.post("/v1/completions", content=json.dumps(GREEDY).encode("utf-8-sig"))
    assert response.json()["choices"] == complete(server, **GREEDY)["choices"]


def test_an_unknown_path_gets_openais_error(server):
    assert server.http.get("/v1/nothing").json()["error"]["code"] == "not_found"


def test_tokenize_gives_the_prompts_tokens_on_both_protocols(server):
    turns = [{"role": "user", "content": "é"}]
    for body, prompt in ({"prompt": "é"}, "é"), ({"messages": turns}, turns):
        answer = server.http.post("/tokenize", json=body).json()
        assert answer["tokens"] == server.client.tokenize(prompt)
        assert answer["count"] == server.client.generate(prompt, max_tokens=1).prompt_tokens
    assert server.http.post("/detokenize", json=answer).json() == {"prompt": "[user]é[assistant]"}


@pytest.mark.parametrize("streamed", [True, False])
def test_hanging_up_frees_the_pages(server, streamed):
    endless = GREEDY | {"max_tokens": None, "stream": streamed}
    if streamed:
        with server.http.stream("POST", "/v1/completions", json=endless) as response:
            next(lines := response.iter_lines())
            assert server.client.status().kv_cache_usage > 0
            lines.close()
    else:
        with pytest.raises(httpx.ReadTimeout):
            server.http.post("/v1/completions", json=endless, timeout=0.3)
    wait_until(lambda: server.client.status().kv_cache_usage == 0, seconds=1)


def test_metrics_count_every_assignment_once(server):
    def total(name):
        return sum(value for key, value in growth.items() if key[0] == f"moeray_{name}")

    server.client.generate("a", max_tokens=1)  # a cancelled request's last step ends before this
    before = server.metrics()
    answer = server.client.generate(**GREEDY, routed_experts=True)
    growth = {key: value - before[key] for key, value in server.metrics().items()}

    for layer in range(2):
        for expert in range(8):
            routed = (answer.routed_experts[:, layer] == expert).sum()
            assert growth["moeray_expert_tokens_total", str(expert), str(layer)] == routed
    assert total("actor_rows_total") == (6 + 11) * 3 * 2
    assert 0 < total("actor_busy_seconds_total") < total("actor_round_trip_seconds_sum")
    expected = {
        "prompt_tokens_total": 6,
        "generation_tokens_total": 12,
        "request_success_total": 1,
        "time_to_first_token_seconds_count": 1,
        "inter_token_latency_seconds_count": 11,
        "e2e_request_latency_seconds_count": 1,
    }
    assert {name: total(name) for name in expected} == expected
    for gauge in "num_requests_running", "num_requests_waiting", "kv_cache_usage_perc":
        assert server.metrics()[f"moeray_{gauge}",] == 0


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (r"a\ud83d", "a\ufffd"),
        (r"\ude00\ud83d\uD83D\uDE00\ude00", "\ufffd\ufffd😀\ufffd"),
        (r"\\ud83d \\\ud83d", "\\ud83d \\\ufffd"),
    ],
)
def test_half_an_emoji_is_replaced(server, written, read):
    body = f'{{"prompt": "{written}", "max_tokens": 0, "echo": true}}'
    assert server.http.post("/v1/completions", content=body).json()["choices"][0]["text"] == read
    assert server.client.tokenize(json.loads(body)["prompt"]) == server.client.tokenize(read)


@pytest.mark.parametrize("as_ids", [False, True])
def test_offsets_index_the_text(server, as_ids):
    prompt = server.client.tokenize("a😀b") if as_ids else "a😀b"
    (choice,) = complete(server, prompt=prompt, echo=True, logprobs=0, guided_regex="é c")[
        "choices"
    ]
    assert choice["text"] == "a😀bé c"
    assert choice["logprobs"]["text_offset"] == [0, 1, 1, 1, 1, 2, 3, 3, 4, 5, 6]


def test_a_prompt_past_the_context_gets_the_code_and_words_that_clients_match(server):
    error = server.http.post("/v1/completions", json={"prompt": "a" * 8_000_000}).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert error["message"].startswith("This model's maximum context length is")


def test_an_offer_to_upgrade_is_passed_over(server):
    """As Java's client and `curl --http2` make it."""
    offer = {
        "connection": "Upgrade, HTTP2-Settings",
        "upgrade": "h2c",
        "http2-settings": "AAMAAABk",
    }
    for _ in range(2):
        response = server.http.post("/v1/completions", json=GREEDY, headers=offer)
        assert response.json()["choices"] == complete(server, **GREEDY)["choices"]


def test_web_pages_cannot_use_a_server_without_a_key(server):
    for header in {"origin": "https://example.com"}, {"origin": "null"}, {"host": "example.com"}:
        response = server.http.post("/v1/completions", json=GREEDY, headers=header)
        assert response.status_code == 403
        assert "--allowed-origins" in response.json()["error"]["message"]
    for header in {"origin": server.url}, {"host": "localhost:1"}, {"host": "[::1]:1"}:
        assert server.http.post("/v1/completions", json=GREEDY, headers=header).status_code == 200


def test_each_request_has_one_line_in_the_log_and_refusals_are_counted(server):
    def line(name):
        wait_until(lambda: f"id={name} " in server.log())
        (found,) = re.findall(rf".* id={name} .*", server.log())
        return re.sub(r"=[\d.]+s", "=", found.partition(" INFO ")[2].partition("POST ")[2])

    before = server.metrics()
    for name, body in ("whole", {}), ("stream", {"stream": True}), ("bad", {"top_p": 7}):
        body = GREEDY | {"n": 2} | body
        server.http.post("/v1/completions", json=body, headers={"x-request-id": name})
    counts = "prompt_tokens=6 cached_tokens=0 output_tokens=24 ttft= time="
    assert line("whole") == f"/v1/completions id=whole status=200 {counts}"
    assert line("stream") == f"/v1/completions id=stream status=200 {counts}"
    assert line("bad") == "/v1/completions id=bad status=400 time="

    with pytest.raises(InvalidRequest):
        server.client.generate("")
    wait_until(lambda: re.search(r"gRPC Generate id=\S+ status=INVALID_ARGUMENT", server.log()))
    key = "moeray_request_errors_total", "400"
    assert server.metrics()[key] - before[key] == 2
