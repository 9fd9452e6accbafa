"""The threads that keep slow work off the event loop."""

import asyncio
from collections.abc import Callable
from typing import Literal, TypeVar

from expert_actors.background import low_priority_threads

Result = TypeVar("Result")
Queue = Literal["small", "large", "grammar"]

# A grammar's thread mostly waits for its process, and must not wait for another's too.
_THREADS: dict[Queue, int] = {"small": 2, "large": 2, "grammar": 1024}


class WorkerThreads:
    """Threads of a lower priority than the streams'. Large inputs and grammars queue apart."""

    def __init__(self) -> None:
        self._pools = {queue: low_priority_threads(count) for queue, count in _THREADS.items()}

    async def run(self, work: Callable[[], Result], queue: Queue = "small") -> Result:
        return await asyncio.wrap_future(self._pools[queue].submit(work))
