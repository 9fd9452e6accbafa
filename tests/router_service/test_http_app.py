"""The HTTP routes in one process, for settings that the shared real server does not have."""

import pytest
from pydantic import ValidationError
from starlette.testclient import TestClient

from router_service.api.http_api import build_http_app
from router_service.settings import Settings
from tests.support.local import local_server

PAGE = "http://pages.example:3000"
CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "seed": 0}
TOOL = {"type": "function", "function": {"name": "f"}}


@pytest.fixture(scope="module")
def http(folder):
    flags = {"served_model_name": "me/tiny", "allowed_origins": f"app://notes, {PAGE.upper()}/"}
    with local_server(folder, **flags) as server:
        yield TestClient(build_http_app(server.router, list), "http://localhost")


def test_the_model_has_a_card_under_its_served_name_and_its_own(http, folder):
    (card,) = http.get("/v1/models").json()["data"]
    assert (card["id"], card["root"]) == ("me/tiny", str(folder))
    for name in "me/tiny", str(folder):
        assert http.get(f"/v1/models/{name}").json() == card
        answer = http.post("/v1/chat/completions", json=CHAT | {"model": name})
        assert answer.json()["model"] == "me/tiny"
    assert http.get("/v1/models/other").status_code == 404


def test_an_allowed_page_gets_cors_and_others_are_refused(http):
    asking = {"access-control-request-method": "POST", "access-control-request-headers": "x-own"}
    for origin, status in (PAGE, 200), ("app://notes", 200), ("http://pages.example", 403):
        preflight = http.options("/v1/chat/completions", headers=asking | {"origin": origin})
        response = http.post("/v1/chat/completions", json=CHAT, headers={"origin": origin})
        for each in preflight, response:
            allowed = each.headers.get("access-control-allow-origin")
            assert (each.status_code, allowed) == (status, origin if status == 200 else None)
    for host, status in ("pages.example:8000", 200), ("localhost.example", 403), ("[", 403):
        assert http.get("/v1/models", headers={"host": host}).status_code == status


def test_an_origin_without_its_scheme_is_a_bad_setting():
    with pytest.raises(ValidationError, match="such as http://localhost:3000"):
        Settings(allowed_origins="localhost:3000")


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"lora_path": "a"}, "lora_path"),
        ({"repeat_penalty": 1.1}, "repeat_penalty"),
        ({"return_token_ids": True}, "return_token_ids"),
        ({"mirostat_mode": 2}, "mirostat_mode"),
        ({"n_predict": 0}, "n_predict"),
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"presence_penalty": 1, "repeat_last_n": 64}, "repeat_last_n"),
        (
            {"messages": [{"role": "assistant", "content": "a", "prefix": True}]},
            "messages.0: prefix",
        ),
        ({"tools": [TOOL | {"defer_loading": True}]}, "tools.0: defer_loading"),
        ({"stream_options": {"include_internal_content": True}}, "include_internal_content"),
        ({"structured_outputs": {"grammar": "a"}}, "structured_outputs.grammar"),
    ],
)
def test_a_field_that_would_change_the_answer_is_refused_by_name(http, fields, name):
    response = http.post("/v1/chat/completions", json=CHAT | fields)
    assert response.status_code == 400
    assert f"{name} is not supported" in response.json()["error"]["message"]


def test_neutral_and_unknown_fields_change_nothing(http):
    neutral = {"repeat_penalty": 1.0, "lora_path": None, "mirostat": 0, "mirostat_tau": 5}
    neutral |= {"repeat_last_n": 64, "lora": [], "top_n_sigma": -1, "mine": 1, "max_tokens": 2.0}
    plain, dressed = (http.post("/v1/chat/completions", json=CHAT | more) for more in ({}, neutral))
    assert dressed.json()["choices"] == plain.json()["choices"]


def test_llama_cpps_place_for_a_schema_is_read(http):
    format = {"type": "json_object", "schema": {"const": 7}}
    answer = http.post("/v1/chat/completions", json=CHAT | {"response_format": format}).json()
    assert answer["choices"][0]["message"]["content"] == "7"
