"""Hands tables to the routers, and knows which table each has."""

import asyncio
import time
from contextlib import suppress

from expert_actors.table import PoolTable

POLL_SECONDS = 1.0
ABSENT_SECONDS = 2.5
_POLL_SECONDS_IN_REPAIR = 0.2  # routers then wait to hear of its progress


class TablePublisher:
    def __init__(self) -> None:
        self.table: PoolTable | None = None
        self._readers: dict[str, tuple[int, float]] = {}  # each one's version, and when it asked
        self._changed = asyncio.Event()

    def publish(self, table: PoolTable) -> None:
        self.table = table
        self._changed.set()
        self._changed = asyncio.Event()

    async def read(self, router: str, version: int) -> PoolTable | None:
        """The table, as soon as it is newer than `version`. None if it is not within a second."""
        self._readers[router] = version, time.monotonic()
        if self.table is None or self.table.version <= version:
            in_repair = self.table and not self.table.placement.any(axis=0).all()
            seconds = _POLL_SECONDS_IN_REPAIR if in_repair else POLL_SECONDS
            with suppress(TimeoutError):
                await asyncio.wait_for(self._changed.wait(), seconds)
        return self.table if self.table and self.table.version > version else None

    async def wait_until_read(self) -> None:
        """A router that has gone quiet is not waited for. If it returns, actors refuse its hops."""
        while self.table:
            recently = time.monotonic() - ABSENT_SECONDS
            self._readers = {r: seen for r, seen in self._readers.items() if seen[1] > recently}
            if all(version >= self.table.version for version, _ in self._readers.values()):
                return
            await asyncio.sleep(0.01)
