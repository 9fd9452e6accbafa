"""What the blocking and the asyncio client share: the channel, the calls and their errors."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import grpc
import numpy as np
from numpy.typing import ArrayLike

from moeray.client import wire
from moeray.client.options import ChatOptions, Options, Prompt
from moeray.client.requests import MAX_INT32, build_message, building_request
from moeray.errors import InvalidRequest, from_grpc_status
from moeray.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from moeray.v1 import inference_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:9000"
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # or $https_proxy would get prompts meant for 127.0.0.1
]

_TLS_PREFIX = "tls://"
_GRPC_PORT_HINT = (
    f"Give the server's gRPC port as HOST:PORT, which by default is {DEFAULT_ADDRESS}."
)
# What gRPC says when it cannot connect, and what that means.
_CONNECTION_HINTS = {
    "Trying to connect an http1.x server": f"It speaks HTTP. {_GRPC_PORT_HINT}",
    "Expected SETTINGS frame": f"That is not gRPC, and may be the HTTP port. {_GRPC_PORT_HINT}",
    "Connection refused": "Nothing listens there. Is `moeray serve` running?",
}


class BaseClient:
    """The base of both clients. It builds each request and starts its call.

    A call's result is the response with `grpc`, and an awaitable of it with `grpc.aio`.
    """

    _grpc: Any  # grpc, or grpc.aio

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        timeout: float | None = None,
        api_key: str | None = None,
        admin_key: str | None = None,
    ) -> None:
        if address.startswith(("http://", "https://")):
            raise InvalidRequest(f"{address} is an HTTP address. {_GRPC_PORT_HINT}")
        if address.startswith(_TLS_PREFIX):
            target = address.removeprefix(_TLS_PREFIX)
            credentials = grpc.ssl_channel_credentials()
            self._channel = self._grpc.secure_channel(target, credentials, _CHANNEL_OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(address, _CHANNEL_OPTIONS)
        self._address = address
        self._inference: Any = inference_pb2_grpc.InferenceServiceStub(self._channel)
        self._admin: Any = admin_pb2_grpc.AdminServiceStub(self._channel)
        self._inference_options = {
            "timeout": timeout,
            "metadata": _key_metadata(api_key, "MOERAY_API_KEY"),
        }
        self._admin_options = {
            "timeout": timeout,
            "metadata": _key_metadata(admin_key, "MOERAY_ADMIN_KEY"),
        }

    def _generate(self, prompts: Sequence[Prompt], options: Options) -> Any:
        request = build_message(pb.GenerateRequest, prompts, options)
        return self._inference.Generate(request, **self._inference_options)

    def _stream(self, prompt: Prompt, options: Options) -> Any:
        request = build_message(pb.GenerateStreamRequest, [prompt], options)
        return self._inference.GenerateStream(request, **self._inference_options)

    def _tokenize(self, prompt: Prompt, options: ChatOptions) -> Any:
        request = build_message(pb.TokenizeRequest, [prompt], options)
        return self._inference.Tokenize(request, **self._inference_options)

    def _detokenize(self, token_ids: Sequence[int]) -> Any:
        with building_request():
            request = pb.DetokenizeRequest(token_ids=token_ids)
        return self._inference.Detokenize(request, **self._inference_options)

    def _forward(self, layer: int, hidden_states: ArrayLike) -> Any:
        with building_request():
            tensor = wire.encode_tensor(np.asarray(hidden_states, np.float32))
            request = pb.ForwardRequest(layer=layer, hidden_states=tensor)
        return self._inference.Forward(request, **self._inference_options)

    def _run_experts(
        self, layer: int, hidden: ArrayLike, experts: ArrayLike, weights: ArrayLike
    ) -> Any:
        with building_request():
            # An id beyond int32 must stay out of range, and not wrap round to a valid one.
            ids = np.asarray(experts).astype(np.int64, casting="safe").clip(-1, MAX_INT32)
            request = pb.RunExpertsRequest(
                layer=layer,
                hidden_states=wire.encode_tensor(np.asarray(hidden, np.float32)),
                experts=wire.encode_tensor(ids.astype(np.int32)),
                weights=wire.encode_tensor(np.asarray(weights, np.float32)),
            )
        return self._inference.RunExperts(request, **self._inference_options)

    def _call_admin(self, method: str, **fields: Any) -> Any:
        with building_request():
            if (loads := fields.get("loads")) is not None:
                fields["loads"] = wire.encode_tensor(np.asarray(loads, np.float32))
            request = getattr(admin_pb2, f"{method}Request")(**fields)
        return getattr(self._admin, method)(request, **self._admin_options)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        """Turns gRPC's errors into MoerayErrors."""
        try:
            yield
        except grpc.RpcError as error:
            message = error.details() or error.code().name
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                message = f"The server at {self._address} is unavailable: {_explain(message)}"
            raise from_grpc_status(error.code(), message) from None


def _explain(message: str) -> str:
    for words, hint in _CONNECTION_HINTS.items():
        if words in message:
            return hint
    return message


def _key_metadata(key: str | None, variable: str) -> tuple[tuple[str, str], ...]:
    """Returns the metadata that carries `key`, or else the environment `variable`'s value."""
    key = (key or os.environ.get(variable, "")).strip()
    if not key:
        return ()
    if not re.fullmatch(r"[!-~]+", key):
        raise InvalidRequest("A key must be printable ASCII, without spaces.")
    return (("authorization", f"Bearer {key}"),)
