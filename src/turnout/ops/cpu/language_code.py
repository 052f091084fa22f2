"""The building blocks of the CPU kernels.

The kernels run without Numba's run time, and their addresses are plain integers.
"""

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
I8 = ir.IntType(8)
I16 = ir.IntType(16)
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
INTEGER = types.int64

# Nothing may allocate, or raise an exception as Python's division would.
_OPTIONS = dict(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
compiled = numba.njit(**_OPTIONS)
inlined = numba.njit(inline="always", **_OPTIONS)


def has(feature: str) -> bool:
    """Returns whether the target processor has this LLVM feature."""
    return f"+{feature}" in FEATURES.split(",")


def entry(function: Any) -> Any:
    """Compiles a function of integers as an entry point for `cache.py`.

    A kernel's arguments are its job's address, its task and its scratch memory.
    """
    return numba.njit(types.void(*[INTEGER] * function.__code__.co_argcount), **_OPTIONS)(function)


def primitive(signature: Any, name: Any = None) -> Callable[[Any], Any]:
    """Returns a decorator that lets compiled code call `emit(builder, *arguments)`.

    `emit` writes LLVM code. `name` may be an operator, which `emit` then implements.
    """

    def declare(emit: Any) -> Any:
        key = name or emit
        template = type("Primitive", (ConcreteTemplate,), dict(key=key, cases=[signature]))
        infer_global(key, types.Function(template))
        lower_builtin(key, *signature.args)(
            lambda context, builder, _, arguments: emit(builder, *arguments)
        )
        return emit

    return declare


def pointer(builder: Any, address: Any, kind: Any = I8) -> Any:
    """Emits the conversion of an integer address to a pointer."""
    return builder.inttoptr(address, kind.as_pointer())


def load(builder: Any, base: Any, kind: Any, offset: int = 0) -> Any:
    """Emits an unaligned load, from `offset` bytes after a pointer."""
    source = builder.gep(base, [I64(offset)])
    return builder.load(builder.bitcast(source, kind.as_pointer()), align=1)


def store(builder: Any, base: Any, value: Any, offset: int = 0) -> None:
    """Emits an unaligned store, to `offset` bytes after a pointer."""
    target = builder.gep(base, [I64(offset)])
    builder.store(value, builder.bitcast(target, value.type.as_pointer()), align=1)


def shuffle(builder: Any, first: Any, second: Any, lanes: Sequence[int]) -> Any:
    """Emits a vector of these lanes, which are counted through `first` and on into `second`."""
    mask = ir.VectorType(I32, len(lanes))([int(lane) for lane in lanes])
    return builder.shuffle_vector(first, second, mask)


def splat(like: Any, value: float) -> Any:
    """Returns a constant vector of `like`'s type, with `value` in every lane."""
    return like.type([value] * like.type.count)


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    """Emits a call to an LLVM intrinsic or a C function."""
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def fetch(builder: Any, base: Any) -> None:
    """Emits a prefetch into the L2 cache. No address makes it fault."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), base, I32(0), I32(2), I32(1))


def _array_of(kind: Any, element: Any) -> Any:
    """Returns a primitive that views an address as an array."""
    return primitive(types.CPointer(kind)(INTEGER))(
        lambda builder, address: pointer(builder, address, element)
    )


def record_type(record: Any) -> Any:
    """Returns the Numba type of a NamedTuple that `launch.py` packs."""
    fields = [
        types.float64 if annotation is float else INTEGER
        for annotation in record.__annotations__.values()
    ]
    return types.BaseTuple.from_types(fields, record)


def reader(record: Any) -> Any:
    """Returns a primitive that reads, from an address, the NamedTuple that `launch.py` packed."""
    kind = record_type(record)
    stored = cpu_target.target_context.get_value_type(kind)
    return primitive(kind(INTEGER))(
        lambda builder, address: load(builder, pointer(builder, address), stored)
    )


floats = _array_of(types.float32, F32)
int32s = _array_of(types.int32, I32)
int64s = _array_of(INTEGER, I64)
prefetch = primitive(types.void(INTEGER))(
    lambda builder, address: fetch(builder, pointer(builder, address))
)
