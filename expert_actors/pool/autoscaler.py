"""Asks Ray's autoscaler for the devices that the pool could use, or as many as are allowed."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from expert_actors.pool.cluster import Cluster
from expert_actors.pool.errors import ClusterError

logger = logging.getLogger(__name__)

_ASK_AGAIN_SECONDS = 300.0  # the cluster's limits may have changed

Ask = Callable[[int, int], Awaitable[bool]]  # for GPUs and cores; says whether they are allowed


class DeviceRequest:
    """The pool's standing request, which a task of its own keeps within the cluster's limits."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._wanted: tuple[int, int] | None = None
        self._task: asyncio.Task[None] | None = None

    def set(self, gpus: int, cores: int) -> None:
        if (gpus, cores) != self._wanted:
            self._stop_asking()
            self._wanted = gpus, cores
            self._task = asyncio.create_task(
                _keep_asking(self._cluster.request_devices, gpus, cores)
            )

    def withdraw(self) -> None:
        self._stop_asking()
        self._cluster.withdraw_device_request()

    def _stop_asking(self) -> None:
        if self._task:
            self._task.cancel()
        self._wanted = self._task = None


async def ask_for_most(ask: Ask, gpus: int, cores: int) -> tuple[int, int]:
    """Leaves the largest request standing that is allowed, and returns it.

    Version 2 of the autoscaler adds no node at all for a request beyond `max_workers`. It tells
    nobody its limits, only whether a request fits them, so this bisects.
    """
    if not await ask(gpus, cores):
        gpus = await _largest(lambda count: ask(count, 0), gpus)
        cores = await _largest(partial(ask, gpus), cores)
        await ask(gpus, cores)
    return gpus, cores


async def _largest(is_allowed: Callable[[int], Awaitable[bool]], most: int) -> int:
    least = 0
    while least < most:
        middle = (least + most + 1) // 2
        if await is_allowed(middle):
            least = middle
        else:
            most = middle - 1
    return least


async def _keep_asking(ask: Ask, gpus: int, cores: int) -> None:
    known = gpus, cores
    while True:
        try:
            allowed = await ask_for_most(ask, gpus, cores)
        except ClusterError as error:
            logger.warning("Ray's autoscaler cannot be asked: %s", type(error.cause).__name__)
        else:
            if allowed not in (known, (gpus, cores)):
                text = "The cluster's limits allow %d GPUs and %d cores, of %d and %d asked for."
                logger.warning(text, *allowed, gpus, cores)
            known = allowed
        await asyncio.sleep(_ASK_AGAIN_SECONDS)
