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
    from router_service.router import Router

_SERVICES = ("", "moeray.v1.InferenceService", "moeray.v1.AdminService")
_WATCH_SECONDS = 0.25
_HealthResponse = health_pb2.HealthCheckResponse


class StatusSent(Exception):
    """The exception that ends a failed call, after its status is set and it is logged.

    Serve sends the status only if the handler raises.
    """


def is_worth_logging(record: logging.LogRecord) -> bool:
    """Filters Serve's log, which would otherwise get two tracebacks for each refused call."""
    error = record.exc_info[1] if record.exc_info else None
    return not isinstance(getattr(error, "original_exception", error), StatusSent)


class GrpcContext(Protocol):
    """The part of Serve's gRPC context that the handlers use."""

    def trailing_metadata(self) -> list[tuple[str, str]]: ...
    def invocation_metadata(self) -> list[tuple[str, str]]: ...
    def set_code(self, code: grpc.StatusCode) -> None: ...
    def set_details(self, details: str) -> None: ...


class GrpcApi:
    """The handlers of the inference, admin and health services.

    Serve passes the context only to a parameter named `grpc_context`.
    """

    def __init__(self, router: "Router") -> None:
        self.router = router
        access = Access(router.settings)
        self._user_call = partial(self._handling, access.check_user)
        self._admin_call = partial(self._handling, access.check_admin)

    async def Generate(
        self, request: pb.GenerateRequest, grpc_context: GrpcContext
    ) -> pb.GenerateResponse:
        with self._user_call(request, grpc_context) as record:
            answers = await self.router.generation.complete(request_from_message(request), record)
            return await encode_whole(wire.encode_generations, answers)

    async def GenerateStream(
        self, request: pb.GenerateStreamRequest, grpc_context: GrpcContext
    ) -> AsyncIterator[pb.GenerateStreamResponse]:
        with self._user_call(request, grpc_context) as record:
            async with aclosing(
                self.router.generation.generate(request_from_message(request), record)
            ) as deltas:
                async for delta in deltas:
                    encoded = await encode_delta(wire.encode_generation, delta)
                    yield pb.GenerateStreamResponse(generation=encoded)

    async def Tokenize(
        self, request: pb.TokenizeRequest, grpc_context: GrpcContext
    ) -> pb.TokenizeResponse:
        with self._user_call(request, grpc_context):
            return pb.TokenizeResponse(
                token_ids=await self.router.generation.tokenize(request_from_message(request))
            )

    async def Detokenize(
        self, request: pb.DetokenizeRequest, grpc_context: GrpcContext
    ) -> pb.DetokenizeResponse:
        with self._user_call(request, grpc_context):
            check_size(values=len(request.token_ids))
            return pb.DetokenizeResponse(
                text=await self.router.generation.detokenize(list(request.token_ids))
            )

    async def Forward(
        self, request: pb.ForwardRequest, grpc_context: GrpcContext
    ) -> pb.ForwardResponse:
        with self._user_call(request, grpc_context):
            hidden = wire.decode_tensor(request.hidden_states)
            layer = await self.router.layers.forward(request.layer, hidden)
            return await encode_tensors(wire.encode_layer_output, layer)

    async def RunExperts(
        self, request: pb.RunExpertsRequest, grpc_context: GrpcContext
    ) -> pb.RunExpertsResponse:
        def encode(layer: LayerOutput) -> pb.RunExpertsResponse:
            return pb.RunExpertsResponse(output=wire.encode_tensor(layer.output))

        with self._user_call(request, grpc_context):
            tensors = map(
                wire.decode_tensor, (request.hidden_states, request.experts, request.weights)
            )
            return await encode_tensors(
                encode, await self.router.layers.forward(request.layer, *tensors)
            )

    async def GetStatus(
        self, request: admin_pb2.GetStatusRequest, grpc_context: GrpcContext
    ) -> admin_pb2.GetStatusResponse:
        with self._admin_call(request, grpc_context):
            return wire.encode_status(self.router.admin.status())

    async def GetLoad(
        self, request: admin_pb2.GetLoadRequest, grpc_context: GrpcContext
    ) -> admin_pb2.GetLoadResponse:
        with self._admin_call(request, grpc_context):
            return wire.encode_load(self.router.admin.load())

    async def Scale(
        self, request: admin_pb2.ScaleRequest, grpc_context: GrpcContext
    ) -> admin_pb2.ScaleResponse:
        with self._admin_call(request, grpc_context):
            await self.router.admin.scale(request.actors)
            return admin_pb2.ScaleResponse()

    async def Drain(
        self, request: admin_pb2.DrainRequest, grpc_context: GrpcContext
    ) -> admin_pb2.DrainResponse:
        with self._admin_call(request, grpc_context):
            await self.router.admin.drain(request.actor)
            return admin_pb2.DrainResponse()

    async def Rebalance(
        self, request: admin_pb2.RebalanceRequest, grpc_context: GrpcContext
    ) -> admin_pb2.RebalanceResponse:
        with self._admin_call(request, grpc_context):
            loads = wire.decode_tensor(request.loads) if request.HasField("loads") else None
            result = await self.router.admin.rebalance(loads, request.dry_run)
            return admin_pb2.RebalanceResponse(**asdict(result))

    async def Check(self, request: Any, grpc_context: GrpcContext) -> Any:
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
            health = self._health(request.service)
            if health != sent:
                sent = health
                yield health
            await asyncio.sleep(_WATCH_SECONDS)

    @contextmanager
    def _handling(
        self, check: Callable[[str | None], None], request: Message | Unparsed, context: GrpcContext
    ) -> Iterator[RequestRecord]:
        """Checks a call's key and size, reports its errors, and logs it."""
        name = request.name if isinstance(request, Unparsed) else request.DESCRIPTOR.name
        given_id = dict(context.trailing_metadata()).get("request_id")  # Serve has put it there
        record = RequestRecord(request_id(given_id), f"gRPC {name.removesuffix('Request')}")
        record.grpc_status = grpc.StatusCode.CANCELLED.name  # unless the call gets to its end
        try:
            check(dict(context.invocation_metadata()).get("authorization"))
            if isinstance(request, Unparsed):
                raise InvalidRequest(request.reason)
            yield record
            record.status = HTTPStatus.OK
            record.grpc_status = grpc.StatusCode.OK.name
        except Exception as error:
            shown = presentable(error)
            record.status = shown.http_status
            record.grpc_status = shown.grpc_status.name
            _fail(context, shown)
        finally:
            log_request(record, self.router.request_metrics)

    def _health(self, service: str) -> Any:
        if service not in _SERVICES:
            return _HealthResponse(status=_HealthResponse.SERVICE_UNKNOWN)
        return _HealthResponse(
            status=_HealthResponse.NOT_SERVING
            if self.router.admin.problem
            else _HealthResponse.SERVING
        )


def _fail(context: GrpcContext, error: MoerayError) -> NoReturn:
    """Ends the call. Serve logs the exception, so it omits the message, which may quote prompts."""
    context.set_code(error.grpc_status)
    context.set_details(str(error))
    raise StatusSent(error.grpc_status.name) from None
