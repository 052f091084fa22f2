"""What the launchers of device kernels share."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.kernel import Kernel
from turnout.dispatch.op import Function
from turnout.dispatch.platform import Platform

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_PORTABLE: dict[str, Any] = dict(
    provider="triton", platforms=("cuda", "rocm", "xpu"), requires=("triton>=3.6",), priority=10
)


def triton_kernel(*, build: Callable[[Any, Device], Function], **declared: Any) -> Kernel:
    """Declare a kernel in Triton, by the fields of `Kernel`. Unless they say otherwise, it is for any GPU."""

    @functools.wraps(build)
    def build_with_safe_cache(spec: Any, device: Device) -> Function:
        from turnout.ops.cache_code import install

        install()
        return build(spec, device)

    return Kernel(build=build_with_safe_cache, **(_PORTABLE | declared))


def options(warps: int = 4, **others: int) -> dict[str, Any]:
    """Triton's launch options. Fused multiply-add is asked for because Triton 3.10 drops it as the default."""
    return dict(num_warps=warps, enable_fp_fusion=True, **others)


def pipeline_stages(wanted: int, platform: Platform) -> int:
    """On gfx950, Triton 3.9 pads each stage, so that five can overflow the chip, and takes 15 s to compile six."""
    return min(wanted, 3) if platform.kind == "rocm" else wanted


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def expect(name: str, tensor: torch.Tensor, dtype: torch.dtype, *shape: int, dense: int = 1) -> None:
    """Refuse a tensor that a kernel would misread. Its last `dense` dimensions must be contiguous."""
    if tensor.dtype != dtype or tensor.shape != shape:
        raise ValueError(f"{name} must be {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}")
    strides, step = tensor.stride(), 1
    for axis in range(-1, -dense - 1, -1):
        if strides[axis] != step and shape[axis] > 1:
            raise ValueError(f"{name} must be contiguous in its last {dense} dimensions, but has strides {strides}")
        step *= shape[axis]


def expect_if(wanted: bool, name: str, tensor: torch.Tensor | None, dtype: torch.dtype, *shape: int) -> None:
    """`expect` for a contiguous tensor that only some specs take."""
    if (tensor is not None) != wanted:
        raise ValueError(f"{name} must be given exactly where the spec asks for it")
    if tensor is not None:
        expect(name, tensor, dtype, *shape, dense=len(shape))
