"""Checks that a model fits in memory, and says how much of the rest the KV cache gets."""

from expert_actors.pool.capacity import gpu_budget
from expert_actors.table import PoolSettings
from moeray.checkpoint.served_model import ServedModel
from moeray.engine.cache.budget import host_cache_budget
from moeray.errors import StartupError
from moeray.machine import GIB, PROCESS_BYTES, require_memory
from router_service.settings import Settings

_RAY_BYTES = 3 * GIB // 4
_CUDA_BYTES = 2 * GIB  # the contexts and scratch memory of a router and two actors


def require_memory_to_start(settings: Settings) -> None:
    """Ray starts before the model's needs are known, and would fail in a way of its own."""
    if settings.ray_address is None:
        require_memory(_RAY_BYTES + 2 * PROCESS_BYTES, "Ray, the router and an actor alone")


def cache_on_host(model: ServedModel, settings: Settings, pool: PoolSettings) -> int:
    """On a cluster, only the router is known to be on this node. Actors check for themselves."""
    needed = model.router_bytes + PROCESS_BYTES
    if settings.ray_address is None:
        copies = 1 if settings.share_experts else settings.expert_replicas
        needed += copies * model.pool_bytes + pool.expert_actors * PROCESS_BYTES + _RAY_BYTES
    return host_cache_budget(needed, f"{model.files.name} in {model.precision.dtype}", settings)


def gpu_allowance(settings: Settings, free: int, total: int) -> int:
    return min(gpu_budget(total, settings.gpu_memory_gib), max(free - _CUDA_BYTES, 0))


def cache_on_gpu(
    model: ServedModel, settings: Settings, gpus: int, allowance: int, routers: int = 1
) -> int:
    """Each router shares its GPU with actors. The other GPUs are taken to have as much."""
    room, count = allowance - model.router_bytes, model.spec.experts.count
    experts = settings.expert_replicas * model.pool_bytes
    elsewhere = (
        (gpus - routers) * model.slots(allowance) * model.pool_bytes // count
    )  # in whole slots
    overflow = max(0, experts - elsewhere) // routers
    if settings.cpu_actors:
        if settings.ray_address is None:
            require_memory(overflow - room, "the experts that the GPUs have no room for")
        overflow = 0
    asked = int((settings.kv_cache_gib or 0) * GIB)
    if overflow + asked >= room:
        raise StartupError(
            f"Too little GPU memory: the router's GPU needs "
            f"{(model.router_bytes + overflow + asked) / GIB:,.1f} GiB, of which "
            f"{overflow / GIB:,.1f} is for experts, and may use {allowance / GIB:,.1f}. "
            "Add GPUs or --cpu-actors, or change --gpu-memory-gib or --kv-cache-gib."
        )
    # Half of what an even share of the experts leaves. If that is little, some of them give way.
    return asked or max((room - experts // gpus) // 2, min(room // 8, (room - overflow) // 2))
