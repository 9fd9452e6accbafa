"""Limits how long a connection can stall, and how much memory stalled ones can hold."""

import asyncio
import json
import socket
from collections import OrderedDict
from http import HTTPStatus
from typing import Any, ClassVar

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from moeray.text.request import MAX_REQUEST_BYTES
from router_service.api.openai.errors import error_body

STALL_SECONDS = 20.0
MAX_WAITING_CONNECTIONS = 1024
MAX_UPLOADING_BYTES = 128 << 20
_MIN_UPLOAD_RATE = 16 << 10  # bytes a second
_SMALL_UPLOAD_BYTES = 64 << 10
_UNREAD_MILLISECONDS = 120_000


def grpc_server_options() -> list[tuple[str, int]]:
    """Options that close a stalled gRPC connection, which by default would stay for two hours.

    A silent client is pinged. One that is only idle answers, and keeps its connection.
    """
    stall = round(1000 * STALL_SECONDS)
    return [
        ("grpc.server_handshake_timeout_ms", stall),
        ("grpc.keepalive_time_ms", stall),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.ping_timeout_ms", 3 * stall),
    ]


class Connection(H11Protocol):
    """uvicorn's connection, with limits on those that owe the server a request or the rest of one.

    Past a limit, the connection that has been silent longest is closed, so that stalled ones cannot
    keep out others. The parser is h11, because httptools loses the body of a request that offers an
    upgrade to HTTP/2, and takes headers of any size.
    """

    # The bytes that each connection has sent of its next request, the longest silent first.
    _waiting: ClassVar[OrderedDict["Connection", int]] = OrderedDict()
    _timer: asyncio.TimerHandle | None = None
    _request_started_at = 0.0  # when that request's first byte came

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self.ws_protocol_class = None
        # Let the kernel end a connection whose response lies unread: `close` would wait for ever.
        transport.get_extra_info("socket").setsockopt(
            socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, _UNREAD_MILLISECONDS
        )
        self._reset_deadline()

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._reset_deadline(len(data))

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._reset_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._stop_waiting()
        super().connection_lost(exc)

    def _reset_deadline(self, new_bytes: int = 0) -> None:
        """Sets the time by which the client must send more, if the server is waiting for it."""
        received = self._stop_waiting()
        state = self.conn.their_state
        now = self.loop.time()
        if self.transport.is_closing() or state not in (h11.IDLE, h11.SEND_BODY):
            return
        if state is h11.IDLE and not self.conn.trailing_data[0]:
            received = 0
            seconds = float(self.timeout_keep_alive)
        else:
            if not received:
                self._request_started_at = now
            received = min(received + new_bytes, MAX_REQUEST_BYTES)  # any more is thrown away
            # An upload that is slower than the minimum rate has its lag taken off its time.
            lag = now - self._request_started_at - received / _MIN_UPLOAD_RATE
            seconds = STALL_SECONDS - max(lag, 0)
        late = HTTPStatus.REQUEST_TIMEOUT, "The rest of the request did not come in time."
        self._timer = self.loop.call_later(seconds, self._drop, *late)
        self._waiting[self] = received
        self._make_room(received)

    def _make_room(self, received: int) -> None:
        """Drops the connections that have been silent longest, until the limits hold again."""
        crowded = HTTPStatus.TOO_MANY_REQUESTS, "Too many requests are half sent. Try again later."
        waiting = self._waiting
        if len(waiting) > MAX_WAITING_CONNECTIONS:
            oldest = next(iter(waiting))
            oldest._drop(*crowded)
        while received > _SMALL_UPLOAD_BYTES and sum(waiting.values()) > MAX_UPLOADING_BYTES:
            oldest = next(each for each, size in waiting.items() if size > _SMALL_UPLOAD_BYTES)
            oldest._drop(*crowded)

    def _drop(self, status: HTTPStatus, message: str) -> None:
        """Closes the connection, with an error response if a request was begun and not answered."""
        received = self._stop_waiting()
        if received and self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE):
            body = json.dumps(error_body(status, message))
            head = f"content-type: application/json\r\ncontent-length: {len(body)}"
            reply = (
                f"HTTP/1.1 {status} {status.phrase}\r\nconnection: close\r\n{head}\r\n\r\n{body}"
            )
            self.transport.write(reply.encode())
        self.transport.close()

    def _stop_waiting(self) -> int:
        """Cancels the deadline. Returns how many bytes of the next request had come."""
        if self._timer:
            self._timer.cancel()
            self._timer = None
        return self._waiting.pop(self, 0)
