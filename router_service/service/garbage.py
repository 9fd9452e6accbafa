"""Frees what failed requests leave behind.

A traceback's frames form cycles, and can hold a body of megabytes. Python's collector counts
objects and not bytes, so left to itself it would let gigabytes of those gather.
"""

import asyncio
import gc
from weakref import WeakSet

from moeray.machine import release_freed_memory

_DELAY_SECONDS = 0.5
_scheduled: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


def collect_soon() -> None:
    """Schedules one collection. It takes milliseconds: Serve has frozen the start-up's objects."""
    loop = asyncio.get_running_loop()
    if loop not in _scheduled:
        _scheduled.add(loop)
        loop.call_later(_DELAY_SECONDS, _collect, loop)


def _collect(loop: asyncio.AbstractEventLoop) -> None:
    _scheduled.discard(loop)
    gc.collect()
    loop.run_in_executor(None, release_freed_memory)
