"""What the CPU that is compiled for can do."""

from dataclasses import dataclass
from functools import cache

from numba.core.registry import cpu_target


@cache
def cpu_has(feature: str) -> bool:
    """Whether Numba compiles for `feature`. It takes the host's, or `NUMBA_CPU_FEATURES`."""
    _, _, features = cpu_target.target_context.codegen().magic_tuple()
    return f"+{feature}" in features.split(",")


def has_vnni() -> bool:
    return cpu_has("avx512vnni") or (cpu_has("avxvnni") and not cpu_has("avx512f"))


def has_fast_subnormals() -> bool:
    """Whether subnormals multiply at full speed, as on AMD's CPUs, which alone have SSE4a."""
    return cpu_has("sse4a")


@dataclass(frozen=True)
class Registers:
    """A CPU's vector registers: how many float32 each holds, and how many there are."""

    lanes: int
    count: int

    @classmethod
    def of_cpu(cls, dot_products: bool = False) -> "Registers":
        if dot_products or cpu_has("avx512f"):
            return cls(lanes=16, count=32)
        if cpu_has("neon"):
            return cls(lanes=4, count=32)
        return cls(lanes=8 if cpu_has("avx") else 4, count=16)
