"""Picks the back end for a device. Each one's libraries are loaded only if it is chosen."""

import torch

from moeray.kernels.interface import AnyBackend
from moeray.kernels.replays import Replays
from moeray.machine import available_memory, total_memory, usable_cores
from moeray.model.spec import Precision


def cpu_backend(precision: Precision, threads: int) -> AnyBackend:
    from moeray.kernels.cpu.backend import CpuBackend

    dtype = getattr(torch, precision.dtype)
    dot_products = False if precision.portable else None  # None leaves it to the CPU
    return CpuBackend(dtype, threads, dot_products, precision.quantize)


def gpu_backend(precision: Precision, cuda_graphs: bool = False) -> AnyBackend:
    from moeray.kernels.triton.backend import Target, TritonBackend
    from moeray.kernels.triton.graphs import capture

    target = Target.present()
    graphs = Replays(capture) if cuda_graphs and target.device.kind == "cuda" else None
    return TritonBackend(getattr(torch, precision.dtype), target, graphs, precision.router_format)


def decoder_backend(precision: Precision, on_gpu: bool, cuda_graphs: bool) -> AnyBackend:
    """The back end of a process that runs the decoder. On a CPU it has every usable core."""
    if on_gpu:
        return gpu_backend(precision, cuda_graphs)
    return cpu_backend(precision, usable_cores())


def why_no_gpu(local: bool) -> str | None:
    """What keeps this installation from the GPUs that Ray sees, on this node or on others."""
    from moeray.kernels.triton.backend import Target
    from moeray.kernels.triton.interpreter import INTERPRETED

    if INTERPRETED:
        return None
    if torch.version.cuda is None:
        return "this build of torch has no CUDA"
    if local and not torch.cuda.is_available():
        return "torch cannot use its driver"
    if local and torch.cuda.get_device_capability() < (8, 0):
        return "it is older than Ampere"
    try:
        if local:
            Target.present()
    except Exception as error:  # Triton builds its launcher now, and fails as its tools do
        return f"Triton, which needs a C compiler and Python's headers, fails with {error!r:.200}"
    return None


def gpu_memory(only_first: bool = False) -> tuple[int, int]:
    """The free and the total bytes of the tightest GPU that this process sees."""
    from moeray.kernels.triton.interpreter import INTERPRETED

    if INTERPRETED:
        return available_memory(), total_memory()
    count = 1 if only_first else torch.cuda.device_count()
    return min(torch.cuda.mem_get_info(index) for index in range(count))
