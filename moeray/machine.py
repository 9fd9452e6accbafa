"""The memory and cores that this process may use within its cgroups' limits, and its cache."""

import ctypes
import math
import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
from platformdirs import user_cache_path

from moeray.errors import StartupError

GIB = 1 << 30
PROCESS_BYTES = GIB // 4  # Python, torch and Numba, in the router or in an actor
_ROOT = Path("/")
_UNRECLAIMABLE = ("anon", "shmem"), ("total_rss", "total_shmem")  # in cgroups v2 and v1


def available_memory(root: Path = _ROOT) -> int:
    """The bytes that this process could still take, within its cgroups' limits."""
    free = [psutil.virtual_memory().available]
    for group, limit in _memory_limits(root):
        usage = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())
        used = max(sum(int(usage.get(name, 0)) for name in names) for names in _UNRECLAIMABLE)
        free.append(max(0, limit - used))
    return min(free)


def total_memory(root: Path = _ROOT) -> int:
    return min([psutil.virtual_memory().total, *(limit for _, limit in _memory_limits(root))])


def require_memory(size: int, purpose: str) -> None:
    """Raises `StartupError` unless `size` bytes are available."""
    if size > (available := available_memory()):
        raise StartupError(
            f"Too little memory: {size / GIB:,.1f} GiB is needed for {purpose}, "
            f"and {available / GIB:,.1f} GiB is available."
        )


def release_freed_memory() -> None:
    """Returns freed memory to the system. glibc would keep what loading weights has freed."""
    with suppress(AttributeError):  # another C library
        ctypes.CDLL(None).malloc_trim(0)


def usable_cores(root: Path = _ROOT) -> int:
    """Counts the cores to run on: the fewest of the physical ones, the allowed and any quota."""
    allowed = len(os.sched_getaffinity(0))
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    for group in _cgroups(root, "cpu"):
        for names in ["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]:
            if (group / names[0]).exists():
                quota, period = " ".join((group / name).read_text() for name in names).split()
                if quota not in ("max", "-1"):
                    cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def never_preempt() -> None:
    """Keeps this thread, when it wakes, from pushing another off its core."""
    with suppress(OSError):
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def kernel_cache() -> Path:
    """The folder for compiled kernels."""
    return Path(os.environ.get("MOERAY_KERNEL_CACHE") or user_cache_path("moeray") / "kernels")


def _memory_limits(root: Path) -> Iterator[tuple[Path, int]]:
    for group in _cgroups(root, "memory"):
        for path in group / "memory.max", group / "memory.limit_in_bytes":
            if path.exists() and (limit := path.read_text().strip()) != "max":
                yield group, int(limit)


def _cgroups(root: Path, controller: str) -> Iterator[Path]:
    """The folders of this process's groups and of all above them. Some may not be visible."""
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / each for each in (own, *own.parents))
