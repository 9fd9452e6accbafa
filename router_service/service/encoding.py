"""Encodes a small result on the event loop, and a large one on a thread so streams go on."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TypeVar

from moeray.results import Generation, LayerOutput
from router_service.service.whole_answers import WholeAnswers

Encoded = TypeVar("Encoded")

_MAX_ENTRIES_ON_LOOP = 16
_MAX_BYTES_ON_LOOP = 1 << 20


async def encode_delta(encode: Callable[[Generation], Encoded], delta: Generation) -> Encoded:
    num_entries = len(delta.prompt_logprobs)
    if delta.routed_experts is not None:
        num_entries += len(delta.routed_experts)
    if num_entries > _MAX_ENTRIES_ON_LOOP:
        return await asyncio.to_thread(encode, delta)
    return encode(delta)


async def encode_whole(
    encode: Callable[[Iterable[Generation]], Encoded], answers: WholeAnswers
) -> Encoded:
    if answers.is_large:
        return await asyncio.to_thread(encode, answers)
    return encode(answers)


async def encode_tensors(encode: Callable[[LayerOutput], Encoded], layer: LayerOutput) -> Encoded:
    if layer.output.nbytes > _MAX_BYTES_ON_LOOP:
        return await asyncio.to_thread(encode, layer)
    return encode(layer)
