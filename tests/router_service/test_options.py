"""The proto and GenerationRequest both declare the options. Every other list follows from them."""

import subprocess
import sys
from pathlib import Path

import pytest

from moeray.client import options
from moeray.text.request import ChatMessage, GenerationRequest, Prompt, SamplingParams, Tool
from moeray.v1 import inference_pb2 as pb
from router_service.api.openai.chat import ChatBody
from router_service.api.openai.completions import CompletionBody

KEYWORDS = set(options.Options.__annotations__)


def test_the_clients_keywords_are_generated_from_the_current_proto():
    script = Path(__file__).parents[2] / "protos" / "client_options.py"
    fresh = subprocess.check_output([sys.executable, "-P", script], text=True)
    assert fresh == Path(options.__file__).read_text(), "Run `make stubs`."


def test_the_request_has_a_field_for_each_keyword_and_no_other_option():
    not_options = {*Prompt.model_fields, "more_prompts", "default_temperature"}
    assert GenerationRequest.model_fields.keys() - not_options == KEYWORDS


@pytest.mark.parametrize(
    ("message", "model"),
    [
        (pb.Sampling, SamplingParams),
        (pb.Prompt, Prompt),
        (pb.ChatMessage, ChatMessage),
        (pb.Tool, Tool),
    ],
)
def test_a_message_and_its_model_have_the_same_fields(message, model):
    assert set(message.DESCRIPTOR.fields_by_name) == set(model.model_fields)


def test_a_stream_takes_the_same_fields_as_a_whole_answer():
    def fields(message):
        return [(f.name, f.number, f.type, f.message_type) for f in message.DESCRIPTOR.fields]

    assert fields(pb.GenerateStreamRequest) == fields(pb.GenerateRequest)


def test_a_chat_over_http_takes_each_keyword_or_refuses_it():
    assert not KEYWORDS - ChatBody.model_fields.keys() - ChatBody.unsupported.keys()


@pytest.mark.parametrize("body", [ChatBody, CompletionBody])
def test_no_field_of_a_body_is_still_listed_as_unsupported(body):
    assert not body.model_fields.keys() & body.unsupported.keys()
