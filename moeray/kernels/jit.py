"""Decorators that compile functions with Numba and keep the machine code on disk."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from filelock import FileLock
from numba.core.caching import UserProvidedCacheLocator
from numba.core.compiler_lock import global_compiler_lock
from numpy.typing import NDArray

from moeray.machine import kernel_cache

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_PATIENCE_SECONDS = 20
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def _cache_folder() -> Path:
    """Numba notices edits to a function's own file only, so the folder is named for the others."""
    kernels = Path(__file__).parent
    shared = "jit.py", "interface.py", "grouping.py", "../formats.py", "../spec.py"
    sources = [kernels / name for name in shared]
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
    compiled.compile = partial(_compile_once, compiled.compile, function.__qualname__)
    return cast(Function, compiled)


def _compile_once(compile: Callable[[Any], Any], name: str, signature: Any) -> Any:
    """Of the processes that need a kernel at once, one compiles it and the others then load it."""
    digest = hashlib.sha256(f"{name}{signature}".encode()).hexdigest()[:16]
    with ExitStack() as locks:
        locks.enter_context(global_compiler_lock)  # first, or two threads could deadlock
        with suppress(OSError):  # a timeout too, for the other process may be frozen
            locks.enter_context(FileLock(Path(_CACHE_FOLDER, f"{digest}.lock"), _PATIENCE_SECONDS))
        return compile(signature)


@helper
def share(total: int, part: int, parts: int) -> tuple[int, int]:
    """The bounds of one of `parts` nearly equal pieces of `range(total)`."""
    return total * part // parts, total * (part + 1) // parts


@helper
def pieces(total: int, size: int) -> int:
    """How many pieces of at most `size` make up `total`."""
    return (total + size - 1) // size
