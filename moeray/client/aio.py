"""The asyncio client for a moeray server's gRPC port."""

from collections.abc import AsyncGenerator, Sequence
from typing import Self, Unpack

import grpc
import numpy as np
from numpy.typing import ArrayLike, NDArray

from moeray.client import wire
from moeray.client.base import BaseClient
from moeray.client.options import ChatOptions, Options, Prompt
from moeray.client.requests import check_one_answer
from moeray.results import Generation, LayerOutput, Load, Rebalance, Status


class AsyncClient(BaseClient):
    """The `Client` for asyncio, with the same methods. Create it in the loop that will use it."""

    _grpc = grpc.aio

    async def generate(self, prompt: Prompt, **options: Unpack[Options]) -> Generation:
        check_one_answer(options)
        return (await self.generate_many([prompt], **options))[0]

    async def generate_many(
        self, prompts: Sequence[Prompt], **options: Unpack[Options]
    ) -> list[Generation]:
        with self._translating_errors():
            return wire.decode_generations(await self._generate(prompts, options))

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
            response = await self._run_experts(layer, hidden_states, experts, weights)
            return wire.decode_tensor(response.output).copy()

    async def status(self) -> Status:
        with self._translating_errors():
            return wire.decode_status(await self._call_admin("GetStatus"))

    async def load(self) -> Load:
        with self._translating_errors():
            return wire.decode_load(await self._call_admin("GetLoad"))

    async def scale(self, actors: int) -> None:
        with self._translating_errors():
            await self._call_admin("Scale", actors=actors)

    async def drain(self, actor: int) -> None:
        with self._translating_errors():
            await self._call_admin("Drain", actor=actor)

    async def rebalance(
        self, loads: ArrayLike | None = None, *, dry_run: bool = False
    ) -> Rebalance:
        with self._translating_errors():
            response = await self._call_admin("Rebalance", loads=loads, dry_run=dry_run)
            return wire.decode_rebalance(response)

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
