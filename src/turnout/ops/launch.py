"""Helpers for declaring device kernels, sizing their tiles and checking their arguments."""

import enum
import functools
from collections.abc import Callable
from typing import Any, Protocol, Self, TypeVar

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
    """When a kernel lets the next one start, with programmatic dependent launch.

    A kernel that starts early fetches its weights early, but its programs crowd onto the processors
    that have room. Each kernel's choice was measured on an H100.
    """

    AT_ONCE = 1
    LATE = 2  # where it calls `nearly_done`, or else as it ends


class _PipelinedTiles(Protocol):
    """A NamedTuple of tile sizes, with a field for the number of pipeline stages."""

    @property
    def stages(self) -> int: ...

    def _replace(self, *, stages: int) -> Self: ...


_Tiles = TypeVar("_Tiles", bound=_PipelinedTiles)


def triton_kernel(*, build: Callable[[Any, Device], Function], **declared: Any) -> Kernel:
    """Declares a Triton kernel by the fields of `Kernel`. By default it is for any GPU."""

    @functools.wraps(build)
    def build_with_safe_cache(spec: Any, device: Device) -> Function:
        from turnout.ops.cache_code import install, settle_keys

        install()
        function = build(spec, device)
        settle_keys()
        return function

    return Kernel(build=build_with_safe_cache, **(_PORTABLE | declared))


def hopper_kernel(*, handles: dict[str, Any], **declared: Any) -> Kernel:
    """Declares a Gluon kernel for the 16-bit tensor cores of Hopper.

    Triton's interpreter cannot run it.
    """
    defaults: dict[str, Any] = dict(
        provider="gluon_hopper", platforms=("cuda",), archs=("sm_90",), priority=20
    )
    return triton_kernel(handles=dict(dtype=FLOATS[:2]) | handles, **(defaults | declared))


def options(platform: Platform, start_next: Next, warps: int = 4, **others: int) -> dict[str, Any]:
    """Returns the keyword arguments of a Triton launch.

    Fused multiply-add is asked for because Triton 3.10 drops it as the default.
    """
    launch_options = dict(num_warps=warps, enable_fp_fusion=True, NEXT=0, **others)
    if platform.dependent_launch:
        launch_options.update(NEXT=start_next.value, launch_pdl=True)
    return launch_options


def pipeline_stages(wanted: int, platform: Platform) -> int:
    """Returns the `wanted` number of pipeline stages, capped on AMD GPUs.

    On gfx950, Triton 3.9 pads each stage, so that five can overflow the chip, and it takes 15 s to
    compile six.
    """
    return min(wanted, 3) if platform.kind == "rocm" else wanted


def shrink_to_fit(
    tiles: _Tiles,
    platform: Platform,
    shared_bytes: Callable[[_Tiles], int],
    halve: Callable[[_Tiles], _Tiles | None],
) -> _Tiles:
    """Returns the tiles, shrunk until they fit the device's shared memory.

    Pipeline stages go first, down to two. Then `halve` makes the tiles smaller until it returns
    None. The last resort is a single stage.
    """
    while shared_bytes(tiles) > platform.shared_memory > 0:
        smaller = tiles._replace(stages=tiles.stages - 1) if tiles.stages > 2 else halve(tiles)
        if smaller is None:
            return tiles._replace(stages=1)
        tiles = smaller
    return tiles


def next_power_of_two(size: int) -> int:
    """Returns the smallest power of two that is at least `size`."""
    return 1 << max(size - 1, 0).bit_length()


def ceil_div(size: int, step: int) -> int:
    return -(-size // step)


def check_tensor(
    name: str, tensor: torch.Tensor, dtype: torch.dtype, *shape: int, contiguous_dims: int = 1
) -> None:
    """Raises ValueError for a tensor that a kernel would misread.

    It must have this dtype and shape, and be contiguous in its last `contiguous_dims` dimensions.
    """
    if tensor.dtype != dtype or tensor.shape != shape:
        raise ValueError(
            f"{name} must be {dtype} {list(shape)}, not {tensor.dtype} {list(tensor.shape)}"
        )
    strides = tensor.stride()
    expected_stride = 1
    for axis in range(-1, -contiguous_dims - 1, -1):
        if strides[axis] != expected_stride and shape[axis] > 1:
            raise ValueError(
                f"{name} must be contiguous in its last {contiguous_dims} dimensions, "
                f"but has strides {strides}"
            )
        expected_stride *= shape[axis]


def check_aligned(**tensors: torch.Tensor) -> None:
    """Raises ValueError unless every row is aligned, for kernels that read 16 bytes at a time."""
    for name, tensor in tensors.items():
        if (tensor.data_ptr() | tensor.stride(0) * tensor.itemsize) % 16:
            raise ValueError(f"every row of {name} must be aligned to 16 bytes")


def check_optional(
    required: bool, name: str, tensor: torch.Tensor | None, dtype: torch.dtype, *shape: int
) -> None:
    """Checks a contiguous tensor that must be given if `required`, and be None otherwise."""
    if (tensor is not None) != required:
        raise ValueError(f"{name} must be given exactly where the spec asks for it")
    if tensor is not None:
        check_tensor(name, tensor, dtype, *shape, contiguous_dims=len(shape))
