"""Numba's machine code, kept on disk in a form that loads without Numba.

Numba's own cache needs Numba imported and its registries filled, which takes 0.7 s. It also misses
a change to any file but the function's own, runs a damaged entry unchecked, and raises an error if
it finds nowhere to write.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import re
import threading
from pathlib import Path
from typing import Any

from turnout.dispatch import disk_cache
from turnout.dispatch.hashing import digest, source_hash
from turnout.platforms.garbage_collection import gc_disabled

_LOCK = threading.Lock()
_CHECKSUM_BYTES = hashlib.sha256().digest_size
_engines: dict[tuple[str, ...], Any] = {}  # each keeps its code in memory
_C_LIBRARY = {"clock_gettime", "expf", "log1pf", "usleep"}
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
    """Returns the address of a C function, compiled from `worker(*variant)` if it is not cached.

    `source` names the module of `turnout.ops` that defines `worker`.
    """
    with _LOCK:
        if (source, *variant) not in _engines:
            _engines[source, *variant] = _link(_object_code(source, variant))
        return int(_engines[source, *variant].get_function_address("worker"))


def _object_code(source: str, variant: tuple[str, ...]) -> bytes:
    """Returns a worker's object file from the disk cache, or else compiles and stores it."""
    folder = source.partition(".")[0]
    name = "numba/" + "-".join((folder, *variant, _key(folder)))
    code = _read(name)
    if code is None:
        code = _compile(source, variant)
        disk_cache.write(name, hashlib.sha256(code).digest() + code)
    return code


def _key(op: str) -> str:
    """Returns a hash of the source, the compiler and its settings, and the processor."""
    here = Path(__file__).parent
    sources = [source_hash(folder) for folder in (here, here.parent / op)]
    settings = sorted(
        (name, value) for name, value in os.environ.items() if re.match("NUMBA_(?!CACHE_DIR)", name)
    )
    return digest(sources, settings, _target())


@functools.cache  # a virtual machine is slow to describe its processor
def _target() -> list[object]:
    """Returns a description of LLVM and of this processor."""
    import llvmlite.binding as llvm

    target = [llvm.llvm_version_info, llvm.get_process_triple(), llvm.get_host_cpu_name()]
    with contextlib.suppress(RuntimeError):  # LLVM cannot list them on every system
        target.append(llvm.get_host_cpu_features().flatten())
    return target


@gc_disabled()  # Numba makes so many objects that Python would walk PyTorch's again and again
def _compile(source: str, variant: tuple[str, ...]) -> bytes:
    """Compiles a worker to an object file that needs nothing but the C library's functions."""
    import llvmlite.binding as llvm

    if os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
        raise RuntimeError("NUMBA_DISABLE_JIT is set, and this kernel runs only as machine code")
    if os.name != "posix":
        raise RuntimeError("this kernel's threads need a POSIX system")
    from turnout.ops.cpu.language_code import CPU, FEATURES

    worker = importlib.import_module(f"turnout.ops.{source}").worker(*variant)
    (overload,) = worker.overloads.values()
    module = llvm.parse_assembly(worker.inspect_llvm(*worker.signatures))
    arguments = ", ".join(f"i64 %argument{index}" for index in range(len(overload.signature.args)))
    entry_point = _ENTRY.format(name=overload.fndesc.mangled_name, arguments=arguments)
    module.link_in(llvm.parse_assembly(entry_point))
    external = [
        function.name
        for function in module.functions
        if function.is_declaration and not function.name.startswith("llvm.")
    ]
    if set(external) - _C_LIBRARY:  # linking would abort the process
        raise RuntimeError(f"the compiled code depends on {', '.join(external)}")
    return bytes(_machine(CPU, FEATURES).emit_object(module))


def _link(code: bytes) -> Any:
    """Loads an object file, and returns the LLVM engine that holds its code."""
    import llvmlite.binding as llvm

    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine


def _machine(cpu: str = "", features: str = "") -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    target = llvm.Target.from_triple(llvm.get_process_triple())
    return target.create_target_machine(cpu, features, opt=3, jit=True)


def _read(name: str) -> bytes | None:
    """Returns an entry's code, or None if no copy of it matches the checksum at its start."""
    for entry in disk_cache.read(name):
        checksum = entry[:_CHECKSUM_BYTES]
        code = entry[_CHECKSUM_BYTES:]
        if hashlib.sha256(code).digest() == checksum:
            return code
    return None
