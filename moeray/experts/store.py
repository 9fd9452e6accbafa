"""Memory for packed experts, which the actors of one node can share."""

import ctypes
import fcntl
import mmap
import os
import secrets
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moeray.experts.address import StoreAddress
from moeray.machine import require_memory

Slots = NDArray[np.bool_]  # a set of them

_HUGE_PAGE = 2 << 20
# Linux has these, but Python does not name them.
_MAP_FIXED = 0x10
_MADV_COLLAPSE = 25

# Python's own mmap cannot choose an address, and holds the GIL through a long madvise.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t


class ExpertStore:
    """A sparse file in memory, with a slot for every expert. Only filled slots take memory.

    It has no place in the file system, so it is freed with the last process that has it open.

    An actor can freeze on its way to `keep_only`, and wake after another has filled more slots. So
    each change names the placement version that it serves, and an outdated one frees nothing.
    """

    def __init__(self, slots: int, slot_bytes: int, others: Sequence[StoreAddress] = ()) -> None:
        """Join the first of `others` that is still there, or make a new store."""
        self._slot_bytes = slot_bytes
        self._size = slots * slot_bytes + _HUGE_PAGE
        name, self._file = _join(others) or _create(self._size)
        weakref.finalize(self, os.close, self._file).atexit = False
        self.address = StoreAddress(name, f"/proc/{os.getpid()}/fd/{self._file}")
        self._bytes = _map_on_huge_page(self._file, slots * slot_bytes)

    def slot(self, index: int) -> Tensor:
        return torch.from_numpy(self._bytes[index * self._slot_bytes :][: self._slot_bytes])

    @contextmanager
    def filling(self, slots: Slots, version: int) -> Iterator[None]:
        """Put `slots` on huge pages where the kernel can, which fill and stream faster."""
        require_memory(int(slots.sum()) * self._slot_bytes, "an actor's experts")
        with self._locked(fcntl.LOCK_SH):
            # The newest version is the file's length past its mapping, which this can only raise.
            os.posix_fallocate(self._file, self._size + version - 1, 1)
            for run in self._whole_pages(slots, _HUGE_PAGE):
                run[::_HUGE_PAGE].sum()  # a huge page grows from a small one
                _advise(run, _MADV_COLLAPSE)
            yield

    def keep_only(self, slots: Slots, version: int) -> None:
        """Free the others. No actor of this store may be using them."""
        with self._locked(fcntl.LOCK_EX):
            if self._size + version >= os.fstat(self._file).st_size:
                for run in self._whole_pages(~slots, mmap.PAGESIZE):
                    _advise(run, mmap.MADV_REMOVE)

    @contextmanager
    def _locked(self, kind: int) -> Iterator[None]:
        fcntl.flock(self._file, kind)
        try:
            yield
        finally:
            fcntl.flock(self._file, fcntl.LOCK_UN)

    def _whole_pages(self, slots: Slots, page: int) -> Iterator[NDArray[np.uint8]]:
        edges = np.flatnonzero(np.diff(slots, prepend=False, append=False)) * self._slot_bytes
        for start, end in edges.reshape(-1, 2).tolist():
            if len(run := self._bytes[start + -start % page : end - end % page]):
                yield run


def _create(size: int) -> tuple[str, int]:
    name = f"moeray-experts-{secrets.token_hex(8)}"
    file = os.memfd_create(name)
    os.ftruncate(file, size)
    return name, file


def _join(addresses: Sequence[StoreAddress]) -> tuple[str, int] | None:
    for address in addresses:
        with suppress(OSError):
            # If that process has ended, its id may by now be another's. So look before opening.
            found = os.open(address.path, os.O_PATH)
            try:
                path = Path(f"/proc/self/fd/{found}")
                if address.name in path.readlink().name:
                    return address.name, os.open(path, os.O_RDWR)
            finally:
                os.close(found)
    return None


def _map_on_huge_page(file: int, size: int) -> NDArray[np.uint8]:
    """Map a little extra, then move the file's start up to a huge page's boundary."""
    memory = np.frombuffer(mmap.mmap(file, size + _HUGE_PAGE), np.uint8)
    aligned = memory[-memory.ctypes.data % _HUGE_PAGE :][:size]
    access = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED | _MAP_FIXED
    if _libc.mmap(*_extent(aligned), *access, file, ctypes.c_long(0)) == -1:
        raise OSError(ctypes.get_errno(), "Cannot map the experts' store")
    return aligned


def _advise(memory: NDArray[np.uint8], advice: int) -> None:
    _libc.madvise(*_extent(memory), advice)


def _extent(memory: NDArray[np.uint8]) -> tuple[ctypes.c_void_p, ctypes.c_size_t]:
    return ctypes.c_void_p(memory.ctypes.data), ctypes.c_size_t(len(memory))
