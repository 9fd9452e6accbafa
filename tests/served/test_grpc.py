import asyncio
import socket

import grpc
import numpy as np
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from moeray import AsyncClient, Client, Generation, InvalidRequest, Overloaded, Timeout
from moeray.v1 import inference_pb2 as pb
from moeray.v1.inference_pb2_grpc import InferenceServiceStub
from tests.support.local import bits
from tests.support.served import wait_until

pytestmark = pytest.mark.slow

SAMPLED = {"max_tokens": 30, "temperature": 2.0, "top_k": 200, "top_p": 0.95, "seed": -7}
DETAILS = {"logprobs": 2, "prompt_logprobs": 0, "routed_experts": True, "ignore_eos": True}


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server.address) as channel:
        yield channel


def is_idle(server):
    status = server.client.status()
    return status.requests_running == status.requests_waiting == status.kv_cache_usage == 0


def test_unary_streamed_and_async_answers_agree(server):
    async def ask():
        async with AsyncClient(server.address) as client:
            pieces = [piece async for piece in client.stream("héllo", **SAMPLED, **DETAILS)]
            return Generation.join(pieces), await client.generate("héllo", **SAMPLED, **DETAILS)

    answer = server.client.generate("héllo", **SAMPLED, **DETAILS)
    pieces = list(server.client.stream("héllo", **SAMPLED, **DETAILS))
    assert [piece.finish_reason for piece in pieces] == [None] * 29 + ["length"]
    assert (answer.prompt_tokens, answer.routed_experts.shape) == (6, (35, 2, 3))
    assert (len(answer.prompt_logprobs), len(answer.logprobs[0].top)) == (6, 2)
    for other in Generation.join(pieces), *asyncio.run(ask()):
        assert bits(other) == bits(answer)


def test_text_messages_and_token_ids_are_the_same_prompt(server):
    options = {"max_tokens": 5, "prompt_logprobs": 0}
    chat = server.client.generate([{"role": "user", "content": "Hi"}], **options)
    tokens = np.array([entry.token_id for entry in chat.prompt_logprobs])
    for prompt in "[user]Hi[assistant]", tokens:
        assert bits(server.client.generate(prompt, **options)) == bits(chat)


def test_sampling_differs_without_a_seed(server):
    options = SAMPLED | {"seed": None, "ignore_eos": True}
    first, second = (server.client.generate("a", **options).token_ids for _ in range(2))
    assert first != second


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ("", {}, "prompt is empty"),
        ([], {}, "prompt is empty"),
        ("word " * 50_000, {}, "maximum context length is 200000 tokens"),
        ("x" * (9 << 20), {}, "larger than 8 MiB"),
        ("a" * 200_000, {}, "leaves no room for an answer"),
        ([1, 259], {}, "Token id 259 is out of range"),
        ([-1], {}, "Token id -1 is out of range"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"temperature": float("nan")}, "temperature: .* finite"),
        ("a", {"top_p": 2}, "top_p"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"logprobs": 21}, "logprobs"),
        ([{"content": "Hi"}], {}, "role"),
        ([{"role": "robot", "content": "Hi"}], {}, "template refused the messages: no robots"),
    ],
    ids=range(14),
)
def test_a_bad_request_is_refused_with_its_cause(server, prompt, options, message):
    for call in server.client.generate, lambda *a, **k: list(server.client.stream(*a, **k)):
        with pytest.raises(InvalidRequest, match=message) as refusal:
            call(prompt, **options)
        assert "Traceback" not in str(refusal.value)


@pytest.mark.parametrize(
    ("layer", "hidden", "message"),
    [
        (2, np.zeros((1, 75)), "Layer 2 is out of range"),
        (-1, np.zeros((1, 75)), "Layer -1 is out of range"),
        (0, np.zeros((1, 74)), r"shape \[rows, 75\], not \[1, 74\]"),
        (0, np.zeros(75), r"shape \[rows, 75\], not \[75\]"),
        (0, np.zeros((0, 75)), "empty"),
        (0, [[0.0] * 75, [np.nan] * 75], "Row 1 of hidden_states has NaN"),
        (0, np.full((1, 75), 1e37), "output is not finite"),
    ],
)
def test_bad_hidden_states_are_refused_with_their_cause(server, layer, hidden, message):
    with pytest.raises(InvalidRequest, match=message):
        server.client.forward(layer, hidden)


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (None, "missing"),
        ({"data_type": pb.DATA_TYPE_FLOAT32, "shape": [1, 75], "data": b"abc"}, "300 bytes, not 3"),
        ({"data_type": pb.DATA_TYPE_FLOAT32, "shape": [-1, -1], "data": b"abcd"}, "from 0"),
        ({"data_type": pb.DATA_TYPE_INT32, "shape": [1, 75], "data": bytes(300)}, "be float32"),
    ],
)
def test_a_malformed_tensor_is_an_invalid_argument(channel, tensor, message):
    with pytest.raises(grpc.RpcError, match=message) as refusal:
        InferenceServiceStub(channel).Forward(pb.ForwardRequest(hidden_states=tensor))
    assert refusal.value.code() == grpc.StatusCode.INVALID_ARGUMENT


