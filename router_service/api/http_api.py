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
from router_service.router import Router
from router_service.service.access import Access
from router_service.service.encoding import encode_whole
from router_service.service.request_log import CLIENT_LEFT, RequestRecord

Parsed = TypeVar("Parsed", bound=BaseModel)


def build_http_app(router: Router, list_routers: Callable[[], list[str]]) -> FastAPI:
    """Builds the app with OpenAI's routes, the health check and the metrics.

    `list_routers` returns the routers' addresses, or none if this one is reached directly.
    """

    access = Access(router.settings)
    max_model_len = router.plan.max_model_len
    checkpoint = router.plan.model.files.name
    model = router.settings.served_model_name or checkpoint
    card = {
        "id": model,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "moeray",
        "root": checkpoint,
        "max_model_len": max_model_len,
    }

    async def check_key(request: Request) -> None:
        access.check_user(request.headers.get("authorization"))

    app = FastAPI(openapi_url=None)
    guarded = APIRouter(dependencies=[Depends(check_key)])
    for error_type in HTTPException, ClientDisconnect, MoerayError, Exception:
        app.add_exception_handler(error_type, _error_response)
    # The last of these sees a request first.
    if origins := router.settings.origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(RefuseWebPages, router.settings)
    app.add_middleware(LogRequests, router.request_metrics)

    def check_model(name: str | None) -> None:
        if name not in (None, model, checkpoint):
            raise NotFound(f"That model is not served here. This server has {model!r}.")

    @app.get("/health")
    async def health() -> Json:
        if router.admin.problem:
            raise Unavailable(router.admin.problem)
        return {"status": "ok"}

    @guarded.get("/metrics")
    def metrics() -> Response:
        text = generate_latest(router.registry) + router.pool_metrics.by_expert()
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @guarded.get("/metrics/targets")
    def targets(request: Request) -> list[Json]:
        """Lists the routers, for Prometheus' HTTP service discovery."""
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
        input_processor = router.generation.input_processor
        if isinstance(body, ChatBody):
            return ChatWriter(id, model, request, input_processor.grammars, bool(body.stream))
        texts = []
        if body.echo or request.logprobs is not None:
            read = partial(read_prompt_texts, input_processor.tokenizer, request, bool(body.echo))
            texts = await router.generation.read_again(request, read)
        return CompletionWriter(id, model, request, input_processor.tokenizer, texts)

    async def respond(body: CompletionBody | ChatBody, record: RequestRecord) -> Response:
        check_model(body.model)
        with validating():
            request = body.translate()
        if not body.stream:
            answers = await router.generation.complete(request, record)
            writer = await new_writer(body, request, record.id)
            return Response(
                await encode_whole(writer.whole, answers), media_type="application/json"
            )
        async with AsyncExitStack() as on_error:
            deltas = router.generation.generate(request, record)
            on_error.push_async_callback(deltas.aclose)
            # The status line waits for the first delta, so that a refusal gets its own code.
            first = await anext(deltas)
            writer = await new_writer(body, request, record.id)
            on_error.pop_all()
        events = stream_events(
            writer, first, deltas, body.stream_options or StreamOptions(), record
        )
        return EventStream(events, source=deltas)

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        body = _parse(CompletionBody, await _read_body(request))
        return await respond(body, request.state.record)

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        body = _parse(ChatBody, await _read_body(request))
        return await respond(body, request.state.record)

    @guarded.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        data = await _read_body(request)
        body = _parse(TokenizeBody, data)
        with validating():
            if body.prompt is None:
                prompt = _parse(ChatBody, data).translate()
            else:
                prompt = GenerationRequest(text=body.prompt)
        tokens = await router.generation.tokenize(prompt, body.add_special_tokens)
        return JSONResponse(
            {"tokens": tokens, "count": len(tokens), "max_model_len": max_model_len}
        )

    @guarded.post("/detokenize")
    async def detokenize(request: Request) -> Response:
        body = _parse(DetokenizeBody, await _read_body(request))
        return JSONResponse({"prompt": await router.generation.detokenize(body.tokens)})

    app.include_router(guarded)
    return app


async def _read_body(request: Request) -> bytes:
    """Reads the body within the size limits, and repairs what would stop the JSON parser."""
    body = bytearray()
    try:
        async for chunk in request.stream():
            body += chunk
            check_size(len(body))
        check_size(values=sum(map(body.count, b",[{")))  # one of these precedes each value
        # A file that was saved on Windows, and is posted as it is, begins with a byte order mark.
        return replace_lone_surrogate_escapes(bytes(body).removeprefix(codecs.BOM_UTF8))
    finally:
        body.clear()  # or the traceback of an upload that was broken off would keep it


def _parse(body_type: type[Parsed], data: bytes) -> Parsed:
    with validating():
        return body_type.model_validate_json(data)


async def _error_response(request: Request, error: Exception) -> Response:
    if isinstance(error, ClientDisconnect):
        return Response(status_code=CLIENT_LEFT)
    if isinstance(error, HTTPException):
        return error_response(HTTPStatus(error.status_code), error.detail)
    shown = presentable(error)
    return error_response(shown.http_status, str(shown), shown.code)
