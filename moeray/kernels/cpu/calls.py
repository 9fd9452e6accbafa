"""Kernel calls as records in memory, which machine code runs on threads, at once or again later.

A layer's weights flush the CPU's caches, so Python runs cold between kernels. In a one-token step
it would take a third of the time. Replaying a run of records takes a single call from Python.

A record is int64 words: its length, its number of parts, its entry point, and its arguments.
"""

from collections.abc import Callable
from functools import partial
from types import FunctionType
from typing import Any, Concatenate, ParamSpec

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from moeray.kernels.cpu.arrays import address_of
from moeray.kernels.cpu.codegen import I64
from moeray.kernels.jit import Array, helper, kernel
from moeray.kernels.replays import Work

Arguments = ParamSpec("Arguments")
Threaded = Callable[Concatenate[Array, bool, int, Arguments], None]

_LENGTH, _PARTS, _ENTRY, _ARGUMENTS = range(4)
_LONGEST = 256  # words
_ENTRY_TYPES = (types.int64,) * 3  # part, parts, and the address of the arguments


class Calls:
    """A caller of `threaded` kernels, which can also record the calls for a replay."""

    def __init__(self) -> None:
        # Numba loads its threading library for a cached parallel function, but not for its caller.
        numba.get_num_threads()
        self._record = np.zeros(_LONGEST, np.int64)
        self._captured: list[tuple[Array, object]] | None = None

    def run(
        self,
        function: Threaded[Arguments],
        threads: int,
        *arguments: Arguments.args,
        **_: Arguments.kwargs,
    ) -> None:
        function(self._record, self._captured is None, threads, *arguments, **_)
        if self._captured is not None:
            self._captured.append((self._record[: self._record[_LENGTH]].copy(), arguments))

    def capture(self, work: Work) -> Work:
        """Records the calls of `work` without running them, and returns their replay."""
        self._captured = []
        try:
            work()
            records, arguments = zip(*self._captured, strict=True)
        finally:
            self._captured = None
        return partial(_replay, np.concatenate(records), arguments)


def threaded(function: Callable[Concatenate[int, int, Arguments], None]) -> Threaded[Arguments]:
    """Compile `function(part, parts, ...)` for `Calls.run`, which gives each part a thread."""
    # Numba cannot cache a closure over a compiled function, so the body is bound as a global.
    write = FunctionType(_write_record.__code__, globals() | {"body": helper(function)})
    write.__qualname__, write.__doc__ = function.__qualname__, function.__doc__
    return kernel(write)


def _write_record(record: Array, run: bool, parts: int, *arguments: Any) -> None:
    place = address_of(record[_ARGUMENTS:])
    entry, words = _bind(body, arguments, place)  # type: ignore[name-defined]  # noqa: F821
    record[_LENGTH], record[_PARTS], record[_ENTRY] = _ARGUMENTS + words, parts, entry
    if run:
        _play(record[: record[_LENGTH]])


def _replay(records: Array, arguments: object) -> None:
    """Runs `records`. It takes `arguments` to keep alive the memory that they point to."""
    _play(records)


@partial(kernel, parallel=True)
def _play(records: Array) -> None:
    start = 0
    while start < len(records):
        parts, entry = records[start + _PARTS], records[start + _ENTRY]
        arguments = address_of(records) + 8 * (start + _ARGUMENTS)
        if parts == 1:
            _enter(entry, 0, parts, arguments)
        else:
            for part in numba.prange(parts):
                _enter(entry, part, parts, arguments)
        start += records[start + _LENGTH]


@intrinsic  # type: ignore[untyped-decorator]
def _bind(typing: Any, body: Any, arguments: Any, place: Any) -> Any:
    """Store `arguments` at `place`. Returns an entry that calls `body` on them, and their words."""
    signature = body.get_call_type(typing, (types.int64, types.int64, *arguments), {})

    def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
        convention, kind = context.call_conv, values[1].type
        words = -(-context.get_abi_sizeof(kind) // 8)
        assert _ARGUMENTS + words <= _LONGEST
        b.store(values[1], b.inttoptr(values[2], kind.as_pointer()))

        entry = ir.Function(b.module, convention.get_function_type(types.none, _ENTRY_TYPES), "run")
        entry.linkage = "internal"
        inside = ir.IRBuilder(entry.append_basic_block())
        *part_and_parts, address = convention.get_arguments(entry)
        stored = inside.load(inside.inttoptr(address, kind.as_pointer()))
        unpacked = cgutils.unpack_tuple(inside, stored)
        context.get_function(body, signature)(inside, part_and_parts + unpacked)
        convention.return_native_none(inside)
        return cgutils.pack_array(b, [b.ptrtoint(entry, I64), I64(words)])

    return types.UniTuple(types.int64, 2)(body, arguments, place), emit


@intrinsic  # type: ignore[untyped-decorator]
def _enter(typing: Any, entry: Any, part: Any, parts: Any, arguments: Any) -> Any:
    """Calls an entry that `_bind` made."""

    def emit(context: Any, b: Any, _: Any, values: Any) -> Any:
        kind = context.call_conv.get_function_type(types.none, _ENTRY_TYPES)
        function = b.inttoptr(values[0], kind.as_pointer())
        context.call_conv.call_function(b, function, types.none, _ENTRY_TYPES, values[1:])
        return context.get_dummy_value()

    return types.none(types.int64, *_ENTRY_TYPES), emit