def test_two_kinds_of_prompt_at_once_are_refused(channel):
    request = pb.GenerateRequest(prompt={"text": "a", "token_ids": [1]})
    with pytest.raises(grpc.RpcError, match="only one of"):
        InferenceServiceStub(channel).Generate(request)


def test_forward_carries_over_5_mb_each_way(server):
    async def first_rows():
        async with AsyncClient(server.address) as client:
            return await client.forward(1, hidden[:3])

    hidden = np.random.default_rng(0).standard_normal((20_000, 75), np.float32)
    layer = server.client.forward(1, hidden)
    assert layer.output.nbytes == hidden.nbytes > 5 << 20
    assert layer.experts.shape == layer.weights.shape == (20_000, 3)
    assert np.array_equal(asyncio.run(first_rows()).output, layer.output[:3])


def test_a_message_past_the_limit_is_refused(server):
    with pytest.raises(Overloaded, match="larger than max"):
        server.client.forward(0, np.zeros((450_000, 75), np.float32))


def test_closing_a_stream_frees_its_pages(server):
    stream = server.client.stream("a", ignore_eos=True)
    next(stream)
    assert not is_idle(server)
    stream.close()
    wait_until(lambda: is_idle(server), seconds=1)


def test_a_lapsed_deadline_frees_its_pages(server):
    with Client(server.address, timeout=0.3) as client, pytest.raises(Timeout):
        client.generate("a", ignore_eos=True)
    wait_until(lambda: is_idle(server), seconds=1)


def test_a_full_queue_is_refused_on_both_protocols_while_the_rest_go_on(server, channel):
    endless = pb.GenerateStreamRequest(prompt={"text": "a"}, sampling={"ignore_eos": True})
    calls = [InferenceServiceStub(channel).GenerateStream(endless) for _ in range(18)]
    try:
        wait_until(lambda: server.client.status().requests_waiting == 2)
        wait_until(lambda: server.client.status().requests_running == 16)
        with pytest.raises(Overloaded, match="queue is full"):
            server.client.generate("a")
        assert server.http.post("/v1/completions", json={"prompt": "a"}).status_code == 429
        assert server.http.get("/health").status_code == 200
    finally:
        for call in calls:
            call.cancel()
    wait_until(lambda: is_idle(server), seconds=1)


def test_a_connection_that_stays_silent_is_closed(server):
    host, port = server.address.split(":")
    with socket.create_connection((host, int(port)), timeout=60) as silent:  # gRPC alone: 120 s
        assert silent.makefile("rb").read()[3] == 4  # the server's HTTP/2 settings, and the end


def test_health_speaks_the_standard_protocol(channel):
    health, serving = health_pb2_grpc.HealthStub(channel), health_pb2.HealthCheckResponse.SERVING
    for service in "", "moeray.v1.InferenceService":
        request = health_pb2.HealthCheckRequest(service=service)
        assert health.Check(request).status == serving
        assert next(health.Watch(request)).status == serving
        assert health.List(health_pb2.HealthListRequest()).statuses[service].status == serving
    with pytest.raises(grpc.RpcError) as refusal:
        health.Check(health_pb2.HealthCheckRequest(service="other"))
    assert refusal.value.code() == grpc.StatusCode.NOT_FOUND


def test_reflection_describes_the_services(channel):
    database = ProtoReflectionDescriptorDatabase(channel)
    assert {"moeray.v1.InferenceService", "grpc.health.v1.Health"} <= set(database.get_services())
    (service,) = database.FindFileContainingSymbol("moeray.v1.InferenceService").service
    assert [method.name for method in service.method] == [
        "Generate",
        "GenerateStream",
        "Tokenize",
        "Detokenize",
        "Forward",
        "RunExperts",
    ]
