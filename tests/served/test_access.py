"""Keys, what reaches the logs, and how a server ends."""

import os
import re
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from moeray import Client, InvalidRequest, Unauthenticated, Unavailable
from moeray.v1 import admin_pb2, inference_pb2
from tests.support.served import serving, wait_until

pytestmark = pytest.mark.slow

KEY, ADMIN_KEY, PRIVATE = "user-s3cret", "admin-s3cret", "my-s3cret-words"


@pytest.fixture(scope="module")
def server(long_folder):
    variables = os.environ | {"MOERAY_ADMIN_KEY": ADMIN_KEY}
    with serving(long_folder, "--api-key", KEY, "--expert-actors", 1, env=variables) as server:
        yield server


def test_every_grpc_method_needs_its_own_key(server):
    with grpc.insecure_channel(server.address) as channel:
        for module, right, wrong in (inference_pb2, KEY, ADMIN_KEY), (admin_pb2, ADMIN_KEY, KEY):
            (service,) = module.DESCRIPTOR.services_by_name.values()
            for method in service.methods:
                call = channel.unary_stream(f"/{service.full_name}/{method.name}")
                for header in None, right, f"Bearer {wrong}", f"Bearer {right}x", "Bearer ":
                    with pytest.raises(grpc.RpcError) as refusal:
                        list(call(b"", metadata=[("authorization", header)] if header else None))
                    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED, method.name
        health = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health_pb2.HealthCheckResponse.SERVING
    with Client(server.address, api_key=KEY, admin_key=ADMIN_KEY) as client:
        assert client.detokenize(client.tokenize("é")) == "é"
        assert client.status().healthy
    with pytest.raises(Unauthenticated, match="admin key"):
        server.client.scale(3)


def test_every_http_route_but_health_needs_the_key(server):
    posts = "/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"
    for method, path in [("GET", "/v1/models"), ("GET", "/metrics"), *(("POST", p) for p in posts)]:
        for header, refused in (b"", True), (b"Bearer \xff", True), (f"bearer {KEY}", False):
            response = server.http.request(method, path, headers={"authorization": header})
            assert (response.status_code == 401) == refused, path
    assert server.http.get("/health").status_code == 200


def test_keys_prompts_and_tracebacks_stay_out_of_the_logs(server):
    with Client(server.address, api_key=KEY) as client:
        client.generate(PRIVATE, max_tokens=2)
        for call in client.generate, lambda *a, **k: list(client.stream(*a, **k)):
            with pytest.raises(InvalidRequest, match=PRIVATE):
                call(PRIVATE, json_schema={"type": PRIVATE})
    with grpc.insecure_channel(server.address) as channel:
        call = channel.unary_unary("/moeray.v1.InferenceService/Generate")
        with pytest.raises(grpc.RpcError) as refusal:
            call(b"\xff", metadata=[("authorization", f"Bearer {KEY}")])
    assert refusal.value.details() == "The request is not a valid GenerateRequest."
    body = {"prompt": PRIVATE, "guided_json": {"type": PRIVATE}}
    assert (
        PRIVATE
        in server.http.post(
            "/v1/completions", json=body, headers={"authorization": f"Bearer {KEY}"}
        ).text
    )
    logs = Path(re.search(r"logs +(\S+)", server.banner)[1])
    files = [path for path in logs.rglob("*") if path.is_file()]
    assert any(b"INVALID_ARGUMENT" in path.read_bytes() for path in files)
    assert [path.name for path in files if b"s3cret" in path.read_bytes()] == []
    workers = [path for path in files if path.name.startswith(("worker-", "replica_"))]
    assert [path.name for path in workers if b"Traceback" in path.read_bytes()] == []
    assert "s3cret" not in server.log()


def test_sigterm_lets_running_requests_finish_and_refuses_new_ones(server):
    with Client(server.address, api_key=KEY) as client, ThreadPoolExecutor() as threads:
        stream = client.stream("a", max_tokens=3000, ignore_eos=True)
        next(stream)
        rest = threads.submit(list, stream)
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.http.get("/health").status_code == 503)
        with pytest.raises(Unavailable, match="shutting down"):
            client.generate("a", max_tokens=1)
        assert not rest.done()
        assert len(rest.result()) == 2999
    assert (server.wait(), server.process.returncode) == ("", 0)
