"""Half-sent requests, against real uvicorn and gRPC servers with our limits, made short."""

import asyncio
import socket
from contextlib import asynccontextmanager

import grpc
import pytest
import uvicorn
from grpc_health.v1 import health, health_pb2, health_pb2_grpc

from router_service.api import connections

HEAD = b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: %d\r\n\r\n"


async def app(scope, receive, send):
    while (await receive()).get("more_body"):
        pass
    await asyncio.sleep(0.5 if scope["path"] == "/slow" else 0)
    await send({"type": "http.response.start", "status": 204})
    await send({"type": "http.response.body"})


@asynccontextmanager
async def running():
    """Yields a function that connects and sends some bytes."""
    config = uvicorn.Config(app, http=connections.Connection, lifespan="off", log_config=None)
    server, listener, writers = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0)), []
    task = asyncio.create_task(server.serve([listener]))

    async def connect(data):
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writers.append(writer)
        writer.write(data)
        return reader, writer

    try:
        async with asyncio.timeout(60):
            yield connect
    finally:
        for writer in writers:
            writer.close()
        server.should_exit = True
        await task


async def status(connection):
    return int((await connection[0].readline()).split()[1])


async def until_waiting(*sizes):
    while list(connections.Connection._waiting.values()) != list(sizes):
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("start", [b"POST / HT", HEAD % 100, HEAD % 10**7 + b"a" * 10**6], ids=len)
def test_a_stalled_request_is_timed_out(monkeypatch, start):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.05)

    async def stall():
        async with running() as connect:
            return await status(await connect(start))

    assert asyncio.run(stall()) == 408


def test_so_is_a_trickle_but_not_a_slow_answer(monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 0.2)

    async def trickle():
        async with running() as connect:
            slow = await connect(b"GET /slow HTTP/1.1\r\nhost: a\r\n\r\n")
            trickling = await connect(HEAD % 10**6)
            answer = asyncio.create_task(status(trickling))
            while not (await asyncio.wait([answer], timeout=0.03))[0]:
                trickling[1].write(b"a")
            return await answer, await status(slow)

    assert asyncio.run(trickle()) == (408, 204)


@pytest.mark.parametrize(
    ("limit", "value"), [("MAX_WAITING_CONNECTIONS", 2), ("MAX_UPLOADING_BYTES", 1_200_000)]
)
def test_past_a_cap_the_one_that_has_been_silent_longest_makes_room(monkeypatch, limit, value):
    monkeypatch.setattr(connections, limit, value)
    half = HEAD % 600_000 + b"a" * 500_000

    async def crowd():
        async with running() as connect:
            first = await connect(half)
            await until_waiting(len(half))
            second = await connect(half)
            await until_waiting(len(half), len(half))
            newcomer = await status(await connect(half + b"a" * 100_000))
            second[1].write(b"a" * 100_000)
            return await status(first), await status(second), newcomer

    assert asyncio.run(crowd()) == (429, 204, 204)


def frame(kind, flags, stream, payload=b""):
    """An HTTP/2 frame."""
    return len(payload).to_bytes(3) + bytes([kind, flags]) + stream.to_bytes(4) + payload


DATA, HEADERS, SETTINGS = 0, 1, 4
PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
HANDSHAKE = PREFACE + frame(SETTINGS, 0, 0) + frame(SETTINGS, 1, 0)
CALL = {
    b":method": b"POST",
    b":scheme": b"http",
    b":path": b"/grpc.health.v1.Health/Check",
    b":authority": b"a",
    b"content-type": b"application/grpc",
    b"te": b"trailers",
}
LITERALS = b"".join(b"\0%c%b%c%b" % (len(k), k, len(v), v) for k, v in CALL.items())
HALF_A_CALL = frame(HEADERS, 4, 1, LITERALS) + frame(DATA, 0, 1, (2000).to_bytes(5) + b"a" * 1000)


@pytest.mark.slow
def test_stalled_grpc_connections_are_closed_and_an_idle_stream_is_not(monkeypatch):
    monkeypatch.setattr(connections, "STALL_SECONDS", 2)
    servicer = health.aio.HealthServicer()

    async def stall(port, start):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        writer.write(start)
        await reader.read()
        writer.close()

    async def serve():
        server = grpc.aio.server(options=connections.grpc_server_options())
        health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel:
            stream = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
            await asyncio.to_thread(next, stream)
            async with asyncio.timeout(50):  # less than any of gRPC's own limits
                starts = b"", PREFACE[:9], HANDSHAKE, HANDSHAKE + HALF_A_CALL
                await asyncio.gather(*(stall(port, start) for start in starts))
            await servicer.set("", health_pb2.HealthCheckResponse.NOT_SERVING)
            news = await asyncio.to_thread(next, stream)
        await server.stop(0)
        return news.status

    assert asyncio.run(serve()) == health_pb2.HealthCheckResponse.NOT_SERVING
