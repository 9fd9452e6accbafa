"""What the checks before a start decide. It is plain data, so that the launcher needs no torch."""

from dataclasses import dataclass

from expert_actors.table import PoolSettings
from moeray.checkpoint.served_model import ServedModel
from moeray.model.spec import CacheSize


@dataclass(frozen=True)
class Devices:
    gpus_here: int = 0  # on a router's node
    gpus: int = 0
    nodes: int = 1  # those that have CPUs for Ray's use


@dataclass(frozen=True)
class Plan:
    model: ServedModel
    cache: CacheSize
    pool: PoolSettings
    remark: str | None = None

    @property
    def router_on_gpu(self) -> bool:
        return self.pool.router_gpu_bytes > 0
