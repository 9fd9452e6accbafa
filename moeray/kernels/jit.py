"""Decorators that compile functions with Numba and keep the machine code on disk."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import UserProvidedCacheLocator
from numpy.typing import NDArray

from moeray.machine import kernel_cache

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def _cache_folder() -> Path:
    """Numba notices edits to a function's own file only, so the folder is named for the others."""
    kernels = Path(__file__).parent
    sources = [kernels / name for name in ("jit.py", "interface.py", "../formats.py")]
    sources += sorted((kernels / "cpu").glob("*.py"))
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return kernel_cache() / digest.hexdigest()[:16]


_CACHE_FOLDER = str(_cache_folder())


class _Locator(UserProvidedCacheLocator):  # type: ignore[misc]
    """Numba's own would compile again for each place where the same source is installed."""

    @classmethod
    def get_suitable_cache_subpath(cls, py_file: str) -> str:
        return Path(py_file).parent.name


def helper(function: Function) -> Function:
    """Compile a function that only other compiled functions call.

    It goes without Numba's runtime, so it cannot allocate, and a slice costs no reference count.
    """
    return cast(Function, numba.njit(function, _nrt=False, no_cpython_wrapper=True, **_OPTIONS))


def kernel(function: Function, *, parallel: bool = False) -> Function:
    """Compile a function that Python calls. It releases the GIL."""
    compiled = numba.njit(function, parallel=parallel, **_OPTIONS)
    config = numba.config
    usual = config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES
    config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = _CACHE_FOLDER, f"{__name__}._Locator"
    compiled.enable_caching()
    config.CACHE_DIR, config.CACHE_LOCATOR_CLASSES = usual
    return cast(Function, compiled)


@helper
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """The bounds of one of `parts` nearly equal pieces of `range(total)`."""
    return total * part // parts, total * (part + 1) // parts


@helper
def pieces(total: int, size: int) -> int:
    """How many pieces of at most `size` make up `total`."""
    return (total + size - 1) // size
