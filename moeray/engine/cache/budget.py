"""How much of the host's memory the KV cache gets. The launcher imports this, and has no torch."""

from moeray.machine import GIB, available_memory, require_memory
from moeray.settings import EngineSettings


def host_cache_budget(needed: int, purpose: str, settings: EngineSettings) -> int:
    """The host's memory for the KV cache, once `needed` bytes are set aside for `purpose`."""
    require_memory(needed, purpose)
    if settings.kv_cache_gib is None:
        return (available_memory() - needed) // 2
    budget = int(settings.kv_cache_gib * GIB)
    require_memory(needed + budget, f"the model and a KV cache of {settings.kv_cache_gib:g} GiB")
    return budget
