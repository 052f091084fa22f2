"""What kernels are written with. They run without Numba's run time, and their addresses are plain integers."""

from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin

_TRIPLE, CPU, FEATURES = cpu_target.target_context.codegen().magic_tuple()
ARM = _TRIPLE.startswith(("aarch64", "arm64"))
I8, I16, I32, I64, F32 = (
    ir.IntType(8),
    ir.IntType(16),
    ir.IntType(32),
    ir.IntType(64),
    ir.FloatType(),
)
INTEGER = types.int64

# Nothing may allocate, or raise an exception as Python's division would.
_OPTIONS = dict(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
compiled, inlined = numba.njit(**_OPTIONS), numba.njit(inline="always", **_OPTIONS)


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


def entry(function: Any) -> Any:
    """Compiles a function of integers for `cache.py`. A kernel's is `(job's address, task, scratch memory)`."""
    return numba.njit(types.void(*[INTEGER] * function.__code__.co_argcount), **_OPTIONS)(function)


def primitive(signature: Any, name: Any = None) -> Callable[[Any], Any]:
    """Lets compiled code call `emit(builder, *arguments)`, which writes LLVM code. `name` may be an operator."""

    def declare(emit: Any) -> Any:
        key = name or emit
        infer_global(
            key,
            types.Function(
                type("Primitive", (ConcreteTemplate,), dict(key=key, cases=[signature]))
            ),
        )
        lower_builtin(key, *signature.args)(
            lambda context, builder, _, arguments: emit(builder, *arguments)
        )
        return emit

    return declare


def pointer(builder: Any, address: Any, kind: Any = I8) -> Any:
    return builder.inttoptr(address, kind.as_pointer())


def load(builder: Any, place: Any, kind: Any, offset: int = 0) -> Any:
    return builder.load(
        builder.bitcast(builder.gep(place, [I64(offset)]), kind.as_pointer()), align=1
    )


def store(builder: Any, place: Any, value: Any, offset: int = 0) -> None:
    builder.store(
        value, builder.bitcast(builder.gep(place, [I64(offset)]), value.type.as_pointer()), align=1
    )


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    return builder.shuffle_vector(
        first, second, ir.VectorType(I32, len(lanes))([int(lane) for lane in lanes])
    )


def splat(like: Any, value: float) -> Any:
    return like.type([value] * like.type.count)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def fetch(builder: Any, place: Any) -> None:
    """Into the L2 cache. No address makes it fault."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), place, I32(0), I32(2), I32(1))


def _array_of(kind: Any, element: Any) -> Any:
    return primitive(types.CPointer(kind)(INTEGER))(
        lambda builder, address: pointer(builder, address, element)
    )


def reader(record: Any) -> Any:
    """A function from an address to the NamedTuple that `launch.py` packed there."""
    fields = [
        types.float64 if each is float else INTEGER for each in record.__annotations__.values()
    ]
    kind = types.BaseTuple.from_types(fields, record)
    stored = cpu_target.target_context.get_value_type(kind)
    return primitive(kind(INTEGER))(
        lambda builder, address: load(builder, pointer(builder, address), stored)
    )


floats, int32s, int64s = (
    _array_of(types.float32, F32),
    _array_of(types.int32, I32),
    _array_of(INTEGER, I64),
)
prefetch = primitive(types.void(INTEGER))(
    lambda builder, address: fetch(builder, pointer(builder, address))
)
