"""Starts an engine that has the whole model, experts included, on one device of this process."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from moeray.checkpoint.layout import verify
from moeray.checkpoint.pinned import PinnedCheckpoint
from moeray.checkpoint.served_model import ServedModel
from moeray.checkpoint.tensors import Checkpoint, ServedCheckpoint
from moeray.checkpoint.version import CheckpointVersion
from moeray.engine.build import start_engine
from moeray.engine.cache.budget import host_cache_budget
from moeray.engine.cache.sizing import size_cache
from moeray.engine.engine import Engine
from moeray.errors import StartupError
from moeray.experts.local import LocalExperts
from moeray.experts.shard import Shard
from moeray.kernels.choose import decoder_backend, gpu_memory, why_no_gpu
from moeray.kernels.devices import keep_subnormals
from moeray.kernels.interface import AnyBackend
from moeray.machine import GIB, release_freed_memory, usable_cores
from moeray.model.decoder import Decoder
from moeray.model.spec import CacheSize, ModelSpec
from moeray.preflight import check_model, describe_model, fix_version
from moeray.settings import EngineSettings
from moeray.text.input_processor import InputProcessor

logger = logging.getLogger(__name__)

_GPU_SCRATCH_BYTES = GIB
_MAX_LOADERS = 8
_PARTS_PER_LOADER = 3  # so that the loaders finish at about the same time


@dataclass(frozen=True)
class _Fit:
    """Where the model goes, and how large its KV cache is there."""

    on_gpu: bool
    cache: CacheSize


def start_local_engine(settings: EngineSettings) -> tuple[Engine, InputProcessor]:
    model = describe_model(settings)
    if not isinstance(spec := model.spec, ModelSpec):
        raise StartupError(f"{settings.model} is a single layer. Open it with moeray.nn.MoE.load.")
    fit = _fit_to_device(model, spec, settings)
    if not model.files.at_hand():
        check_model(model)  # before the download
    verify(Checkpoint.open(model.files.fetch()), spec)
    version = fix_version(model).version
    assert version

    # Weights load on other threads, since starting a back end resets its thread's OpenMP settings.
    threads = 1 if fit.on_gpu else min(usable_cores(), _MAX_LOADERS) + 1
    interrupted = threading.Event()
    with ThreadPoolExecutor(threads, initializer=keep_subnormals) as loaders:
        try:
            backend = loaders.submit(
                decoder_backend, model.precision, fit.on_gpu, settings.cuda_graphs
            ).result()
            shard = Shard(spec, backend, on_device=fit.on_gpu)
            decoder_load = loaders.submit(_load_decoder, version, spec, fit, settings, backend)
            parts = np.array_split(np.arange(len(spec.moe_layers)), _PARTS_PER_LOADER * threads)
            expert_loads = [
                loaders.submit(_load_experts, version, shard, layers, interrupted)
                for layers in parts
                if len(layers)
            ]
            with _pin(version).metadata_folder() as folder:
                input_processor = InputProcessor(folder, spec, fit.cache.positions, lazy=True)
            decoder = decoder_load.result()
            for load in expert_loads:
                load.result()
        finally:
            interrupted.set()
        shard.hold(np.ones(spec.grid, np.bool_))
        experts = LocalExperts(shard, settings.step_tokens)
        loaders.submit(decoder.warm_up, experts).result()
    release_freed_memory()
    return start_engine(decoder, experts, settings, fit.on_gpu), input_processor


def _pin(version: CheckpointVersion) -> PinnedCheckpoint:
    """Each thread needs its own."""
    return PinnedCheckpoint(version, read_once=True)


def _load_decoder(
    version: CheckpointVersion,
    spec: ModelSpec,
    fit: _Fit,
    settings: EngineSettings,
    backend: AnyBackend,
) -> Decoder:
    checkpoint = ServedCheckpoint(_pin(version))
    decoder = Decoder(checkpoint, spec, fit.cache, settings.step_tokens, backend)
    checkpoint.confirm()
    return decoder


def _load_experts(
    version: CheckpointVersion, shard: Shard, layers: NDArray[np.intp], interrupted: threading.Event
) -> None:
    experts = np.zeros(shard.spec.grid, np.bool_)
    experts[layers] = True
    shard.load(_pin(version), experts, version=1, is_abandoned=interrupted.is_set)


def _fit_to_device(model: ServedModel, spec: ModelSpec, settings: EngineSettings) -> _Fit:
    """With `device="auto"`, the CPU stands in for a GPU that cannot do the work."""
    itemsize = model.precision.itemsize
    weight_bytes = model.router_bytes + model.pool_bytes
    if settings.device == "gpu" or (settings.device == "auto" and torch.cuda.is_available()):
        try:
            budget = _gpu_cache_budget(weight_bytes, settings)
            return _Fit(True, size_cache(spec, itemsize, budget, settings))
        except StartupError as error:
            if settings.device == "gpu":
                raise
            logger.warning("Not using the GPU. %s", error)
    purpose = f"{model.files.name} in {settings.quantize or model.precision.dtype}"
    budget = host_cache_budget(weight_bytes, purpose, settings)
    return _Fit(False, size_cache(spec, itemsize, budget, settings))


def _gpu_cache_budget(weight_bytes: int, settings: EngineSettings) -> int:
    if reason := why_no_gpu(local=True):
        raise StartupError(f"The GPU cannot be used: {reason}.")
    try:
        free, _ = gpu_memory(only_first=True)
    except RuntimeError as error:  # CUDA has no room to start, or another program holds the GPU
        raise StartupError(f"The GPU is busy: {str(error).splitlines()[0]}.") from None
    asked = int((settings.kv_cache_gib or 0) * GIB)
    needed = weight_bytes + asked + _GPU_SCRATCH_BYTES
    if needed > free:
        raise StartupError(
            f"Too little GPU memory: {needed / GIB:,.1f} GiB is needed, and {free / GIB:,.1f} is "
            "free. `moeray serve` can spread the experts over more devices."
        )
    return asked or (free - needed) // 2
