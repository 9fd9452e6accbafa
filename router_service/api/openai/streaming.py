"""Sends a streamed response as server-sent events."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing

from fastapi.responses import StreamingResponse
from starlette.types import Receive, Scope, Send

from moeray.errors import MoerayError
from moeray.results import Generation
from router_service.api.openai.body import Json, StreamOptions
from router_service.api.openai.errors import error_body
from router_service.api.openai.responses import (
    ResponseWriter,
)
from router_service.service.encoding import encode_delta
from router_service.service.request_log import RequestRecord


async def stream_events(
    writer: ResponseWriter,
    first: Generation,
    rest: AsyncIterator[Generation],
    options: StreamOptions,
    record: RequestRecord,
) -> AsyncIterator[str]:
    """Yields an event for each delta. An error after the first is sent as an event too."""

    def encode(delta: Generation) -> str:
        return _event(writer.chunk([delta], bool(options.continuous_usage_stats)))

    try:
        yield await encode_delta(encode, first)
        async for delta in rest:
            yield await encode_delta(encode, delta)
        if options.include_usage:
            yield _event(writer.chunk([], with_usage=True))
    except MoerayError as error:
        record.status = error.http_status
        yield _event(error_body(error.http_status, str(error), error.code))
    yield "data: [DONE]\n\n"


def _event(content: Json) -> str:
    return f"data: {json.dumps(content)}\n\n"


class EventStream(StreamingResponse):
    """A streaming response that closes its source however it ends.

    Starlette would leave that to the garbage collector, and the request would run on until then.
    """

    def __init__(self, events: AsyncIterator[str], source: AsyncGenerator[Generation]) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            await super().__call__(scope, receive, send)
