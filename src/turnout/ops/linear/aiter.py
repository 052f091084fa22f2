"""AITER's 16-bit matrix product, on AMD GPUs."""

import importlib
import inspect

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.op import Function
from turnout.ops.linear.op import LINEAR, LinearSpec, check_arguments

_MODULES = ("aiter.ops.triton.gemm.basic.gemm_a16w16", "aiter.ops.triton.gemm_a16w16")  # from 0.1.10, and before


def _find_gemm() -> Function:
    for module in _MODULES:
        try:
            gemm: Function = importlib.import_module(module).gemm_a16w16
            return gemm
        except ModuleNotFoundError as error:
            if not f"{module}.".startswith(f"{error.name}."):  # it is there, but something that it imports is not
                raise
    raise ImportError(
        f"aiter has neither {' nor '.join(_MODULES)}. AMD's is distributed as amd-aiter; "
        "the package called aiter on PyPI is unrelated"
    )


def build(spec: LinearSpec, device: Device) -> Function:
    gemm = _find_gemm()
    takes_bias = "bias" in inspect.signature(gemm).parameters

    def linear(
        x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None, residual: None = None
    ) -> torch.Tensor:
        check_arguments(spec, x, weight, bias, residual)
        # By keyword, because `bias` was put in before `dtype`. Without `dtype`, float16 would come back as bfloat16.
        extra = dict(bias=bias) if takes_bias else {}
        out: torch.Tensor = gemm(x=x, w=weight, dtype=spec.dtype, **extra)
        return out if takes_bias or bias is None else out.add_(bias)

    return linear


KERNEL = Kernel(
    op=LINEAR,
    provider="aiter",
    build=build,
    platforms=("rocm",),
    archs=("gfx942", "gfx950", "gfx1250"),  # it has tile sizes for no others, and raises without them
    requires=("aiter", "triton"),  # this product of its is written in Triton
    priority=15,
    variants=lambda spec, platform: (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048),  # where it may change tiles
    handles=dict(dtype=(torch.bfloat16, torch.float16), outputs=ANY, inputs=ANY, bias=ANY),
)
