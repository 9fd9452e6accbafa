"""moeray serves Mixture-of-Experts language models. This package has all that needs no Ray.

Each public name is imported on first use, so a process loads only the libraries that it needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from moeray.client import AsyncClient, Client
    from moeray.errors import (
        InvalidRequest,
        MoerayError,
        NotFound,
        Overloaded,
        Refused,
        StartupError,
        Timeout,
        Unauthenticated,
        Unavailable,
    )
    from moeray.llm import LLM as LLM
    from moeray.results import (
        ActorStatus,
        Generation,
        LayerOutput,
        Load,
        Rebalance,
        RouterStatus,
        Status,
        TokenLogprob,
        ToolCall,
    )

__all__ = [
    "ActorStatus",
    "AsyncClient",
    "Client",
    "Generation",
    "InvalidRequest",
    "LayerOutput",
    "Load",
    "MoerayError",
    "NotFound",
    "Overloaded",
    "Rebalance",
    "Refused",
    "RouterStatus",
    "StartupError",
    "Status",
    "Timeout",
    "TokenLogprob",
    "ToolCall",
    "Unauthenticated",
    "Unavailable",
]

_MODULES = "errors", "results", "client"  # the lightest first


def __getattr__(name: str) -> Any:
    if name == "LLM":  # it is not in `__all__`, or `import *` would need torch
        return import_module(f"{__name__}.llm").LLM
    if name in __all__:
        for module in (import_module(f"{__name__}.{each}") for each in _MODULES):
            if hasattr(module, name):
                return getattr(module, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
