"""The HTTP routes."""

import codecs
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from http import HTTPStatus
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from moeray.errors import MoerayError, NotFound, Unavailable, presentable
from moeray.results import Generation
from moeray.text.json_text import replace_lone_surrogate_escapes
from moeray.text.request import GenerationRequest, check_size, validating
from router_service.api.access import Access
from router_service.api.encoding import encode_delta, encode_whole
from router_service.api.middleware import LogRequests, RefuseWebPages
from router_service.api.openai.body import Json, StreamOptions, StrictModel
from router_service.api.openai.chat import ChatBody
from router_service.api.openai.completions import CompletionBody
from router_service.api.openai.errors import error_body, error_response
from router_service.api.openai.responses import (
    ChatWriter,
    CompletionWriter,
    Writer,
    read_prompt_texts,
)
from router_service.api.openai.unsupported import IN_DETOKENIZE, IN_TOKENIZE
from router_service.router import Admin
from router_service.service.request_log import CLIENT_LEFT, RequestRecord

Parsed = TypeVar("Parsed", bound=BaseModel)


class _TokenizeBody(StrictModel):
    unsupported = IN_TOKENIZE

    prompt: str | None = None  # or else it is a chat's body
    add_special_tokens: bool = True


class _DetokenizeBody(StrictModel):
    unsupported = IN_DETOKENIZE

    tokens: list[int] = Field(fail_fast=True)


def build_http_app(admin: Admin, list_routers: Callable[[], list[str]]) -> FastAPI:
    """`list_routers` has their addresses, or none if this one is reached directly."""

    async def check_key(request: Request) -> None:
        access.check_user(request.headers.get("authorization"))

    service, access, longest = admin.service, Access(admin.settings), admin.plan.cache.positions
    app, guarded = FastAPI(openapi_url=None), APIRouter(dependencies=[Depends(check_key)])
    source, started = admin.plan.model.files.name, int(time.time())
    model = admin.settings.served_model_name or source
    card = {"id": model, "object": "model", "created": started, "owned_by": "moeray"}
    card |= {"root": source, "max_model_len": longest}
    for kind in HTTPException, ClientDisconnect, MoerayError, Exception:
        app.add_exception_handler(kind, _error_response)
    # The last of these sees a request first.
    if origins := admin.settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(RefuseWebPages, admin.settings)
    app.add_middleware(LogRequests, service.metrics)

    def check_model(name: str | None) -> None:
        if name not in (None, model, source):
            raise NotFound(f"That model is not served here. This server has {model!r}.")

    @app.get("/health")
    async def health() -> Json:
        if admin.problem:
            raise Unavailable(admin.problem)
        return {"status": "ok"}

    @guarded.get("/metrics")
    def metrics() -> Response:
        text = generate_latest(admin.registry) + admin.metrics.by_expert()
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @guarded.get("/metrics/targets")
    def targets(request: Request) -> list[Json]:
        """For Prometheus' HTTP service discovery."""
        return [{"targets": list_routers() or [request.url.netloc]}]

    @guarded.get("/v1/models")
    async def models() -> Json:
        return {"object": "list", "data": [card]}

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Json:
        check_model(name)
        return card

    async def new_writer(
        body: CompletionBody | ChatBody, request: GenerationRequest, id: str
    ) -> Writer:
        input_processor = service.input_processor
        if isinstance(body, ChatBody):
            return ChatWriter(id, model, request, input_processor.grammars, bool(body.stream))
        texts = []
        if body.echo or request.logprobs is not None:
            read = partial(read_prompt_texts, input_processor.tokenizer, request, bool(body.echo))
            texts = await service.read_again(request, read)
        return CompletionWriter(id, model, request, input_processor.tokenizer, texts)

    async def answer(body: CompletionBody | ChatBody, record: RequestRecord) -> Response:
        check_model(body.model)
        with validating():
            request = body.translate()
        if not body.stream:
            answers = await service.complete(request, record)
            writer = await new_writer(body, request, record.id)
            return Response(
                await encode_whole(writer.whole, answers), media_type="application/json"
            )
        async with AsyncExitStack() as unless_streamed:
            deltas = service.generate(request, record)
            unless_streamed.push_async_callback(deltas.aclose)
            # The status line waits for the first delta, so that a refusal gets its own code.
            first = await anext(deltas)
            writer = await new_writer(body, request, record.id)
            unless_streamed.pop_all()
        events = _events(writer, first, deltas, body.stream_options or StreamOptions(), record)
        return _EventStream(events, source=deltas)

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(_parse(CompletionBody, await _read_body(request)), request.state.record)

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(_parse(ChatBody, await _read_body(request)), request.state.record)

    @guarded.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = _parse(_TokenizeBody, data := await _read_body(request))
        with validating():
            is_chat = body.prompt is None
            prompt = (
                _parse(ChatBody, data).translate()
                if is_chat
                else GenerationRequest(text=body.prompt or "")
            )
        tokens = await service.tokenize(prompt, body.add_special_tokens)
        return JSONResponse({"tokens": tokens, "count": len(tokens), "max_model_len": longest})

    @guarded.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = _parse(_DetokenizeBody, await _read_body(request))
        return JSONResponse({"prompt": await service.detokenize(body.tokens)})

    app.include_router(guarded)
    return app


async def _read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            check_size(len(body))
        check_size(values=sum(map(body.count, b",[{")))
        # A file that was saved on Windows, and is posted as it is, begins with that mark.
        return replace_lone_surrogate_escapes(bytes(body).removeprefix(codecs.BOM_UTF8))
    finally:
        body.clear()  # or the traceback of an upload that was broken off would keep it


def _parse(kind: type[Parsed], data: bytes) -> Parsed:
    with validating():
        return kind.model_validate_json(data)


async def _events(
    writer: Writer,
    first: Generation,
    rest: AsyncIterator[Generation],
    options: StreamOptions,
    record: RequestRecord,
) -> AsyncIterator[str]:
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


class _EventStream(StreamingResponse):
    """Closes its source however it ends. Starlette would leave that to the garbage collector."""

    def __init__(self, events: AsyncIterator[str], source: AsyncGenerator[Generation]) -> None:
        super().__init__(events, media_type="text/event-stream")
        self._source = source

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._source):
            await super().__call__(scope, receive, send)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException):
        return error_response(HTTPStatus(error.status_code), error.detail)
    shown = presentable(error)
    return error_response(shown.http_status, str(shown), shown.code)
