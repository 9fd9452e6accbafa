"""The HTTP routes."""

import codecs
import time
from collections.abc import Callable
from contextlib import AsyncExitStack
from functools import partial
from http import HTTPStatus
from typing import TypeVar

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect

from moeray.errors import MoerayError, NotFound, Unavailable, presentable
from moeray.text.echo import read_prompt_texts
from moeray.text.json_text import replace_lone_surrogate_escapes
from moeray.text.request import GenerationRequest, check_size, validating
from router_service.api.middleware import LogRequests, RefuseWebPages
from router_service.api.openai.body import Json, StreamOptions
from router_service.api.openai.chat import ChatBody
from router_service.api.openai.completions import CompletionBody
from router_service.api.openai.errors import error_response
from router_service.api.openai.responses import (
    ChatWriter,
    CompletionWriter,
    ResponseWriter,
)
from router_service.api.openai.streaming import EventStream, stream_events
from router_service.api.openai.tokenization import DetokenizeBody, TokenizeBody
from router_service.router import Admin
from router_service.service.access import Access
from router_service.service.encoding import encode_whole
from router_service.service.request_log import CLIENT_LEFT, RequestRecord

Parsed = TypeVar("Parsed", bound=BaseModel)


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
    ) -> ResponseWriter:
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
        events = stream_events(
            writer, first, deltas, body.stream_options or StreamOptions(), record
        )
        return EventStream(events, source=deltas)

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await answer(_parse(CompletionBody, await _read_body(request)), request.state.record)

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await answer(_parse(ChatBody, await _read_body(request)), request.state.record)

    @guarded.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        body = _parse(TokenizeBody, data := await _read_body(request))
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
        body = _parse(DetokenizeBody, await _read_body(request))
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


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException):
        return error_response(HTTPStatus(error.status_code), error.detail)
    shown = presentable(error)
    return error_response(shown.http_status, str(shown), shown.code)
