"""Frees what failed requests leave behind.

A traceback's frames form cycles, and can hold a body of megabytes. Python's collector counts
objects and not bytes, so left to itself it would let gigabytes of those gather.
"""

import asyncio
import gc
from weakref import WeakSet

from moeray.machine import release_freed_memory

_DELAY_SECONDS = 0.5
_due: WeakSet[asyncio.AbstractEventLoop] = WeakSet()


def collect_soon() -> None:
    """This takes milliseconds, because Serve has frozen the objects that the start made."""
    if (loop := asyncio.get_running_loop()) not in _due:
        _due.add(loop)
        loop.call_later(_DELAY_SECONDS, _collect, loop)


def _collect(loop: asyncio.AbstractEventLoop) -> None:
    _due.discard(loop)
    gc.collect()
    loop.run_in_executor(None, release_freed_memory)
