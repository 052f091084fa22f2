"""Faulty plugin kernels for `norm` and `rope`. Each is the reference with one thing wrong."""

import ctypes
import os
import signal
import subprocess
import sys
import time
from dataclasses import fields, replace
from pathlib import Path
from urllib.error import URLError

import filelock
import torch

from tests.support.plugins import install
from turnout.dispatch import ANY, Kernel
from turnout.ops import NORM, ROPE


def plant(monkeypatch, folder, *providers):
    """Installs the kernels of these names."""
    source = f"""
        from tests.support.planted import KERNELS
        PLUGIN = [KERNELS[name] for name in {providers!r}]
    """
    return install(monkeypatch, folder, source)


def past_the_end(tensor):
    """Writes past a tensor's end without PyTorch's knowledge, as a kernel with no mask does."""
    if tensor.is_cpu:
        ctypes.memset(tensor.data_ptr() + tensor.nbytes, 0, 8)
    else:
        from tests.support.planted_code import fill_unmasked

        fill_unmasked[(1,)](tensor, tensor.numel())
    return tensor


def fault_the_device(out):
    from tests.support.planted_code import fill_unmasked

    fill_unmasked[(1,)](out, 1 << 44)
    return out


def unless_mended(fault):
    """Returns a transient fault, which ends once the file $PLANTED_MENDED exists."""
    return lambda out: out if Path(os.environ["PLANTED_MENDED"]).exists() else fault()


def fail(error):
    raise error


def on_cue(fault):
    """Returns a fault of only the process whose pid the test writes to the file $PLANTED_CUE."""

    def run(out):
        cue = Path(os.environ["PLANTED_CUE"])
        if cue.exists() and cue.read_text() == str(os.getpid()):
            fault()
        return out

    return run


def run_out_once():
    Path(os.environ["PLANTED_MENDED"]).touch()
    raise MemoryError


def interrupt_the_parent():
    os.kill(os.getppid(), signal.SIGINT)
    time.sleep(600)


def outlive_the_parent(out):
    os.system(f"sleep 600 & echo $! $PPID > $PLANTED_MENDED; kill -KILL {os.getppid()}; wait")


def compile_for_long(out):
    """Keeps a subprocess busy once, like a library that builds its kernels on first use."""
    if not Path(os.environ["PLANTED_MENDED"]).exists():
        os.system("end=$(($(date +%s) + 9)); while [ $(date +%s) -lt $end ]; do :; done")
        Path(os.environ["PLANTED_MENDED"]).touch()
    return out


def fail_to_build(output):
    """Raises the error with which FlashInfer reports every failure of ninja."""
    failed = subprocess.CalledProcessError(1, ["ninja", "-v"], output)
    raise RuntimeError(f"Ninja build failed. Ninja output:\n{output}") from failed


def fail_to_download(out):
    """Raises an error whose cause is only logged, as FlashInfer does."""
    print(
        "Downloading meta.h: attempt 4 failed: Temporary failure in name resolution",
        file=sys.stderr,
    )
    raise AssertionError("meta.h not found")


def wait_for_a_lock(out):
    filelock.FileLock(os.environ["PLANTED_MENDED"]).acquire()


# By provider: what its kernel does with the reference's result.
POSTPROCESS = dict(
    sound=lambda out: out,
    slow=lambda out: time.sleep(0.02) or out,
    raises=lambda out: fail(RuntimeError("no kernel image is available\nand more")),
    wrong=lambda out: out * 1.05,
    wrong_when_large=lambda out: out if len(out) < 1000 else out.flip(0),
    wrong_when_few=lambda out: out.flip(0) if 8 <= len(out) <= 64 else out,
    out_of_bounds=past_the_end,
    segfault=lambda out: ctypes.string_at(0),
    exits=lambda out: os._exit(0),
    killed=lambda out: os.kill(os.getpid(), signal.SIGKILL),
    hangs=lambda out: time.sleep(600),
    faults_the_device=fault_the_device,
    waits_for_the_host=lambda out: out if out.sum().item() is not None else None,
    no_memory=unless_mended(lambda: fail(torch.OutOfMemoryError("CUDA out of memory"))),
    no_memory_once=unless_mended(run_out_once),
    interrupts=unless_mended(interrupt_the_parent),
    outlives=outlive_the_parent,
    no_network=lambda out: fail(URLError("Temporary failure in name resolution")),
    compiler_killed=lambda out: fail_to_build(
        "[1/9] c++ -c a.cc\nc++: fatal error: Killed signal terminated cc1plus"
    ),
    compiler_refuses=lambda out: fail_to_build(
        "[1/9] nvcc a.cu\nnvcc fatal : Unsupported gpu architecture 'sm_90a'"
    ),
    download_fails=fail_to_download,
    waits_for_a_lock=wait_for_a_lock,
    compiles_for_long=compile_for_long,
    wrong_on_rank_1=lambda out: out * 1.05 if os.environ["RANK"] == "1" else out,
    hangs_on_cue=on_cue(lambda: time.sleep(600)),
    slow_on_cue=on_cue(lambda: time.sleep(0.7)),
    raises_on_cue=on_cue(lambda: fail(RuntimeError("an illegal memory access was encountered"))),
)


def unfused_handles(op):
    """Returns `handles` for a kernel that takes any value of every field but the fusions."""
    return {field.name: ANY for field in fields(op.spec) if field.name not in op.fusions}


def norm_kernel(provider, postprocess):
    def build(spec, device):
        reference = NORM.reference(spec, device)
        return lambda *arguments: postprocess(reference(*arguments))

    handles = unfused_handles(NORM)
    return Kernel(
        op=NORM, provider=provider, build=build, handles=handles, platforms=ANY, priority=99
    )


def build_crashing_rope(spec, device):
    reference = ROPE.reference(spec, device)

    def rope(q, k, positions, *rest):
        if positions.ndim == 2:
            os.abort()
        return reference(q, k, positions)

    return rope


def build_with_a_c_stub(spec, device):
    """Compiles C in the way that Triton builds its launcher."""
    from triton.runtime.build import compile_module_from_src

    compile_module_from_src("#include <Python.h>", "stub")


KERNELS = {name: norm_kernel(name, postprocess) for name, postprocess in POSTPROCESS.items()}
KERNELS["crashing_mrope"] = Kernel(
    op=ROPE,
    provider="crashing_mrope",
    build=build_crashing_rope,
    handles=unfused_handles(ROPE),
    platforms=("npu",),
    priority=99,
)
KERNELS["c_stub"] = replace(
    KERNELS["sound"], provider="c_stub", build=build_with_a_c_stub, requires=("triton",)
)
