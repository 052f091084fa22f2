"""What the launchers of device kernels share."""

import enum
import functools
from collections.abc import Callable
from typing import Any

import torch

from turnout.dispatch.kernel import Kernel
from turnout.dispatch.op import Function
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
_PORTABLE: dict[str, Any] = dict(
    provider="triton", platforms=("cuda", "rocm", "xpu"), requires=("triton>=3.6",), priority=10
)


class Next(enum.Enum):
    """When a kernel lets the next one start, with dependent launch. Each kernel's was measured on an H100.

    A kernel that starts early fetches its weights early, but its programs crowd onto the processors that have room.
    """

    AT_ONCE = 1
    LATE = 2  # where it says that it is nearly done, or else as it ends


def triton_kernel(*, build: Callable[[Any, Device], Function], **declared: Any) -> Kernel:
    """Declare a kernel in Triton, by the fields of `Kernel`. Unless they say otherwise, it is for any GPU."""

    @functools.wraps(build)
    def build_with_safe_cache(spec: Any, device: Device) -> Function:
        from turnout.ops.cache_code import install, settle_keys

        install()
        function = build(spec, device)
        settle_keys()
        return function

    return Kernel(build=build_with_safe_cache, **(_PORTABLE | declared))


def hopper_kernel(*, handles: dict[str, Any], **declared: Any) -> Kernel:
    """Declare a kernel in Gluon, for the 16-bit tensor cores of Hopper. Triton's interpreter cannot run it."""
    where: dict[str, Any] = dict(
        provider="gluon_hopper", platforms=("cuda",), archs=("sm_90",), priority=20
    )
    return triton_kernel(handles=dict(dtype=FLOATS[:2], **handles), **(where | declared))


def options(platform: Platform, following: Next, warps: int = 4, **others: int) -> dict[str, Any]:
    """Triton's launch options. Fused multiply-add is asked for because Triton 3.10 drops it as the default."""
    chained = (
        dict(NEXT=following.value, launch_pdl=True) if platform.dependent_launch else dict(NEXT=0)
    )
    return dict(num_warps=warps, enable_fp_fusion=True, **chained, **others)


def pipeline_stages(wanted: int, platform: Platform) -> int:
    """On gfx950, Triton 3.9 pads each stage, so that five can overflow the chip, and takes 15 s to compile six."""
    return min(wanted, 3) if platform.kind == "rocm" else wanted


def power_of_two(size: int) -> int:
    """The least power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def expect(
    name: str, tensor: torch.Tensor, dtype: torch.dtype, *shape: int, dense: int = 1
) -> None:
    """Refuse a tensor that a kernel would misread. Its last `dense` dimensions must be contiguous."""
    if tensor.dtype != dtype or tensor.shape != shape:
        raise ValueError(
            f"{name} must be {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}"
        )
    strides, step = tensor.stride(), 1
    for axis in range(-1, -dense - 1, -1):
        if strides[axis] != step and shape[axis] > 1:
            raise ValueError(
                f"{name} must be contiguous in its last {dense} dimensions, but has strides {strides}"
            )
        step *= shape[axis]


def expect_aligned(**tensors: torch.Tensor) -> None:
    """For code that reads 16 bytes at a time, whatever it is given."""
    for name, tensor in tensors.items():
        if (tensor.data_ptr() | tensor.stride(0) * tensor.itemsize) % 16:
            raise ValueError(f"every row of {name} must be aligned to 16 bytes")


def expect_if(
    wanted: bool, name: str, tensor: torch.Tensor | None, dtype: torch.dtype, *shape: int
) -> None:
    """`expect` for a contiguous tensor that only some specs take."""
    if (tensor is not None) != wanted:
        raise ValueError(f"{name} must be given exactly where the spec asks for it")
    if tensor is not None:
        expect(name, tensor, dtype, *shape, dense=len(shape))
