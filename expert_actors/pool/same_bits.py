"""Admits only actors and routers whose kernels round as the others' do."""

from collections.abc import Collection

from moeray.errors import StartupError


def require_same_bits(kernels: str, others: Collection[str], who: str = "actors") -> None:
    """Refuses an actor or a router whose `kernels` round differently from the `others`."""
    if unlike := set(others) - {kernels}:
        advice = "--mixed-devices to do without the same bits"
        if len({_when_portable(name) for name in (kernels, *unlike)}) == 1:
            advice = f"--portable-kernels to get the same bits from all of them, or {advice}"
        raise StartupError(
            f"The {who}' devices round differently ({kernels} and {min(unlike)}). Use {advice}."
        )


def _when_portable(kernels: str) -> str:
    """The name that a back end would have under --portable-kernels."""
    return kernels.replace("avx512-bf16", "portable").replace("+vnni", "")
