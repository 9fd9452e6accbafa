"""The servers that can be measured. Each streams a greedy answer that ignores end-of-text."""

import json
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import httpx

from moeray import AsyncClient, MoerayError, Unavailable


@dataclass(frozen=True)
class Timing:
    """When one answer's first and last tokens came, and how many it had."""

    first_token_at: float
    last_token_at: float
    tokens: int


class Target(Protocol):
    """A server under measurement."""

    async def model(self) -> str: ...
    async def complete(self, prompt: list[int], max_tokens: int) -> Timing: ...
    async def close(self) -> None: ...


def connect(address: str) -> Target:
    if address.startswith(("http://", "https://")):
        return HttpTarget(address)
    return GrpcTarget(address)


class GrpcTarget:
    """A moeray server, reached over gRPC."""

    def __init__(self, address: str) -> None:
        self._client = AsyncClient(address)

    async def model(self) -> str:
        return (await self._client.status()).model

    async def complete(self, prompt: list[int], max_tokens: int) -> Timing:
        deltas = self._client.stream(
            prompt,
            max_tokens=max_tokens,
            ignore_eos=True,
            temperature=0,
            cache_salt=secrets.token_hex(8),
        )
        times = [time.perf_counter() async for _ in deltas]
        return Timing(times[0], times[-1], len(times))

    async def close(self) -> None:
        await self._client.close()


class HttpTarget:
    """Any server with OpenAI's /v1/completions."""

    def __init__(self, url: str) -> None:
        self._url = url.rstrip("/").removesuffix("/completions").removesuffix("/v1") + "/v1"
        self._client = httpx.AsyncClient(timeout=httpx.Timeout(None, connect=10), trust_env=False)
        if key := os.environ.get("MOERAY_API_KEY"):
            self._client.headers["authorization"] = f"Bearer {key}"
        self._model = ""

    async def model(self) -> str:
        with self._reporting_errors():
            response = await self._client.get(f"{self._url}/models")
            card = response.raise_for_status().json()["data"][0]
            self._model = str(card["id"])
            # Ours says which checkpoint is behind a served name.
            return str(card["root"]) if card.get("owned_by") == "moeray" else self._model

    async def complete(self, prompt: list[int], max_tokens: int) -> Timing:
        if not self._model:
            await self.model()
        body = {
            "model": self._model,
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "cache_salt": secrets.token_hex(8),  # so that no prefix cache has seen the prompt
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        times = []
        tokens = 0
        with self._reporting_errors():
            async with self._client.stream("POST", f"{self._url}/completions", json=body) as reply:
                if reply.is_error:
                    detail = (await reply.aread()).decode(errors="replace")[:300]
                    raise MoerayError(f"The server answered {reply.status_code}: {detail}")
                async for line in reply.aiter_lines():
                    data = line.removeprefix("data:").strip()
                    if not line.startswith("data:") or data == "[DONE]":
                        continue
                    event = json.loads(data)
                    if event.get("choices"):
                        times.append(time.perf_counter())
                    tokens = (event.get("usage") or {}).get("completion_tokens", tokens)
            # A server may put several tokens in one event, so its own count comes first.
            return Timing(times[0], times[-1], tokens or len(times))

    async def close(self) -> None:
        await self._client.aclose()

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise Unavailable(f"Cannot use {self._url}: {error}") from None
        except (LookupError, TypeError, ValueError):
            raise MoerayError(f"{self._url} does not answer in OpenAI's format.") from None
