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
    """What a handler gets in place of a message that is too large or malformed.

    Raising in the deserializer would give the client INTERNAL, and not the reason.
    """

    name: str  # of the message's type
    reason: str


def add_services(servicer: Any, server: Any) -> None:
    """Registers the inference and admin services. Users' Serve configs name this function."""
    for module in inference_pb2, admin_pb2:
        (service,) = module.DESCRIPTOR.services_by_name.values()
        handlers: dict[str, Any] = {}
        for method in service.methods:
            message_type = getattr(module, method.input_type.name)
            parse = partial(_parse, message_type, method.name in _WITH_TENSORS)
            handle = getattr(servicer, method.name)
            if method.server_streaming:
                handlers[method.name] = grpc.unary_stream_rpc_method_handler(handle, parse)
            else:
                handlers[method.name] = grpc.unary_unary_rpc_method_handler(handle, parse)
        server.add_generic_rpc_handlers(
            (grpc.method_handlers_generic_handler(service.full_name, handlers),)
        )


def _parse(message_type: type[Message], may_be_large: bool, data: bytes) -> Message | Unparsed:
    name = message_type.DESCRIPTOR.name
    try:
        if not may_be_large:
            check_size(len(data))
        return message_type.FromString(data)
    except InvalidRequest as error:
        return Unparsed(name, str(error))
    except DecodeError:
        return Unparsed(name, f"The request is not a valid {name}.")
