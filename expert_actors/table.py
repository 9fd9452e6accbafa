"""What the pool is asked for, and what it tells routers about itself."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from expert_actors.placement.measures import Placement
from moeray.experts.address import StoreAddress

SUPERVISOR_NAME = "supervisor"

State = Literal["starting", "ready", "late", "draining"]
Location = tuple[str, str]  # a node's id and one of its devices


@dataclass(frozen=True)
class PoolSettings:
    """The server's settings that concern the pool, most under the same names."""

    expert_actors: int
    cpu_actors: int | None  # how many of them are not on GPUs; None if none is on one
    mixed_devices: bool
    gpu_memory_gib: float | None
    expert_replicas: int
    share_experts: bool
    actor_memory_gib: float | None
    rebalance: bool
    rebalance_interval: float
    min_actors: int | None
    max_actors: int | None
    failover_timeout: float
    routers: int = 1
    router_gpu_bytes: int = 0  # what a router takes of the GPU that it shares with actors
    namespace: str = field(default_factory=lambda: f"moeray-{secrets.token_hex(4)}")  # Ray's


@dataclass(frozen=True)
class ActorInfo:
    """What is known about one expert actor: where it runs, what it runs on, and its state."""

    id: int  # never used again, not even by its replacement
    pid: int
    node_id: str
    address: str  # the node's
    cores: int
    node_memory: int  # in bytes
    state: State = "starting"
    handle: Any = None  # Ray's, in a published table
    gpu_rank: int | None = None  # how many actors come before it on its GPU; None on the CPU

    # These are empty while it starts.
    device: str = ""  # "cpu", or such as "gpu:0" by Ray's count on its node
    gpu_memory: int = 0  # in bytes; 0 on the CPU
    kernels: str = ""  # the name of its back end
    doorbell: str = ""  # the socket for shared-memory links
    store: str = ""  # the name of the store that has its experts
    store_path: str = ""  # where another process of the node can open that store

    @property
    def location(self) -> Location:
        return self.node_id, self.device

    @property
    def store_address(self) -> StoreAddress:
        return StoreAddress(self.store, self.store_path)


@dataclass(frozen=True)
class Heartbeat:
    """An actor's answer to a ping."""

    work: int  # done so far
    busy_seconds: float  # which that took
    progress: int  # changes for as long as a start or a load moves on


@dataclass(frozen=True)
class PoolFacts:
    """The pool's size and counters. protos/moeray/v1/admin.proto describes the fields."""

    wanted_actors: int
    survives_actor_loss: bool
    survives_node_loss: bool
    moves: int
    rebalances: int
    restarts: int


@dataclass(frozen=True)
class PoolTable:
    """What the supervisor publishes to routers: the actors, and the experts that each can run."""

    version: int
    actors: tuple[ActorInfo, ...]
    placement: Placement  # what each actor can run now
    facts: PoolFacts
    problem: str | None = None  # why the experts that no actor has cannot be brought back
