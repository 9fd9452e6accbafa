"""The gRPC methods. Ray Serve calls the deployment's method that has the RPC's name."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import asdict
from functools import partial
from http import HTTPStatus
from typing import TYPE_CHECKING, Any, NoReturn, Protocol

import grpc
from google.protobuf.message import Message
from grpc_health.v1 import health_pb2

from moeray.client import wire
from moeray.errors import InvalidRequest, MoerayError, NotFound, presentable
from moeray.results import LayerOutput
from moeray.text.request import (
    check_size,
)
from moeray.text.translation import request_from_message
from moeray.v1 import admin_pb2
from moeray.v1 import inference_pb2 as pb
from router_service.api.servicers import Unparsed
from router_service.service.access import Access
from router_service.service.encoding import encode_delta, encode_tensors, encode_whole
from router_service.service.request_log import RequestRecord, log_request, request_id

if TYPE_CHECKING:  # the launcher imports this module, and has no use for torch
    from router_service.router import Admin

_SERVICES = ("", "moeray.v1.InferenceService", "moeray.v1.AdminService")
_WATCH_SECONDS = 0.25
_Health = health_pb2.HealthCheckResponse


class StatusSent(Exception):
    """Ends a call whose status is set, and which has been logged. Serve sends none without it."""


def is_worth_logging(record: logging.LogRecord) -> bool:
    """A filter for Serve's log, which would get two tracebacks for each refused call."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(getattr(error, "original_exception", error), StatusSent)


class Context(Protocol):
    def trailing_metadata(self) -> list[tuple[str, str]]: ...
    def invocation_metadata(self) -> list[tuple[str, str]]: ...
    def set_code(self, code: grpc.StatusCode) -> None: ...
    def set_details(self, details: str) -> None: ...


