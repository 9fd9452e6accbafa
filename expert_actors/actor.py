"""The Ray actor around a shard."""

import os
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import ray

from expert_actors.background import run_at_low_priority
from expert_actors.nodes import release_devices
from expert_actors.pinning import keeping_on_this_node, open_checkpoint, pool_has_ended
from expert_actors.progress import Progress
from expert_actors.table import ActorInfo, Heartbeat
from moeray.checkpoint.served_model import ServedModel
from moeray.experts.address import ExpertMask, StoreAddress
from moeray.machine import total_memory, usable_cores

if TYPE_CHECKING:
    from expert_actors.links.object_store import Payload
    from moeray.experts.shard import Shard
    from moeray.kernels.interface import Rows

# Hops have the default thread. Control calls run in order on another, and pings never queue.
_CONCURRENCY_GROUPS = {"control": 1, "pings": 1}
_ORPHAN_CHECK_SECONDS = 5

_control_call = ray.method(concurrency_group="control")


class ExpertActor:
    """The process that runs a shard of the experts for routers, as the supervisor tells it to.

    torch and Numba are imported inside methods, because the supervisor imports this module too.
    """

    def __init__(self, model: ServedModel, on_gpu: bool, namespace: str) -> None:
        self._model = model
        self._on_gpu = on_gpu
        self._namespace = namespace
        self._checkpoint = open_checkpoint(model)
        self._shard: Shard
        self._threads = 1
        self._abandoned: set[str] = set()  # ids of loads
        self._progress = Progress()
        os.environ["NUMBA_NUM_THREADS"] = str(usable_cores())
        threading.Thread(target=_end_with_supervisor, args=(namespace,), daemon=True).start()

    @ray.method(concurrency_group="pings")
    def ping(self) -> Heartbeat:
        shard = getattr(self, "_shard", None)
        work, busy_seconds = (shard.work, shard.busy_seconds) if shard else (0, 0.0)
        return Heartbeat(work, busy_seconds, self._progress.read())

    @ray.method(concurrency_group="pings")
    def abandon(self, load_id: str) -> None:
        """Cuts a load short, so that a repair does not queue behind it."""
        self._abandoned.add(load_id)

    @_control_call
    def describe(self, actor_id: int) -> ActorInfo:
        """Where this process runs, which is known before it has started."""
        node_id, address = ray.get_runtime_context().get_node_id(), ray.util.get_node_ip_address()
        return ActorInfo(actor_id, os.getpid(), node_id, address, usable_cores(), total_memory())

    @_control_call
    def prepare(self, urgent: bool) -> None:
        """Compiles the kernels, and fetches the whole checkpoint so that no repair has to."""

        @self._progress.starting(self._model.files)
        def work() -> None:
            model = self._model
            self._checkpoint.fetch()
            with keeping_on_this_node(model, self._namespace):
                from moeray.experts.shard import warm_up
                from moeray.kernels.choose import cpu_backend, gpu_backend

                if self._on_gpu:
                    self._backend = gpu_backend(model.precision)
                else:
                    self._backend = cpu_backend(model.precision, 1)
                warm_up(model.spec, self._backend, model.step_tokens)

        _run(work, urgent)

    @_control_call
    def join(self, info: ActorInfo, stores: Sequence[StoreAddress]) -> ActorInfo:
        """Opens one of `stores` or a new one, starts answering links, and completes `info`."""
        from expert_actors.links.shared_memory import listen
        from moeray.experts.shard import Shard
        from moeray.kernels.choose import gpu_memory

        self._shard = shard = Shard(self._model.spec, self._backend, stores, on_device=self._on_gpu)
        # An actor that joins a store has its experts. Any other is of no use without the files.
        if shard.store.address.name not in {store.name for store in stores}:
            self._checkpoint.require(self._checkpoint.version.weight_files)
        return replace(
            info,
            state="ready",
            device=own_device(),
            gpu_memory=gpu_memory()[1] if self._on_gpu else 0,
            kernels=self._backend.name,
            doorbell=listen(shard),
            store=shard.store.address.name,
            store_path=shard.store.address.path,
        )

    @_control_call
    def load(self, experts: ExpertMask, version: int, urgent: bool, load_id: str) -> None:
        """Reads `experts` into the store, for placement `version`. Hops go on meanwhile."""

        def is_abandoned() -> bool:
            self._progress.experts_read += 1  # the shard asks this once for each expert
            return load_id in self._abandoned

        def work() -> None:
            self._shard.load(self._checkpoint, experts, version, is_abandoned)

        try:
            _run(work, urgent)
        finally:
            self._abandoned.discard(load_id)

    @_control_call
    def hold(self, experts: ExpertMask, threads: int) -> None:
        """Accepts hops for exactly `experts`. When this returns, no hop uses any other."""
        from moeray.kernels.choose import cpu_backend

        self._shard.hold(experts)
        if threads != self._threads and not self._on_gpu:
            self._shard.use(cpu_backend(self._model.precision, threads))
            self._threads = threads

    @_control_call
    def keep_only(self, experts: ExpertMask, version: int) -> None:
        """Frees the store's other experts, unless it has since loaded for a later `version`."""
        run_at_low_priority(partial(self._shard.store.keep_only, experts.ravel(), version))

    def run(self, request: bytes, stored: "Rows | None" = None) -> "Payload":
        """The far end of an object-store link."""
        from expert_actors.links.object_store import answer

        return answer(self._shard, request, stored)


def own_device() -> str:
    """The device that Ray has pinned this process to."""
    return next((f"gpu:{number}" for number in ray.get_gpu_ids()), "cpu")


def remote_actor_class() -> Any:
    options: Any = {"concurrency_groups": _CONCURRENCY_GROUPS}
    return ray.remote(**options)(ExpertActor)


def _run(work: Callable[[], None], urgent: bool) -> None:
    if urgent:
        work()
    else:
        run_at_low_priority(work)


def _end_with_supervisor(namespace: str) -> None:
    """Ends this process once the supervisor is gone for good, and not while it restarts."""
    time.sleep(_ORPHAN_CHECK_SECONDS)
    while not pool_has_ended(namespace):
        time.sleep(_ORPHAN_CHECK_SECONDS)
    try:
        release_devices(namespace)
    finally:
        os._exit(0)
