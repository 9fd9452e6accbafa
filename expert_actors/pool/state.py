"""What a restarted supervisor needs, to carry on with the actors that are still running."""

import pickle
from dataclasses import dataclass, field

from expert_actors.pool.cluster import Cluster
from expert_actors.pool.repair import RepairProgress
from expert_actors.table import ActorInfo
from moeray.experts.address import ExpertMask


@dataclass
class PoolState:
    """The part of the supervisor's knowledge that is saved in the cluster."""

    wanted_actors: int
    cpu_actors: int | None  # how many of those are not on GPUs; None if none is on one
    routers: dict[str, str] = field(default_factory=dict)  # the device of each node's router
    router_kernels: str = ""
    router_starts: int = 0
    has_requested_devices: bool = False  # of the autoscaler
    actors: dict[int, ActorInfo] = field(default_factory=dict)  # those that have started
    contents: dict[str, ExpertMask] = field(default_factory=dict)  # what each store has loaded
    placed_for: set[int] = field(default_factory=set)  # the actors that the placement was made for
    repair: RepairProgress = field(default_factory=RepairProgress)
    next_id: int = 0
    version: int = 0  # of the placement; 0 until the pool first serves
    moves: int = 0
    rebalances: int = 0
    restarts: int = 0

    @property
    def has_served(self) -> bool:
        """Whether the first table is out. Before that, any failure fails the server's start."""
        return self.version > 0

    def save(self, cluster: Cluster) -> None:
        cluster.save_state(pickle.dumps(self))

    @staticmethod
    def from_bytes(saved: bytes) -> "PoolState":
        state: PoolState = pickle.loads(saved)
        return state