class GrpcApi:
    """Serve passes the context only to a parameter named `grpc_context`."""

    def __init__(self, admin: "Admin") -> None:
        self.service = admin.service
        self.admin = admin
        access = Access(admin.settings)
        self._user = partial(self._guarded, access.check_user)
        self._operator = partial(self._guarded, access.check_admin)

    async def Generate(
        self, request: pb.GenerateRequest, grpc_context: Context
    ) -> pb.GenerateResponse:
        with self._user(request, grpc_context) as record:
            answers = await self.service.complete(request_from_message(request), record)
            return await encode_whole(wire.encode_generations, answers)

    async def GenerateStream(
        self, request: pb.GenerateStreamRequest, grpc_context: Context
    ) -> AsyncIterator[pb.GenerateStreamResponse]:
        with self._user(request, grpc_context) as record:
            async with aclosing(
                self.service.generate(request_from_message(request), record)
            ) as deltas:
                async for delta in deltas:
                    encoded = await encode_delta(wire.encode_generation, delta)
                    yield pb.GenerateStreamResponse(generation=encoded)

    async def Tokenize(
        self, request: pb.TokenizeRequest, grpc_context: Context
    ) -> pb.TokenizeResponse:
        with self._user(request, grpc_context):
            return pb.TokenizeResponse(
                token_ids=await self.service.tokenize(request_from_message(request))
            )

    async def Detokenize(
        self, request: pb.DetokenizeRequest, grpc_context: Context
    ) -> pb.DetokenizeResponse:
        with self._user(request, grpc_context):
            check_size(values=len(request.token_ids))
            return pb.DetokenizeResponse(
                text=await self.service.detokenize(list(request.token_ids))
            )

    async def Forward(
        self, request: pb.ForwardRequest, grpc_context: Context
    ) -> pb.ForwardResponse:
        with self._user(request, grpc_context):
            hidden = wire.decode_tensor(request.hidden_states)
            layer = await self.service.mix(request.layer, hidden)
            return await encode_tensors(wire.encode_layer_output, layer)

    async def RunExperts(
        self, request: pb.RunExpertsRequest, grpc_context: Context
    ) -> pb.RunExpertsResponse:
        def encode(layer: LayerOutput) -> pb.RunExpertsResponse:
            return pb.RunExpertsResponse(output=wire.encode_tensor(layer.output))

        with self._user(request, grpc_context):
            tensors = map(
                wire.decode_tensor, (request.hidden_states, request.experts, request.weights)
            )
            return await encode_tensors(encode, await self.service.mix(request.layer, *tensors))

    async def GetStatus(
        self, request: admin_pb2.GetStatusRequest, grpc_context: Context
    ) -> admin_pb2.GetStatusResponse:
        with self._operator(request, grpc_context):
            return wire.encode_status(self.admin.status())

    async def GetLoad(
        self, request: admin_pb2.GetLoadRequest, grpc_context: Context
    ) -> admin_pb2.GetLoadResponse:
        with self._operator(request, grpc_context):
            return wire.encode_load(self.admin.load())

    async def Scale(
        self, request: admin_pb2.ScaleRequest, grpc_context: Context
    ) -> admin_pb2.ScaleResponse:
        with self._operator(request, grpc_context):
            await self.admin.scale(request.actors)
            return admin_pb2.ScaleResponse()

    async def Drain(
        self, request: admin_pb2.DrainRequest, grpc_context: Context
    ) -> admin_pb2.DrainResponse:
        with self._operator(request, grpc_context):
            await self.admin.pool.drain(request.actor)
            return admin_pb2.DrainResponse()

    async def Rebalance(
        self, request: admin_pb2.RebalanceRequest, grpc_context: Context
    ) -> admin_pb2.RebalanceResponse:
        with self._operator(request, grpc_context):
            loads = wire.decode_tensor(request.loads) if request.HasField("loads") else None
            result = await self.admin.rebalance(loads, request.dry_run)
            return admin_pb2.RebalanceResponse(**asdict(result))

    async def Check(self, request: Any, grpc_context: Context) -> Any:
        if request.service not in _SERVICES:
            _fail(grpc_context, NotFound("There is no such service."))
        return self._health(request.service)

    async def List(self, request: Any) -> Any:
        return health_pb2.HealthListResponse(
            statuses={name: self._health(name) for name in _SERVICES}
        )

    async def Watch(self, request: Any) -> AsyncIterator[Any]:
        sent = None
        while True:
            if (health := self._health(request.service)) != sent:
                yield (sent := health)
            await asyncio.sleep(_WATCH_SECONDS)

    @contextmanager
    def _guarded(
        self, check: Callable[[str | None], None], request: Message | Unparsed, context: Context
    ) -> Iterator[RequestRecord]:
        """Checks a call's key and size, reports its errors, and logs it."""
        name = request.name if isinstance(request, Unparsed) else request.DESCRIPTOR.name
        given_id = dict(context.trailing_metadata()).get("request_id")  # Serve has put it there
        record = RequestRecord(request_id(given_id), f"gRPC {name.removesuffix('Request')}")
        record.grpc_status = grpc.StatusCode.CANCELLED.name
        try:
            check(dict(context.invocation_metadata()).get("authorization"))
            if isinstance(request, Unparsed):
                raise InvalidRequest(request.reason)
            yield record
            record.status, record.grpc_status = HTTPStatus.OK, grpc.StatusCode.OK.name
        except Exception as error:
            shown = presentable(error)
            record.status, record.grpc_status = shown.http_status, shown.grpc_status.name
            _fail(context, shown)
        finally:
            log_request(record, self.service.metrics)

    def _health(self, service: str) -> Any:
        if service not in _SERVICES:
            return _Health(status=_Health.SERVICE_UNKNOWN)
        return _Health(status=_Health.NOT_SERVING if self.admin.problem else _Health.SERVING)


def _fail(context: Context, error: MoerayError) -> NoReturn:
    """Serve sees what is raised, so that must not be the message, which may quote the request."""
    context.set_code(error.grpc_status)
    context.set_details(str(error))
    raise StatusSent(error.grpc_status.name) from None
