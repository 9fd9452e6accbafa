"""What a restarted supervisor needs, to carry on with the actors that are still running."""

import pickle
from dataclasses import dataclass, field

from expert_actors.nodes import ask_for_devices
from expert_actors.pool.repair import RepairProgress
from expert_actors.ray_internals import kv_delete, kv_get, kv_put
from expert_actors.table import ActorInfo
from moeray.experts.address import ExpertMask


@dataclass
class PoolState:
    namespace: str
    wanted_actors: int
    cpu_actors: int | None  # how many of those are not on GPUs; None if none is on one
    routers: dict[str, str] = field(default_factory=dict)  # the device of each node's router
    router_kernels: str = ""
    router_starts: int = 0
    has_asked: bool = False  # for devices, of the autoscaler
    actors: dict[int, ActorInfo] = field(default_factory=dict)  # the actors that have started
    contents: dict[str, ExpertMask] = field(default_factory=dict)  # what each store has loaded
    placed_for: set[int] = field(default_factory=set)  # the actors that the placement was made for
    repair: RepairProgress = field(default_factory=RepairProgress)
    next_id: int = 0
    version: int = 0  # 0 until the pool first serves
    moves: int = 0
    rebalances: int = 0
    restarts: int = 0

    def save(self) -> None:
        kv_put(self.namespace, pickle.dumps(self))

    @staticmethod
    def load(namespace: str) -> "PoolState | None":
        saved = kv_get(namespace)
        return pickle.loads(saved) if saved else None

    @staticmethod
    def withdraw_request(namespace: str) -> None:
        """Let the autoscaler take back any machines that the pool asked for."""
        if (state := PoolState.load(namespace)) and state.has_asked:
            ask_for_devices()

    @staticmethod
    def erase(namespace: str) -> None:
        kv_delete(namespace)
