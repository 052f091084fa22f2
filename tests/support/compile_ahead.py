"""Compiles every Triton kernel for a GPU that need not be here, and prints the shared memory that each takes.

It is a program of its own because a process that has set up Triton's interpreter cannot compile.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from turnout.bench.kernels import standard_needs
from turnout.dispatch.device import Device
from turnout.dispatch.platform import Platform
from turnout.ops.catalog import built_in_catalog


class AbsentDriver:
    def __init__(self, target):
        self.target = target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return self.target


def main(arch, dtype, shared_memory):
    target = GPUTarget("cuda", int(arch[3:]), 32) if arch.startswith("sm_") else GPUTarget("hip", arch, 64)
    triton.runtime.driver.set_active(AbsentDriver(target))
    used = {}

    def compile_only(kernel, grid):
        def launch(*arguments, **options):
            compiled = kernel.run(*arguments, grid=grid, warmup=True, **options)
            used[compiled.name] = compiled.metadata.shared

        return launch

    JITFunction.__getitem__ = compile_only
    platform = Platform(kind="cuda", arch=arch, name=arch, memory=0, processors=100, shared_memory=int(shared_memory))
    device = Device(platform)
    for need in standard_needs(getattr(torch, dtype)):
        for kernel in built_in_catalog().candidates(need.op, need.spec):
            if kernel.provider == "triton":
                kernel.bind(need.spec, device)(*need.op.sample(need.spec, 2, device.torch))
    print(json.dumps(used))


if __name__ == "__main__":
    main(*sys.argv[1:])
