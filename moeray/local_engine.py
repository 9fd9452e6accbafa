"""Starts an engine that has the whole model, experts included, on one device of this process."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from moeray.checkpoint.layout import verify
from moeray.checkpoint.pinned import PinnedCheckpoint
from moeray.checkpoint.served_model import ServedModel
from moeray.checkpoint.tensors import Checkpoint, ServedCheckpoint
from moeray.engine.build import start_engine
from moeray.engine.cache.budget import host_cache_budget
from moeray.engine.cache.sizing import size_cache
from moeray.engine.engine import Engine
from moeray.errors import StartupError
from moeray.experts.local import LocalExperts
from moeray.experts.shard import Shard
from moeray.kernels.choose import cpu_backend, gpu_backend, gpu_memory, why_no_gpu
from moeray.kernels.devices import keep_subnormals
from moeray.machine import GIB, release_freed_memory, usable_cores
from moeray.model.decoder import Decoder
from moeray.model.spec import CacheSize, ModelSpec
from moeray.preflight import check_model, describe_model, fix_version
from moeray.settings import EngineSettings
from moeray.text.input_processor import InputProcessor

logger = logging.getLogger(__name__)

_GPU_SCRATCH_BYTES = GIB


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
    pinned = PinnedCheckpoint(version)
    pinned.require()

    # The tokenizer and the weights load at the same time.
    interrupted = threading.Event()
    with pinned.metadata_folder() as folder, ThreadPoolExecutor(1) as loader:
        try:
            loading = loader.submit(_load, pinned, model, spec, settings, fit, interrupted)
            input_processor = InputProcessor(folder, spec, fit.cache.positions, lazy=True)
            decoder, experts = loading.result()
        finally:
            interrupted.set()
    release_freed_memory()
    return start_engine(decoder, experts, settings, fit.on_gpu), input_processor


def _load(
    pinned: PinnedCheckpoint,
    model: ServedModel,
    spec: ModelSpec,
    settings: EngineSettings,
    fit: _Fit,
    interrupted: threading.Event,
) -> tuple[Decoder, LocalExperts]:
    keep_subnormals()
    if fit.on_gpu:
        backend = gpu_backend(model.precision, settings.cuda_graphs)
    else:
        backend = cpu_backend(model.precision, usable_cores())
    checkpoint = ServedCheckpoint(pinned)
    decoder = Decoder(checkpoint, spec, fit.cache, settings.step_tokens, backend)
    checkpoint.confirm()

    shard = Shard(spec, backend, on_device=fit.on_gpu)
    every_expert = np.ones(spec.grid, np.bool_)
    shard.load(pinned, every_expert, version=1, is_abandoned=interrupted.is_set)
    shard.hold(every_expert)
    experts = LocalExperts(shard, settings.step_tokens)
    decoder.warm_up(experts)
    return decoder, experts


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
