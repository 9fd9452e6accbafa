"""Chooses between GPUs and CPUs, and fits the pool and the KV cache to their memory."""

from dataclasses import replace

from moeray.checkpoint.served_model import ServedModel
from moeray.engine.cache.sizing import cache_bytes, size_cache
from moeray.errors import StartupError
from moeray.kernels.choose import gpu_memory, why_no_gpu
from moeray.machine import GIB
from moeray.model.spec import CacheSize, ModelSpec
from router_service.planning.budgets import cache_on_gpu, cache_on_host, gpu_allowance
from router_service.planning.plan import Devices, Plan
from router_service.settings import Settings


def fit_to_devices(model: ServedModel, settings: Settings, devices: Devices) -> Plan:
    """With `--device auto`, CPUs stand in for GPUs that cannot do the work."""
    cpus = Devices(nodes=devices.nodes)
    if settings.device == "cpu":
        return _router_on_cpu(model, settings, cpus)
    needs_gpu = settings.device == "gpu" or settings.cpu_actors > 0
    if not (devices.gpus or needs_gpu):
        return _router_on_cpu(model, settings, cpus)

    reason = why_no_gpu(local=devices.gpus_here > 0) if devices.gpus else "Ray sees none"
    if reason and needs_gpu:
        flag = "--device gpu" if settings.device == "gpu" else "--cpu-actors"
        raise StartupError(f"{flag} needs a GPU, but {reason}.")
    if reason:
        remark = f"Not using the GPU: {reason}."
    elif not devices.gpus_here:
        return _router_on_cpu(model, settings, devices)
    else:
        try:
            return _router_on_gpu(model, settings, devices)
        except StartupError as error:
            if needs_gpu:
                raise
            remark = f"Not using the GPU. {error}"
    try:
        return replace(_router_on_cpu(model, settings, cpus), remark=remark)
    except StartupError as error:
        if str(error) in remark:  # a bad setting, which no device would help
            raise
        raise StartupError(f"{remark} On the CPU: {error}") from None


def _router_on_cpu(model: ServedModel, settings: Settings, devices: Devices) -> Plan:
    pool = settings.pool(devices.gpus, devices.nodes)
    return Plan(model, _size_cache(model, settings, cache_on_host(model, settings, pool)), pool)


def _router_on_gpu(model: ServedModel, settings: Settings, devices: Devices) -> Plan:
    try:
        allowance = gpu_allowance(settings, *gpu_memory())
    except RuntimeError as error:  # CUDA has no room to start, or another program holds the GPU
        raise StartupError(f"The GPU is busy: {str(error).splitlines()[0]}.") from None
    pool = settings.pool(devices.gpus, devices.nodes)
    if settings.ray_address is None:  # all GPUs are here, where other programs' use is known
        pool = replace(pool, gpu_memory_gib=allowance / GIB)
    budget = cache_on_gpu(model, settings, devices.gpus, allowance, pool.routers)
    cache = _size_cache(model, settings, budget)
    taken = model.router_bytes
    if cache and isinstance(model.spec, ModelSpec):
        taken += cache_bytes(model.spec, model.precision.itemsize, cache.pages)
    return Plan(model, cache, replace(pool, router_gpu_bytes=taken))


def _size_cache(model: ServedModel, settings: Settings, budget: int) -> CacheSize | None:
    if not isinstance(model.spec, ModelSpec):
        return None
    return size_cache(model.spec, model.precision.itemsize, budget, settings)
