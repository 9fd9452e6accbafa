"""Blocking and asyncio clients for a moeray server's gRPC port."""

import os
import re
from collections.abc import AsyncGenerator, Generator, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self, Unpack

import grpc
import numpy as np
from numpy.typing import ArrayLike, NDArray

from moeray.client import wire
from moeray.client.options import ChatOptions, Options, Prompt
from moeray.client.requests import MAX_INT32, build_message, building_request, check_one_answer
from moeray.errors import InvalidRequest, from_grpc_status
from moeray.results import Generation, LayerOutput, Load, Rebalance, Status
from moeray.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from moeray.v1 import inference_pb2 as pb

DEFAULT_ADDRESS = "127.0.0.1:9000"
_CHANNEL_OPTIONS = [
    ("grpc.max_receive_message_length", -1),
    ("grpc.enable_http_proxy", 0),  # or $https_proxy would get prompts meant for 127.0.0.1
]

_TLS = "tls://"
_GRPC_PORT_HINT = (
    f"Give the server's gRPC port as HOST:PORT, which by default is {DEFAULT_ADDRESS}."
)
# What gRPC says when it cannot connect, and what that means.
_CAUSES = {
    "Trying to connect an http1.x server": f"It speaks HTTP. {_GRPC_PORT_HINT}",
    "Expected SETTINGS frame": f"That is not gRPC, and may be the HTTP port. {_GRPC_PORT_HINT}",
    "Connection refused": "Nothing listens there. Is `moeray serve` running?",
}


class _Connection:
    """What the two clients have in common."""

    _channels: Any  # grpc, or grpc.aio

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
        if address.startswith(_TLS):
            trust = grpc.ssl_channel_credentials()
            self._channel = self._channels.secure_channel(
                address[len(_TLS) :], trust, _CHANNEL_OPTIONS
            )
        else:
            self._channel = self._channels.insecure_channel(address, _CHANNEL_OPTIONS)
        self._address = address
        self._inference: Any = inference_pb2_grpc.InferenceServiceStub(self._channel)
        self._admin: Any = admin_pb2_grpc.AdminServiceStub(self._channel)
        self._as_user = {"timeout": timeout, "metadata": _bearer(api_key, "MOERAY_API_KEY")}
        self._as_admin = {"timeout": timeout, "metadata": _bearer(admin_key, "MOERAY_ADMIN_KEY")}

    def _generate(self, prompts: Sequence[Prompt], options: Options) -> Any:
        request = build_message(pb.GenerateRequest, prompts, options)
        return self._inference.Generate(request, **self._as_user)

    def _stream(self, prompt: Prompt, options: Options) -> Any:
        request = build_message(pb.GenerateStreamRequest, [prompt], options)
        return self._inference.GenerateStream(request, **self._as_user)

    def _tokenize(self, prompt: Prompt, options: ChatOptions) -> Any:
        request = build_message(pb.TokenizeRequest, [prompt], options)
        return self._inference.Tokenize(request, **self._as_user)

    def _detokenize(self, token_ids: Sequence[int]) -> Any:
        with building_request():
            request = pb.DetokenizeRequest(token_ids=token_ids)
        return self._inference.Detokenize(request, **self._as_user)

    def _forward(self, layer: int, hidden_states: ArrayLike) -> Any:
        with building_request():
            tensor = wire.encode_tensor(np.asarray(hidden_states, np.float32))
            request = pb.ForwardRequest(layer=layer, hidden_states=tensor)
        return self._inference.Forward(request, **self._as_user)

    def _run_experts(
        self, layer: int, hidden: ArrayLike, experts: ArrayLike, weights: ArrayLike
    ) -> Any:
        with building_request():
            ids = np.asarray(experts).astype(np.int64, casting="safe").clip(-1, MAX_INT32)
            request = pb.RunExpertsRequest(
                layer=layer,
                hidden_states=wire.encode_tensor(np.asarray(hidden, np.float32)),
                experts=wire.encode_tensor(ids.astype(np.int32)),
                weights=wire.encode_tensor(np.asarray(weights, np.float32)),
            )
        return self._inference.RunExperts(request, **self._as_user)

    def _administer(self, method: str, **fields: Any) -> Any:
        with building_request():
            if (loads := fields.get("loads")) is not None:
                fields["loads"] = wire.encode_tensor(np.asarray(loads, np.float32))
            request = getattr(admin_pb2, f"{method}Request")(**fields)
        return getattr(self._admin, method)(request, **self._as_admin)

    @contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as error:
            message = error.details() or error.code().name
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                message = next(
                    (cause for sign, cause in _CAUSES.items() if sign in message), message
                )
                message = f"The server at {self._address} is unavailable: {message}"
            raise from_grpc_status(error.code(), message) from None


