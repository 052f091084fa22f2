"""Compiles every Triton kernel for a GPU that need not be here, and prints what each launch takes of the chip.

It is a program of its own because a process that has set up Triton's interpreter cannot compile.
"""

import json
import re
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from turnout.bench.kernels import standard_op_uses
from turnout.ops.catalog import built_in_catalog
from turnout.platforms.device import Device
from turnout.platforms.presets import PRESETS

CHIPS = {each.arch: each for each in PRESETS.values() if each.kind in ("cuda", "rocm")}
CHIPS.setdefault(
    "sm_89", replace(CHIPS["sm_86"], arch="sm_89")
)  # the CUDA programming guide gives both 99 KiB
# In PTX: a wait for the kernel before, and each way to write global memory.
WAIT = r"griddepcontrol\.wait"
STORE = (
    r"\b(?:st|atom|red)(?:\.[\w:]+)*\.global|cp(?:\.reduce)?\.async\.bulk(?:\.\w+)*\.global\.shared"
)


class AbsentGpu:
    """Triton's driver from now on. A launch only compiles its kernel, and adds it to `launches`."""

    def __init__(self, arch):
        self.platform = replace(CHIPS[arch], libraries={"triton": triton.__version__})
        self.target = (
            GPUTarget("cuda", int(arch[3:]), 32)
            if arch.startswith("sm_")
            else GPUTarget("hip", arch, 64)
        )
        self.launches = []
        triton.runtime.driver.set_active(self)
        JITFunction.__getitem__ = lambda function, grid: self.launcher(function, grid)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target

    def launcher(self, function, grid):
        def launch(*arguments, **options):
            self.launches.append(
                (function.fn, function.run(*arguments, grid=grid, warmup=True, **options))
            )

        return launch

    def compile(self, kernel, spec):
        """Each launch of each of the kernel's variants, as its Python function and its compiled form."""
        self.launches = []
        function, counts = (
            kernel.bind(spec, Device(self.platform)),
            kernel.variants(spec, self.platform),
        )
        for tokens in counts or [2]:
            function(*kernel.op.sample(spec, tokens, torch.device("meta" if counts else "cpu")))
        return self.launches


def specs(*dtypes):
    # Between them, two products take every kind of tile and both kinds of activation.
    products = {"qkv": dict(activation="gelu"), "gate and up": dict(outputs=2048)}
    needs = [
        (need.op, replace(need.spec, **products.get(need.role, {})))
        for need in standard_op_uses(*dtypes)
    ]
    needs += [
        (op, replace(spec, sinks=True, window=128, head_dim=64))
        for op, spec in needs
        if op.name == "attention"
    ]
    towers = [(op, spec) for op, spec in needs if op.name == "vision_attention" and not spec.window]
    needs += [
        (op, replace(spec, **other))
        for op, spec in towers
        for other in (dict(head_dim=72), dict(window=100))
    ]
    return needs


def eligible(platform, *dtypes):
    """Each kernel that Triton compiles, with each spec that it takes."""
    return [
        (kernel, spec)
        for op, spec in specs(*dtypes)
        for kernel in built_in_catalog().candidates(op, spec)
        if kernel.libraries == ["triton"] and not kernel.objection(spec, platform)
    ]


def waits_and_stores(ptx):
    return [
        "wait" if re.fullmatch(WAIT, each) else "store"
        for each in re.findall(f"{WAIT}|{STORE}", ptx)
    ]


def main(arch, dtypes):
    gpu = AbsentGpu(arch)
    launches = [
        dict(
            kernel=kernel.name,
            function=f"{function.__module__}.{function.__name__}",
            spec=repr(spec),
            shared_memory=compiled.metadata.shared,
            tensor_memory=getattr(compiled.metadata, "tmem_size", None) or 0,
            threads=compiled.metadata.num_warps * gpu.target.warp_size,
            chained="griddepcontrol" in compiled.asm.get("ptx", ""),
            order=waits_and_stores(compiled.asm.get("ptx", "")),
        )
        for kernel, spec in eligible(
            gpu.platform, *(getattr(torch, name) for name in dtypes.split(","))
        )
        for function, compiled in gpu.compile(kernel, spec)
    ]
    print(json.dumps(launches))


if __name__ == "__main__":
    main(*sys.argv[1:])
