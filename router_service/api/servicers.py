"""Registers the gRPC services with Serve, so that no oversized request is ever parsed.

gRPC has one size limit for all methods, and that has to let hidden states through.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message

from moeray.errors import InvalidRequest
from moeray.text.request import check_size
from moeray.v1 import admin_pb2, inference_pb2

SERVICERS = [
    f"{__name__}.add_services",
    "grpc_health.v1.health_pb2_grpc.add_HealthServicer_to_server",
]
_WITH_TENSORS = "Forward", "RunExperts"


@dataclass(frozen=True)
class Unparsed:
    """What a handler gets in place of a bad request. A parser that raised would give INTERNAL."""

    name: str  # of the message's type
    reason: str


def add_services(servicer: Any, server: Any) -> None:
    for module in inference_pb2, admin_pb2:
        (service,) = module.DESCRIPTOR.services_by_name.values()
        handlers: dict[str, Any] = {}
        for method in service.methods:
            kind = getattr(module, method.input_type.name)
            streams = method.server_streaming
            handler = (
                grpc.unary_stream_rpc_method_handler
                if streams
                else grpc.unary_unary_rpc_method_handler
            )
            parse = partial(_parse, kind, method.name in _WITH_TENSORS)
            handlers[method.name] = handler(getattr(servicer, method.name), parse)
        server.add_generic_rpc_handlers(
            (grpc.method_handlers_generic_handler(service.full_name, handlers),)
        )


def _parse(kind: type[Message], may_be_large: bool, data: bytes) -> Message | Unparsed:
    name = kind.DESCRIPTOR.name
    try:
        check_size(0 if may_be_large else len(data))
        return kind.FromString(data)
    except InvalidRequest as error:
        return Unparsed(name, str(error))
    except DecodeError:
        return Unparsed(name, f"The request is not a valid {name}.")