class Client(_Connection):
    """Talks to the server at `address`: HOST:PORT, or tls://HOST:PORT.

    `timeout` bounds each call, in seconds. The keys default to MOERAY_API_KEY and MOERAY_ADMIN_KEY.
    Calls raise a `MoerayError` when they fail. Threads may share a client.
    """

    _channels = grpc

    def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        """Continue text or token ids, or answer chat messages."""
        check_one_answer(options)
        return self.generate_many([prompt], **options)[0]

    def generate_many(
        self, prompts: Sequence[Prompt], **options: Unpack[Options]
    ) -> list[Generation]:
        """The `n` answers to the first of `prompts`, then those to the next."""
        with self._translating_errors():
            return _answers(self._generate(prompts, options))

    def stream(self, prompt: Prompt, **options: Unpack[Options]) -> Generator[Generation]:
        """Like `generate`, a token at a time. Closing the generator cancels the request."""
        call = self._stream(prompt, options)
        try:
            with self._translating_errors():
                for response in call:
                    yield wire.decode_generation(response.generation)
        finally:
            call.cancel()

    def tokenize(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> list[int]:
        """The tokens that `generate` would start from."""
        with self._translating_errors():
            return list(self._tokenize(prompt, options).token_ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """Their text, with any special tokens."""
        with self._translating_errors():
            return str(self._detokenize(token_ids).text)

    def forward(self, layer: int, hidden_states: ArrayLike) -> LayerOutput:
        """Send `hidden_states` [rows, hidden] through one layer's gate and experts."""
        with self._translating_errors():
            return wire.decode_layer_output(self._forward(layer, hidden_states))

    def run_experts(
        self, layer: int, hidden_states: ArrayLike, experts: ArrayLike, weights: ArrayLike
    ) -> NDArray[np.float32]:
        """The sum of each row's `experts` [rows, top_k] by their `weights`, with no gate."""
        with self._translating_errors():
            answer = self._run_experts(layer, hidden_states, experts, weights)
            return wire.decode_tensor(answer.output).copy()

    def status(self) -> Status:
        """Describe the model and the expert actors."""
        with self._translating_errors():
            return wire.decode_status(self._administer("GetStatus"))

    def load(self) -> Load:
        """The tokens that each expert has had."""
        with self._translating_errors():
            return wire.decode_load(self._administer("GetLoad"))

    def scale(self, actors: int) -> None:
        """Grow or shrink the pool while it serves. Returns when the experts have moved."""
        with self._translating_errors():
            self._administer("Scale", actors=actors)

    def drain(self, actor: int) -> None:
        """Move an actor's experts elsewhere and end it, which leaves the pool one smaller."""
        with self._translating_errors():
            self._administer("Drain", actor=actor)

    def rebalance(self, loads: ArrayLike | None = None, *, dry_run: bool = False) -> Rebalance:
        """Balance for `loads` [layers, experts], or by default for the recent load."""
        with self._translating_errors():
            answer = self._administer("Rebalance", loads=loads, dry_run=dry_run)
            return wire.decode_rebalance(answer)

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio. Create it inside the event loop that will use it."""

    _channels = grpc.aio

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        check_one_answer(options)
        return (await self.generate_many([prompt], **options))[0]

    async def generate_many(
        self, prompts: Sequence[Prompt], **options: Unpack[Options]
    ) -> list[Generation]:
        with self._translating_errors():
            return _answers(await self._generate(prompts, options))

    async def stream(
        self, prompt: Prompt, **options: Unpack[Options]
    ) -> AsyncGenerator[Generation]:
        call = self._stream(prompt, options)
        try:
            with self._translating_errors():
                async for response in call:
                    yield wire.decode_generation(response.generation)
        finally:
            call.cancel()

    async def tokenize(self, prompt: Prompt, **options: Unpack[ChatOptions]) -> list[int]:
        with self._translating_errors():
            return list((await self._tokenize(prompt, options)).token_ids)

    async def detokenize(self, token_ids: Sequence[int]) -> str:
        with self._translating_errors():
            return str((await self._detokenize(token_ids)).text)

    async def forward(self, layer: int, hidden_states: ArrayLike) -> LayerOutput:
        with self._translating_errors():
            return wire.decode_layer_output(await self._forward(layer, hidden_states))

    async def run_experts(
        self, layer: int, hidden_states: ArrayLike, experts: ArrayLike, weights: ArrayLike
    ) -> NDArray[np.float32]:
        with self._translating_errors():
            answer = await self._run_experts(layer, hidden_states, experts, weights)
            return wire.decode_tensor(answer.output).copy()

    async def status(self) -> Status:
        with self._translating_errors():
            return wire.decode_status(await self._administer("GetStatus"))

    async def load(self) -> Load:
        with self._translating_errors():
            return wire.decode_load(await self._administer("GetLoad"))

    async def scale(self, actors: int) -> None:
        with self._translating_errors():
            await self._administer("Scale", actors=actors)

    async def drain(self, actor: int) -> None:
        with self._translating_errors():
            await self._administer("Drain", actor=actor)

    async def rebalance(
        self, loads: ArrayLike | None = None, *, dry_run: bool = False
    ) -> Rebalance:
        with self._translating_errors():
            answer = await self._administer("Rebalance", loads=loads, dry_run=dry_run)
            return wire.decode_rebalance(answer)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _bearer(key: str | None, variable: str) -> tuple[tuple[str, str], ...]:
    if not (key := (key or os.environ.get(variable, "")).strip()):
        return ()
    if not re.fullmatch(r"[!-~]+", key):
        raise InvalidRequest("A key must be printable ASCII, without spaces.")
    return (("authorization", f"Bearer {key}"),)


def _answers(response: pb.GenerateResponse) -> list[Generation]:
    return list(map(wire.decode_generation, [response.generation, *response.more_generations]))
