"""Hands tables to the routers, and knows which table each has."""

import asyncio
from contextlib import suppress
from typing import NamedTuple

from expert_actors.pool.cluster import Clock
from expert_actors.table import PoolTable

ABSENT_SECONDS = 2.5  # a router that has not polled for this long is taken to be gone
_POLL_SECONDS = 1.0
_POLL_SECONDS_IN_REPAIR = 0.2  # routers then wait to hear of its progress


class _Poll(NamedTuple):
    """A router's latest request for a table."""

    version: int  # of the table that it had
    time: float


class TablePublisher:
    """Keeps the latest table, and answers the routers' long polls for it."""

    def __init__(self, clock: Clock) -> None:
        self.table: PoolTable | None = None
        self._clock = clock
        self._polls: dict[str, _Poll] = {}  # by router
        self._changed = asyncio.Event()

    def publish(self, table: PoolTable) -> None:
        self.table = table
        self._changed.set()
        self._changed = asyncio.Event()

    async def read(self, router: str, version: int) -> PoolTable | None:
        """The table, as soon as it is newer than `version`. None if it is not within a second."""
        self._polls[router] = _Poll(version, self._clock())
        if not self._newer_than(version):
            in_repair = self.table and not self.table.placement.any(axis=0).all()
            with suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS_IN_REPAIR if in_repair else _POLL_SECONDS):
                    await self._changed.wait()
        return self._newer_than(version)

    async def wait_until_read(self) -> None:
        """Waits until every router has the latest table.

        A router that has gone quiet is not waited for. If it returns, actors refuse its hops.
        """
        while self.table:
            recently = self._clock() - ABSENT_SECONDS
            self._polls = {r: poll for r, poll in self._polls.items() if poll.time > recently}
            if all(poll.version >= self.table.version for poll in self._polls.values()):
                return
            await asyncio.sleep(0.01)

    def _newer_than(self, version: int) -> PoolTable | None:
        if self.table and self.table.version > version:
            return self.table
        return None
