"""Lets compiled functions call code that is written directly as LLVM instructions."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer, infer_global
from numba.extending import lower_builtin

Value = Any  # llvmlite is untyped
Builder = Any
Emitter = Callable[..., Value]

I1, I8, I16, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 16, 32, 64))
F32 = ir.FloatType()


@dataclass(frozen=True)
class ArrayValue:
    """An array as an emitter sees it. Its last axis is contiguous, and uint16 means bfloat16."""

    address: Value
    shape: list[Value]
    strides: list[Value]  # in bytes
    element: str  # NumPy's name for its type
    tag: str | None = None  # see `tagged`

    @property
    def is_bfloat16(self) -> bool:
        return self.element == "uint16"

    @property
    def itemsize(self) -> int:
        return np.dtype(self.element).itemsize


@cache
def tagged(element: type[np.generic], tag: str) -> np.dtype[np.void]:
    """A type that is stored as `element`, and brings `tag` to emitters as a constant.

    Numba compiles a kernel once for each combination of types, and so once for each tag.
    """
    return np.dtype([(tag, element)], align=True)


def register(function: Any, emit: Emitter, result: Any, first: Any = types.Any) -> None:
    """Make `function`, called on a `first` argument in compiled code, expand to `emit`'s code."""

    class Typing(AbstractTemplate):  # type: ignore[misc]
        """Numba's typing rule for `function`."""

        key = function

        def generic(self, arguments: Any, keywords: Any) -> Any:
            if first is types.Any or arguments[0] == first:
                return result(*map(types.unliteral, arguments))
            return None

    def lower(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        values = [
            _convert(context, builder, kind, value)
            for kind, value in zip(signature.args, arguments, strict=True)
        ]
        value = emit(builder, *values)
        return context.get_dummy_value() if value is None else value

    infer(Typing)
    infer_global(function, types.Function(Typing))
    lower_builtin(function, first, types.VarArg(types.Any))(lower)


def instruction(result: Any) -> Callable[[Emitter], Callable[..., Any]]:
    """Define `name(builder, *arguments)`, which compiled code calls as `name(*arguments)`.

    Integers arrive as i64, numbers with a fraction as float, and arrays as `ArrayValue`.
    """

    def define(emit: Emitter) -> Callable[..., Any]:
        register(emit, emit, result)
        return emit

    return define


def _convert(context: Any, builder: Builder, kind: Any, value: Value) -> Any:
    if isinstance(kind, types.Integer):
        return context.cast(builder, value, kind, types.int64)
    if isinstance(kind, types.Float):
        return context.cast(builder, value, kind, types.float32)
    if isinstance(kind, types.Array):
        array = context.make_array(kind)(context, builder, value)
        element, tag = kind.dtype, None
        if isinstance(element, types.Record):
            (tag,) = element.fields
            element = element.typeof(tag)
        return ArrayValue(
            builder.ptrtoint(array.data, I64),
            cgutils.unpack_tuple(builder, array.shape),
            cgutils.unpack_tuple(builder, array.strides),
            element.name,
            tag,
        )
    return value


def call(builder: Builder, name: str, result: Any, *arguments: Value) -> Value:
    """Call one of LLVM's intrinsics."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


@contextmanager
def counted_loop(builder: Builder, count: Value) -> Iterator[Value]:
    """Repeat the enclosed code `count` times, at least once, and yield the index.

    The loop has no test on entry and is never unrolled. With both, LLVM 22 dropped some of a
    tile's stores when Numba optimised it a second time, in the copy that goes to the disk cache.
    """
    entry = builder.block
    body, after = builder.append_basic_block("loop"), builder.append_basic_block("after")
    builder.branch(body)
    builder.position_at_end(body)
    index = builder.phi(I64)
    index.add_incoming(I64(0), entry)
    yield index
    following = builder.add(index, I64(1))
    index.add_incoming(following, builder.block)
    branch = builder.cbranch(builder.icmp_signed("<", following, count), body, after)
    # LLVM wants a loop's metadata to name itself first.
    module = builder.module
    hints = ir.MDValue(module, [], name=str(len(module.metadata)))
    hints.operands = (hints, module.add_metadata(["llvm.loop.unroll.disable"]))
    branch.set_metadata("llvm.loop", hints)
    builder.position_at_end(after)


def pointer(builder: Builder, address: Value, offset: Value, kind: Any) -> Value:
    """A pointer to the `kind` that lies `offset` bytes past `address`."""
    return builder.inttoptr(builder.add(address, offset), kind.as_pointer())


def broadcast(builder: Builder, scalar: Value, lanes: int) -> Value:
    empty = ir.VectorType(scalar.type, lanes)(ir.Undefined)
    first = builder.insert_element(empty, scalar, I32(0))
    return builder.shuffle_vector(first, empty, ir.VectorType(I32, lanes)(None))


def multiply_add(builder: Builder, a: Value, b: Value, c: Value) -> Value:
    """`a * b + c` on vectors, fused wherever the CPU can."""
    return call(builder, f"llvm.fmuladd.v{a.type.count}f32", a.type, a, b, c)
