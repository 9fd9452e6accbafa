"""Counts the work that has been let in, and refuses more when that is enough."""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from moeray.errors import InvalidRequest, Overloaded, Unavailable
from moeray.text.request import MAX_MESSAGE_BYTES

_LAST_WRITE_SECONDS = 2.0  # a request leaves just before its last bytes are written


class Admission:
    """The router's admission control. Each answer takes one place. It lives on the event loop."""

    def __init__(self, max_requests: int, on_overload: Callable[[], None] = lambda: None) -> None:
        self.problem: str | None = None  # why nothing more is let in
        self._max_requests = max_requests
        self._on_overload = on_overload
        self._requests = self._answers = self._bytes = 0

    @contextmanager
    def admit(self, answers: int = 1) -> Iterator[None]:
        """Hold places during the block.

        Against a request for one answer, each other request counts once. So a few requests with a
        large `n` cannot keep it out.
        """
        if self.problem:
            raise Unavailable(self.problem)
        if answers > self._max_requests:
            raise InvalidRequest(f"This server takes at most {self._max_requests} answers at once.")
        taken = self._requests if answers == 1 else self._answers
        if taken + answers > self._max_requests:
            self._on_overload()
            raise Overloaded(f"The queue is full, with {taken} requests. Try again later.")
        self._requests += 1
        self._answers += answers
        try:
            yield
        finally:
            self._requests -= 1
            self._answers -= answers

    @contextmanager
    def holding(self, size: int) -> Iterator[None]:
        """Count the bytes of hidden states, or of a long prompt that waits to be tokenised."""
        if size and self._bytes + size > MAX_MESSAGE_BYTES:
            self._on_overload()
            raise Overloaded(
                "The queue is full of other requests' hidden states and long prompts. "
                "Try again later."
            )
        self._bytes += size
        try:
            yield
        finally:
            self._bytes -= size

    async def close(self, timeout: float) -> None:
        """Let no more in, and wait for those that are."""
        self.problem = "The server is shutting down."
        deadline = time.monotonic() + timeout
        had_work = self._requests > 0
        while self._requests and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
        await asyncio.sleep(_LAST_WRITE_SECONDS if had_work else 0.1)
