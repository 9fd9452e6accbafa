"""Runs the supervisor on Ray: its actor, and the `Cluster` that it is given."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import ray
from ray.exceptions import RayError

from expert_actors.actor import remote_actor_class
from expert_actors.background import run_at_low_priority
from expert_actors.failures import cluster_error
from expert_actors.nodes import live_nodes, request_devices, set_device_request
from expert_actors.placement.measures import Loads, Placement, StoreCapacity
from expert_actors.placement.planner import plan_placement
from expert_actors.pool.cluster import Nodes
from expert_actors.pool.reservations import Reservation
from expert_actors.pool.supervisor import Supervisor
from expert_actors.ray_internals import kv_get, kv_put
from expert_actors.table import ActorInfo, Heartbeat, PoolSettings
from moeray.checkpoint.served_model import ServedModel
from moeray.experts.address import ExpertMask, StoreAddress
from moeray.machine import available_memory

_NAME_PREFIX = "expert-"


class SupervisorActor(Supervisor):
    """The supervisor as a Ray actor. Ray runs an async constructor on the actor's event loop."""

    async def __init__(self, model: ServedModel, settings: PoolSettings) -> None:  # type: ignore[misc]
        cluster = RayCluster(model, settings.namespace)
        super().__init__(model, settings, cluster, time.monotonic, _plan_in_background)


class RayActorClient:
    """Implements `ActorClient` with calls to a Ray actor."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self._ping = handle.ping.options(max_task_retries=-1)  # a network error is only silence

    def describe(self, actor_id: int) -> asyncio.Future[ActorInfo]:
        return _call(self.handle.describe, actor_id)

    def prepare(self, urgent: bool) -> asyncio.Future[None]:
        return _call(self.handle.prepare, urgent)

    def join(self, info: ActorInfo, stores: Sequence[StoreAddress]) -> asyncio.Future[ActorInfo]:
        return _call(self.handle.join, info, stores)

    def load(
        self, experts: ExpertMask, version: int, urgent: bool, load_id: str
    ) -> asyncio.Future[None]:
        return _call(self.handle.load, experts, version, urgent, load_id)

    def hold(self, experts: ExpertMask, threads: int) -> asyncio.Future[None]:
        return _call(self.handle.hold, experts, threads)

    def keep_only(self, experts: ExpertMask, version: int) -> asyncio.Future[None]:
        return _call(self.handle.keep_only, experts, version)

    def ping(self) -> asyncio.Future[Heartbeat]:
        return _call(self._ping)

    def abandon(self, load_id: str) -> None:
        with _translating_errors():
            self.handle.abandon.remote(load_id)

    def kill(self) -> None:
        with _translating_errors():
            ray.kill(self.handle)


class RayCluster:
    """Implements `Cluster` for the pool in one of Ray's namespaces."""

    def __init__(self, model: ServedModel, namespace: str) -> None:
        self._model = model
        self._namespace = namespace

    def start_actor(self, actor_id: int, reservation: Reservation) -> RayActorClient:
        with _translating_errors():
            actor_class = remote_actor_class().options(
                name=f"{_NAME_PREFIX}{actor_id}",
                namespace=self._namespace,
                lifetime="detached",  # it must outlive this supervisor
                num_cpus=0,  # actors take turns on the same cores as the router
                num_gpus=reservation.num_gpus,
                label_selector={"ray.io/node-id": reservation.node},
                enable_task_events=False,  # they would slow every object-store hop
            )
            handle = actor_class.remote(self._model, reservation.on_gpu, self._namespace)
        return RayActorClient(handle)

    def running_actors(self) -> dict[int, RayActorClient]:
        with _translating_errors():
            handles = running_actors(self._namespace)
        return {actor_id: RayActorClient(handle) for actor_id, handle in handles.items()}

    def nodes(self) -> Nodes:
        with _translating_errors():
            return live_nodes()

    def own_node(self) -> str:
        return ray.get_runtime_context().get_node_id()

    def available_memory(self) -> int:
        return available_memory()

    def save_state(self, state: bytes) -> None:
        with _translating_errors():
            kv_put(self._namespace, state)

    def load_state(self) -> bytes | None:
        with _translating_errors():
            return kv_get(self._namespace)

    async def request_devices(self, gpus: int, cores: int) -> bool:
        with _translating_errors():
            return await request_devices(gpus, cores)

    def withdraw_device_request(self) -> None:
        with _translating_errors():
            set_device_request(gpus=0, cores=0)


def running_actors(namespace: str) -> dict[int, Any]:
    """The handles of a pool's actors, by id."""
    handles = {}
    named: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    for name in (entry["name"] for entry in named if entry["namespace"] == namespace):
        if name.startswith(_NAME_PREFIX):
            with suppress(ValueError):  # it has just died
                handles[int(name.removeprefix(_NAME_PREFIX))] = ray.get_actor(name, namespace)
    return dict(sorted(handles.items()))


async def _plan_in_background(
    loads: Loads, stores: Sequence[StoreCapacity], current: Placement, copies: int
) -> Placement:
    work = partial(plan_placement, loads, stores, current, copies)
    return await asyncio.to_thread(run_at_low_priority, work)


def _call(method: Any, *arguments: object) -> asyncio.Future[Any]:
    """Sends a call. If it fails when nobody waits for it any more, asyncio logs nothing."""
    with _translating_errors():
        reference = method.remote(*arguments)

    async def result() -> Any:
        with _translating_errors():
            return await reference

    future = asyncio.create_task(result())
    future.add_done_callback(lambda done: done.cancelled() or done.exception())
    return future


@contextmanager
def _translating_errors() -> Iterator[None]:
    try:
        yield
    except RayError as error:
        raise cluster_error(error) from error
