"""Runs slow work beside the hops without taking their cores."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

_NICENESS = 10  # about a tenth of a busy core, so that the work still ends under full load


def low_priority_threads(count: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(count, initializer=os.nice, initargs=(_NICENESS,))


def run_at_low_priority(work: Callable[[], Result]) -> Result:
    """Runs `work` on a new thread, because a thread cannot take its priority back."""
    with low_priority_threads(1) as thread:
        return thread.submit(work).result()
