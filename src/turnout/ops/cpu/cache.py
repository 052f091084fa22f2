"""Numba's machine code, kept on disk in a form that loads without Numba.

Numba's own cache needs Numba imported and its registries filled, which takes 0.7 s. It also misses a change to any file
but the function's own, runs a damaged entry unchecked, and raises an error if it finds nowhere to write.
"""

import contextlib
import functools
import gc
import hashlib
import importlib
import os
import re
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from turnout.dispatch import disk_cache
from turnout.dispatch.hashing import digest, source_hash

_LOCK = threading.Lock()
_DIGEST = hashlib.sha256().digest_size
_engines: dict[tuple[str, ...], Any] = {}  # each keeps its code in memory
_C_LIBRARY = {"clock_gettime", "expf", "usleep"}
# Numba's calling convention puts places for the result and for an exception before the arguments.
_ENTRY = """
declare i32 @"{name}"(i8**, i8**, {arguments})
define void @worker({arguments}) {{
  %result = alloca i8*
  %exception = alloca i8*
  call i32 @"{name}"(i8** %result, i8** %exception, {arguments})
  ret void
}}
"""


def load_worker(source: str, *variant: str) -> int:
    """The address of `worker(*variant)` in a module of `turnout.ops`, as a C function. It is compiled if need be."""
    with _LOCK:
        if (source, *variant) not in _engines:
            folder = source.partition(".")[0]
            name = "numba/" + "-".join((folder, *variant, _key(folder)))
            code = _read(name)
            if code is None:
                code = _compile(source, variant)
                disk_cache.write(name, hashlib.sha256(code).digest() + code)
            _engines[source, *variant] = _link(code)
        return int(_engines[source, *variant].get_function_address("worker"))


def _key(op: str) -> str:
    """A hash of all that decides the machine code: the source, the compiler and its settings, and the processor."""
    here = Path(__file__).parent
    sources = [source_hash(folder) for folder in (here, here.parent / op)]
    settings = sorted(
        item for item in os.environ.items() if re.match("NUMBA_(?!CACHE_DIR)", item[0])
    )
    return digest(sources, settings, _target())


@functools.cache  # a virtual machine is slow to describe its processor
def _target() -> list[object]:
    import llvmlite.binding as llvm

    target = [llvm.llvm_version_info, llvm.get_process_triple(), llvm.get_host_cpu_name()]
    with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system
        target.append(llvm.get_host_cpu_features().flatten())
    return target


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """Numba makes so many objects that Python would walk all of PyTorch's again and again."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@_without_collection()
def _compile(source: str, variant: tuple[str, ...]) -> bytes:
    """An object file that needs nothing but the C library's functions."""
    import llvmlite.binding as llvm

    if os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
        raise RuntimeError("NUMBA_DISABLE_JIT is set, and this kernel runs only as machine code")
    if os.name != "posix":
        raise RuntimeError("this kernel's threads need a POSIX system")
    from turnout.ops.cpu.language_code import CPU, FEATURES

    worker = importlib.import_module(f"turnout.ops.{source}").worker(*variant)
    (result,) = worker.overloads.values()
    module = llvm.parse_assembly(worker.inspect_llvm(*worker.signatures))
    arguments = ", ".join(f"i64 %argument{index}" for index in range(len(result.signature.args)))
    module.link_in(
        llvm.parse_assembly(_ENTRY.format(name=result.fndesc.mangled_name, arguments=arguments))
    )
    needs = [
        each.name
        for each in module.functions
        if each.is_declaration and not each.name.startswith("llvm.")
    ]
    if set(needs) - _C_LIBRARY:  # linking would abort the process
        raise RuntimeError(f"the compiled code depends on {', '.join(needs)}")
    return bytes(_machine(CPU, FEATURES).emit_object(module))


def _link(code: bytes) -> Any:
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _machine(cpu: str = "", features: str = "") -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu, features, opt=3, jit=True
    )


def _read(name: str) -> bytes | None:
    """An entry starts with its checksum. A damaged one is a miss."""
    intact = (
        entry
        for entry in disk_cache.read(name)
        if hashlib.sha256(entry[_DIGEST:]).digest() == entry[:_DIGEST]
    )
    return next((entry[_DIGEST:] for entry in intact), None)
