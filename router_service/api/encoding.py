"""Keeps the encoding of large answers from stalling the other streams."""

import asyncio
from collections.abc import Callable, Iterable
from typing import TypeVar

from moeray.results import Generation
from router_service.service.whole_answers import WholeAnswers

Encoded = TypeVar("Encoded")

_MOST_ENTRIES_ON_LOOP = 16


async def encode_delta(encode: Callable[[Generation], Encoded], delta: Generation) -> Encoded:
    routed = 0 if delta.routed_experts is None else len(delta.routed_experts)
    is_large = len(delta.prompt_logprobs) + routed > _MOST_ENTRIES_ON_LOOP
    return await asyncio.to_thread(encode, delta) if is_large else encode(delta)


async def encode_whole(
    encode: Callable[[Iterable[Generation]], Encoded], answers: WholeAnswers
) -> Encoded:
    return await asyncio.to_thread(encode, answers) if answers.is_large else encode(answers)
