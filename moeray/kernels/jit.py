"""Decorators that compile functions with Numba and keep the machine code on disk."""

import hashlib
import inspect
import logging
import pickle
import sys
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar, cast

import llvmlite
import numba
from filelock import FileLock
from numba.core.caching import NullCache, _cache_log
from numba.core.compiler import CompileResult
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from numba.core.serialize import dumps
from numpy.typing import NDArray

from moeray.kernels.cache_files import read_intact, writable_folder, write_checked
from moeray.machine import kernel_cache

logger = logging.getLogger(__name__)

Array = NDArray[Any]
Function = TypeVar("Function", bound=Callable[..., Any])

_PATIENCE_SECONDS = 20
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}


def _sources_digest() -> str:
    """A digest of the files that any kernel may take code or constants from."""
    kernels = Path(__file__).parent
    sources = [kernels / name for name in ("jit.py", "interface.py", "grouping.py")]
    for folder in kernels / "cpu", kernels.parent / "quant":
        sources += sorted(folder.glob("*.py"))
    return _digest(b"".join(source.read_bytes() for source in sources))


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


_SOURCES = _sources_digest()
_COMPILER = numba.__version__, llvmlite.__version__, sys.implementation.cache_tag


class _DiskCache(NullCache):  # type: ignore[misc]
    """One kernel's machine code, in a file for each signature and CPU.

    Numba's own cache fails on a damaged file or an unwritable folder, and compiles again for each
    place where the same source is installed.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self._name = f"{function.__module__.rpartition('.')[2]}.{function.__qualname__}"
        self._source = _digest(Path(inspect.getfile(function)).read_bytes())

    def load_overload(self, signature: Any, context: Any) -> Any:
        """Loads the machine code, even from a read-only cache such as a container image's."""
        context.refresh()
        path = kernel_cache() / self._file(signature)
        if (content := read_intact(path)) is None:
            content = read_intact(path := self.writable_path(signature))
        if content is None:
            return None
        _cache_log("[cache] data loaded from %r", str(path))
        return CompileResult._rebuild(context, *pickle.loads(content))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        assert not compiled.library.has_dynamic_globals, "its addresses hold in this process alone"
        try:
            write_checked(path := self.writable_path(signature), dumps(compiled._reduce()))
        except OSError as error:
            logger.warning("Cannot keep the compiled kernel %s: %s", self._name, error)
        else:
            _cache_log("[cache] data saved to %r", str(path))

    def writable_path(self, signature: Any) -> Path:
        return writable_folder(kernel_cache()) / self._file(signature)

    def _file(self, signature: Any) -> Path:
        cpu = cpu_target.target_context.codegen().magic_tuple()
        key = repr((self._source, signature, cpu, _COMPILER))
        return Path(_SOURCES, f"{self._name}-{_digest(key.encode())}.nbc")


def helper(function: Function) -> Function:
    """Compiles a function that only other compiled functions call.

    It goes without Numba's runtime, so it cannot allocate, and a slice costs no reference count.
    """
    return cast(Function, numba.njit(function, _nrt=False, no_cpython_wrapper=True, **_OPTIONS))


def kernel(function: Function, *, parallel: bool = False) -> Function:
    """Compiles a function that Python calls. It releases the GIL."""
    compiled = numba.njit(function, parallel=parallel, **_OPTIONS)
    compiled._cache = cache = _DiskCache(function)
    compiled.compile = partial(_compile_once, compiled.compile, cache)
    return cast(Function, compiled)


def _compile_once(compile: Callable[[Any], Any], cache: _DiskCache, signature: Any) -> Any:
    """Of the processes that need a kernel at once, one compiles it and the others then load it."""
    with ExitStack() as locks:
        locks.enter_context(global_compiler_lock)  # first, or two threads could deadlock
        with suppress(OSError):  # a timeout too, for the other process may be frozen
            path = cache.writable_path(signature).with_suffix(".lock")
            locks.enter_context(FileLock(path, _PATIENCE_SECONDS))
        return compile(signature)


@helper
def split_range(total: int, part: int, parts: int) -> tuple[int, int]:
    """The bounds of one of `parts` nearly equal pieces of `range(total)`."""
    return total * part // parts, total * (part + 1) // parts


@helper
def cdiv(total: int, size: int) -> int:
    """Ceiling division: how many pieces of at most `size` make up `total`."""
    return (total + size - 1) // size
