"""What the checks before a start decide. It is plain data, so that the launcher needs no torch."""

from dataclasses import dataclass

from expert_actors.table import PoolSettings
from moeray.checkpoint.served_model import ServedModel
from moeray.model.spec import CacheSize


@dataclass(frozen=True)
class Devices:
    """What the cluster has to compute on."""

    gpus_here: int = 0  # on a router's node
    gpus: int = 0
    nodes: int = 1  # those that have CPUs for Ray's use


@dataclass(frozen=True)
class Plan:
    """What a server will run: the model's version, the size of its KV cache, and its pool."""

    model: ServedModel
    cache: CacheSize | None  # a saved layer has none
    pool: PoolSettings
    remark: str | None = None  # for the user, on why the GPUs are not used

    @property
    def max_model_len(self) -> int:
        return self.cache.positions if self.cache else 0

    @property
    def router_on_gpu(self) -> bool:
        return self.pool.router_gpu_bytes > 0
