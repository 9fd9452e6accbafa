"""What the pool is asked for, and what it tells routers about itself."""

import secrets
from dataclasses import dataclass, field
from typing import Any, Literal

from expert_actors.placement.measures import Placement
from moeray.experts.address import StoreAddress

SUPERVISOR_NAME = "supervisor"

State = Literal["starting", "ready", "late", "draining"]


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
class Host:
    """Where an actor's process runs."""

    pid: int
    node_id: str
    address: str
    cores: int
    memory: int  # the node's, in bytes


@dataclass(frozen=True)
class Offer:
    """What an actor has once it has started."""

    device: str  # "cpu", or such as "gpu:0" by Ray's count on its node
    kernels: str
    doorbell: str  # the socket for shared-memory links
    store: StoreAddress
    gpu_memory: int = 0


@dataclass(frozen=True)
class Heartbeat:
    """An actor's answer to a ping."""

    work: int  # done so far
    busy_seconds: float  # which that took
    progress: int  # changes for as long as a start or a load moves on


@dataclass(frozen=True)
class Member:
    id: int  # never used again, not even by its replacement
    handle: Any  # Ray's
    host: Host
    offer: Offer | None  # None while it starts
    state: State


@dataclass(frozen=True)
class PoolFacts:
    """protos/moeray/v1/admin.proto describes the fields."""

    wanted_actors: int
    survives_actor_loss: bool
    survives_node_loss: bool
    moves: int
    rebalances: int
    restarts: int


@dataclass(frozen=True)
class PoolTable:
    version: int
    members: tuple[Member, ...]
    placement: Placement  # what each member can run now
    facts: PoolFacts
    problem: str | None = None  # why the experts that have no holder cannot be brought back
