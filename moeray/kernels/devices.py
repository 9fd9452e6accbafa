"""A device's memory, and the way between it and the host's."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moeray.errors import StartupError
from moeray.machine import GIB


def element_type(dtype: torch.dtype) -> np.dtype[Any]:
    """NumPy's type for `dtype`. It has no bfloat16, so those bits are held as uint16."""
    return np.dtype(np.uint16 if dtype == torch.bfloat16 else np.float32)


def as_array(tensor: Tensor) -> NDArray[Any]:
    """Returns a NumPy view of a host `tensor`, and caches the view on the tensor.

    A layer's weights flush the CPU's caches, so each call into torch runs cold and costs several
    microseconds. The decoder passes the same few tensors again and again.
    """
    array: NDArray[Any] | None = tensor.__dict__.get("array")
    if array is None:
        dtype = torch.uint16 if tensor.dtype == torch.bfloat16 else tensor.dtype
        array = tensor.__dict__["array"] = tensor.view(dtype).numpy()
    return array


def as_tensor(array: NDArray[Any]) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.view(torch.bfloat16) if tensor.dtype == torch.uint16 else tensor


def keep_subnormals() -> None:
    """Undo on this thread a `torch.set_flush_denormal(True)`, which new threads inherit.

    The CPU's kernels expand FP8 and MXFP4 by way of subnormal floats.
    """
    torch.set_flush_denormal(False)


class Device:
    """A device's memory and queue. This base is the host, where nothing is moved or waited for."""

    kind = "cpu"

    def empty(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        try:
            return torch.empty(shape, dtype=dtype, device=self.kind)
        except torch.OutOfMemoryError:
            raise StartupError(
                f"The GPU has run out of memory: {np.prod(shape) * dtype.itemsize / GIB:.3g} GiB "
                "more was needed. Lower --kv-cache-gib or --step-tokens, or end other programs "
                "that use the GPU. A server can also take more GPUs, --cpu-actors, or a lower "
                "--gpu-memory-gib."
            ) from None

    def copy(self, tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        return self.empty(*tensor.shape, dtype=dtype).copy_(tensor)

    def fetch(self, tensor: Tensor, wait: bool = True) -> NDArray[Any]:
        """Returns `tensor` on the host, valid until the next fetch of that width and type.

        Without `wait`, it is there only once something else has waited for the device.
        """
        return as_array(tensor)

    def wait(self) -> None:
        """Waits until the work that this thread has queued is done."""

    def pin(self, memory: NDArray[np.uint8]) -> None:
        """Lets the device reach `memory` directly, for as long as that array lives."""

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Copies made in here do not hold up other threads' kernels, and are done at its end."""
        yield


class Gpu(Device):
    """The GPU that this process uses. Ray makes only one visible to each of a server's."""

    kind = "cuda"

    def __init__(self) -> None:
        self._pinned: dict[tuple[object, ...], Tensor] = {}

    def fetch(self, tensor: Tensor, wait: bool = True) -> NDArray[Any]:
        key = tensor.dtype, *tensor.shape[1:]
        if key not in self._pinned or len(self._pinned[key]) < len(tensor):
            self._pinned[key] = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
        self._pinned[key][: len(tensor)].copy_(tensor, non_blocking=True)
        if wait:
            self.wait()
        return as_array(self._pinned[key])[: len(tensor)]

    def wait(self) -> None:
        torch.cuda.current_stream().synchronize()

    def pin(self, memory: NDArray[np.uint8]) -> None:
        """Page-locks `memory`. If that is refused, the driver copies through its own buffer."""
        runtime, address = torch.cuda.cudart(), memory.ctypes.data
        if runtime.cudaHostRegister(address, memory.nbytes, 0) == runtime.cudaError.success:
            weakref.finalize(memory, _unpin, address).atexit = False
        else:
            with suppress(RuntimeError):  # CUDA keeps the error for the next launch to report
                self.empty(1).zero_()

    @contextmanager
    def loading(self) -> Iterator[None]:
        self.wait()  # new memory may have been another tensor's until just now
        with torch.cuda.stream(torch.cuda.Stream()):
            yield
            self.wait()


def _unpin(address: int) -> None:
    torch.cuda.default_stream().synchronize()
    torch.cuda.cudart().cudaHostUnregister(address)
