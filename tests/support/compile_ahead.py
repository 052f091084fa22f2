"""Compiles every Triton kernel for a GPU that need not be here, and prints what each one takes.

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

from tests.support.sass import disassemble, overwritten_operands
from tests.support.weight_formats import FORMATS
from turnout.bench.kernels import standard_op_uses
from turnout.ops.catalog import built_in_catalog
from turnout.ops.quantize.format import ACTIVATION_TYPES, FP8_GROUPS, ActivationFormat
from turnout.ops.quantized_linear.op import QUANTIZED_LINEAR, QuantizedLinearSpec
from turnout.platforms.device import Device
from turnout.platforms.presets import PRESETS

CHIPS = {chip.arch: chip for chip in PRESETS.values() if chip.kind in ("cuda", "rocm")}
# The CUDA programming guide gives both 99 KiB.
CHIPS.setdefault("sm_89", replace(CHIPS["sm_86"], arch="sm_89"))
# In PTX: a wait for the kernel before, and each way to write global memory.
WAIT = r"griddepcontrol\.wait"
STORE = (
    r"\b(?:st|atom|red)(?:\.[\w:]+)*\.global|cp(?:\.reduce)?\.async\.bulk(?:\.\w+)*\.global\.shared"
)
REGISTER_WGMMA = r"wgmma\.mma_async\S* \{[^}]*\}, \{"  # whose left operand is in registers


class AbsentGpu:
    """Replaces Triton's driver, so that a launch only compiles its kernel and is recorded."""

    def __init__(self, arch):
        self.platform = replace(CHIPS[arch], libraries={"triton": triton.__version__})
        if arch.startswith("sm_"):
            self.target = GPUTarget("cuda", int(arch[3:]), warp_size=32)
        else:
            self.target = GPUTarget("hip", arch, warp_size=64)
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
            compiled = function.run(*arguments, grid=grid, warmup=True, **options)
            self.launches.append((function.fn, compiled))

        return launch

    def compile(self, kernel, spec):
        """Returns the launches of the kernel's variants, as (Python function, compiled kernel)."""
        self.launches = []
        function = kernel.bind(spec, Device(self.platform))
        counts = kernel.variants(spec, self.platform)
        for tokens in counts or [2]:
            function(*kernel.op.sample(spec, tokens, torch.device("meta" if counts else "cpu")))
        return self.launches


def specs(dtype, weight_dtype=None):
    """Returns (op, spec) pairs that between them reach every path of the device code."""
    # These two products take every kind of tile and both kinds of activation.
    products = {"qkv": dict(activation="gelu"), "gate and up": dict(outputs=2048)}
    products["qkv, fp8"] = dict(outputs=2048)  # so few that even a T4 splits the inputs
    standard = [
        (use.op, replace(use.spec, **products.get(use.role, {})))
        for use in standard_op_uses(dtype, weight_dtype, ACTIVATION_TYPES)
    ]
    variations = []
    for op, spec in standard:
        if op.name == "attention":
            variations.append((op, replace(spec, sinks=True, window=128, head_dim=64)))
        if op.name == "attention" and dtype != torch.float32:
            fused = replace(spec, head_dim=64, output_format=FP8_GROUPS)
            cache_dtype = torch.float8_e4m3fn if spec.decode else None
            variations.append((op, replace(fused, cache_dtype=cache_dtype)))
        if op.name == "attention":  # Qwen3.5's, which takes the most shared memory
            gated = replace(spec, heads=24, kv_heads=4, head_dim=256, output_gate=True)
            variations.append((op, gated))
            if dtype != torch.float32:
                variations.append((op, replace(gated, cache_dtype=torch.float8_e4m3fn)))
        if op.name == "attention" or getattr(spec, "cache_block", None):
            variations.append((op, replace(spec, cache_dtype=torch.float8_e4m3fn)))
        if op.name == "gated_delta" and dtype != torch.float32:
            variations.append((op, replace(spec, output_format=FP8_GROUPS)))
        if getattr(spec, "cache_block", None):  # Qwen3.5's rope
            partial = replace(spec, head_dim=256, rotary_dim=64, sections=(11, 11, 10))
            variations.append((op, replace(partial, norm_unit_offset=True, gated_q=True)))
        if op.name == "moe" and spec.weight_type is None and dtype == torch.bfloat16:
            variations.append((op, replace(spec, weight_dtype=torch.float16)))
        if op.name == "vision_attention" and not spec.window:
            variations.append((op, replace(spec, head_dim=72)))
            variations.append((op, replace(spec, window=100)))
        if op.name == "w8a8_linear" and (spec.weight_type, spec.group_size) == ("fp8", None):
            by_token = ActivationFormat("fp8")
            variations.append((op, replace(spec, activation="swiglu", output_format=by_token)))
            variations.append((op, replace(spec, outputs=2560, input_group_size=128)))
    return standard + variations


def format_specs(dtype):
    """Returns (op, spec) pairs for every weight format, with ragged edges."""
    layer = dict(dtype=dtype, outputs=32 * 65, inputs=2336, bias=True, activation="swiglu")
    return [
        (QUANTIZED_LINEAR, QuantizedLinearSpec(**layer, **fields)) for fields in FORMATS.values()
    ]


def eligible(platform, *dtypes, cases=specs):
    """Returns each kernel that Triton compiles, with each spec that it takes."""
    return [
        (kernel, spec)
        for op, spec in cases(*dtypes)
        for kernel in built_in_catalog().candidates(op, spec)
        if kernel.libraries == ["triton"] and not kernel.objection(spec, platform)
    ]


def waits_and_stores(ptx):
    """Returns "wait" or "store" for each such instruction of the PTX, in order."""
    return [
        "wait" if re.fullmatch(WAIT, match) else "store"
        for match in re.findall(f"{WAIT}|{STORE}", ptx)
    ]


def races(compiled):
    """Returns the instructions that overwrite an operand of a running wgmma."""
    if not re.search(REGISTER_WGMMA, compiled.asm.get("ptx", "")):
        return []
    return overwritten_operands(disassemble(compiled.asm["cubin"]))


def main(arch, dtype_names, case_name="standard"):
    gpu = AbsentGpu(arch)
    dtypes = [getattr(torch, name) for name in dtype_names.split(",")]
    cases = {"standard": specs, "formats": format_specs}[case_name]
    launches = []
    for kernel, spec in eligible(gpu.platform, *dtypes, cases=cases):
        for function, compiled in gpu.compile(kernel, spec):
            ptx = compiled.asm.get("ptx", "")
            launch = dict(
                kernel=kernel.name,
                function=f"{function.__module__}.{function.__name__}",
                spec=repr(spec),
                shared_memory=compiled.metadata.shared,
                tensor_memory=getattr(compiled.metadata, "tmem_size", None) or 0,
                threads=compiled.metadata.num_warps * gpu.target.warp_size,
                chained="griddepcontrol" in ptx,
                order=waits_and_stores(ptx),
                races=races(compiled),
            )
            launches.append(launch)
    print(json.dumps(launches))


if __name__ == "__main__":
    main(*sys.argv[1:])
