"""What the supervisor needs from the world around it. `ray_cluster.py` provides that with Ray.

Calls fail with the errors of `errors.py`. None has a timeout: a frozen actor simply does not
answer, and the supervisor's heartbeats find that out.
"""

from asyncio import Future
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

from expert_actors.placement.measures import Loads, Placement, StoreCapacity
from expert_actors.pool.reservations import Reservation
from expert_actors.table import ActorInfo, Heartbeat
from moeray.experts.address import ExpertMask, StoreAddress

# Seconds since any fixed moment. It must keep pace with the event loop, which times all sleeps.
Clock = Callable[[], float]

# `plan_placement`, run where it does not hold up the event loop.
Planner = Callable[[Loads, Sequence[StoreCapacity], Placement, int], Awaitable[Placement]]

Nodes = Mapping[str, Mapping[str, float]]  # each node's resources, such as "GPU", by its id


class ActorClient(Protocol):
    """The supervisor's connection to one `ExpertActor`, whose methods say what each call does.

    A call is sent at once, and cancelling its future does not take it back. The actor runs calls
    one at a time in the order sent, except that `ping` and `abandon` do not queue.
    """

    handle: Any  # by which routers reach the actor

    def describe(self, actor_id: int) -> Future[ActorInfo]: ...

    def prepare(self, urgent: bool) -> Future[None]: ...

    def join(self, info: ActorInfo, stores: Sequence[StoreAddress]) -> Future[ActorInfo]: ...

    def load(
        self, experts: ExpertMask, version: int, urgent: bool, load_id: str
    ) -> Future[None]: ...

    def hold(self, experts: ExpertMask, threads: int) -> Future[None]: ...

    def keep_only(self, experts: ExpertMask, version: int) -> Future[None]: ...

    def ping(self) -> Future[Heartbeat]: ...

    def abandon(self, load_id: str) -> None: ...

    def kill(self) -> None:
        """Ends the process, if it still runs. This does not wait."""


class Cluster(Protocol):
    """The machines that one pool runs on."""

    def start_actor(self, actor_id: int, reservation: Reservation) -> ActorClient:
        """Starts a process that outlives the supervisor. This does not wait for it."""

    def running_actors(self) -> Mapping[int, ActorClient]:
        """The pool's actors by id, whichever supervisor started them."""

    def nodes(self) -> Nodes:
        """The nodes that are alive."""

    def own_node(self) -> str:
        """The id of the supervisor's node."""

    def available_memory(self) -> int:
        """The free bytes on the supervisor's node."""

    def save_state(self, state: bytes) -> None:
        """Keeps `state` where it outlives the supervisor."""

    def load_state(self) -> bytes | None: ...

    async def request_devices(self, gpus: int, cores: int) -> bool:
        """Replaces the standing request to the autoscaler, and says whether its limits allow it.

        This never returns if the autoscaler gives no such answer, or if there is none.
        """

    def withdraw_device_request(self) -> None: ...


def devices_by_node(nodes: Nodes, gpus: bool) -> dict[str, int]:
    """How many GPUs each node has, if any. Without `gpus`, a node's CPUs count as one device."""
    if gpus:
        return {node: int(has["GPU"]) for node, has in nodes.items() if has.get("GPU", 0) >= 1}
    return {node: 1 for node, has in nodes.items() if "CPU" in has}
