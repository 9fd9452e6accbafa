import pytest

from moeray import InvalidRequest
from moeray.text.request import MAX_MESSAGES, MAX_REQUEST_BYTES, GenerationRequest
from moeray.text.translation import request_from_options
from moeray.v1 import inference_pb2 as pb

HELLO = [{"role": "user", "content": "Hello"}]


def test_keywords_become_the_fields_of_the_same_names():
    options = {"temperature": 0.1, "stop": "x", "logit_bias": {"3": 0.1}, "seed": None, "n": 2}
    assert request_from_options(["a\ud83d", [1, 2]], options) == GenerationRequest(
        text="a\ufffd",
        more_prompts=[{"token_ids": [1, 2]}],
        temperature=0.1,
        stop=["x"],
        logit_bias={3: 0.1},
        n=2,
    )


def test_a_tool_may_have_openais_wrapping():
    tool = {"name": "add", "parameters": {"type": "object"}}
    wrapped = {"type": "function", "function": tool | {"strict": True}}
    request = request_from_options([HELLO], {"tools": [wrapped]})
    assert request == GenerationRequest(messages=HELLO, tools=[tool])


@pytest.mark.parametrize(
    ("prompts", "options", "words"),
    [
        (["a"], {"temprature": 1}, "cannot be sent"),
        (["a"], {"top_p": 2}, "top_p"),
        ([], {}, "at least one"),
        (["a" * MAX_REQUEST_BYTES], {}, "larger than 8 MiB"),
        ([HELLO * MAX_MESSAGES] * 2, {}, "messages and other parts"),
    ],
)
def test_a_bad_request_gets_the_servers_error(prompts, options, words):
    with pytest.raises(InvalidRequest, match=words):
        request_from_options(prompts, options)


def test_tokenizing_takes_no_sampling_options():
    with pytest.raises(InvalidRequest, match="cannot be sent"):
        request_from_options(["a"], {"temperature": 1}, pb.TokenizeRequest)
