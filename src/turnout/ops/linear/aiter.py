"""AITER's 16-bit matrix product, on AMD GPUs."""

import importlib
import inspect

import torch
from packaging.version import InvalidVersion, Version

from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.op import Function
from turnout.ops.linear.op import LINEAR, LinearSpec, check_arguments
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

_MODULES = (
    "aiter.ops.triton.gemm.basic.gemm_a16w16",  # from 0.1.10
    "aiter.ops.triton.gemm_a16w16",  # before that
)
# The most tokens for which AITER may choose each of its tile settings.
_BOUNDS = (1, 4, 8, 16, 32, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
_TILE_ROWS = (16, 32, 64, 128, 256, 512)
# Before 0.1.12: the fewest rows that a tile has in any of its settings, up to each count.
_MIN_TILE_ROWS = {512: 16, 4096: 32, 8192: 128}
_MAX_AT_ONCE = max(_MIN_TILE_ROWS)


def _find_gemm() -> Function:
    """Imports AITER's product from wherever the installed version keeps it."""
    for module in _MODULES:
        try:
            gemm: Function = importlib.import_module(module).gemm_a16w16
            return gemm
        except ModuleNotFoundError as error:
            missing_itself = f"{module}.".startswith(f"{error.name}.")
            if not missing_itself:  # it is there, but something that it imports is not
                raise
    raise ImportError(
        f"aiter has neither {' nor '.join(_MODULES)}. AMD's is distributed as amd-aiter; "
        "the package called aiter on PyPI is unrelated"
    )


def _compiles_for_each_grid(platform: Platform) -> bool:
    """Returns whether the number of tiles is a constant of AITER's kernel, as before 0.1.12."""
    try:
        return Version(platform.libraries.get("aiter", "")) < Version("0.1.12")
    except InvalidVersion:
        return True


def variants(spec: LinearSpec, platform: Platform) -> list[int]:
    """Returns token counts that between them compile every form of AITER's kernels.

    Each tile setting has a form for counts that fill their tiles, and one for those that do not.
    Triton adds forms for multiples of 16. Above 256 tokens the counts are the lowest of each form,
    because the largest batch may end anywhere.
    """
    counts = {1}
    for bound in _BOUNDS[1:]:
        counts.update((bound - 1, bound))
        if bound >= 256:
            counts.update(bound + rows for rows in (1, *_TILE_ROWS))
    if _compiles_for_each_grid(platform):
        counts.update(range(1, 17))
        start = 0
        for stop, rows in _MIN_TILE_ROWS.items():
            for filled in range(start, stop, rows):
                counts.update((filled + 1, filled + 16))
            start = stop
    return sorted(counts)


def build(spec: LinearSpec, device: Device) -> Function:
    gemm = _find_gemm()
    takes_bias = "bias" in inspect.signature(gemm).parameters
    needs_chunks = _compiles_for_each_grid(device.platform)

    def linear(
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        residual: None = None,
    ) -> torch.Tensor:
        check_arguments(spec, x, weight, bias, residual)
        # By keyword, because `bias` was put in before `dtype`. Without `dtype`, float16 would come
        # back as bfloat16.
        bias_argument = dict(bias=bias) if takes_bias else {}
        out: torch.Tensor
        if needs_chunks and len(x) > _MAX_AT_ONCE:  # or each size of image would compile again
            chunks = x.split(_MAX_AT_ONCE)
            out = torch.cat(
                [gemm(x=chunk, w=weight, dtype=spec.dtype, **bias_argument) for chunk in chunks]
            )
        else:
            out = gemm(x=x, w=weight, dtype=spec.dtype, **bias_argument)
        return out if takes_bias or bias is None else out.add_(bias)

    return linear


KERNEL = Kernel(
    op=LINEAR,
    provider="aiter",
    build=build,
    platforms=("rocm",),
    # AITER has tile sizes for no others, and raises without them.
    archs=("gfx942", "gfx950", "gfx1250"),
    requires=("aiter", "triton"),  # this product is written in Triton
    priority=15,
    variants=variants,
    handles=dict(dtype=(torch.bfloat16, torch.float16), outputs=ANY, inputs=ANY, bias=ANY),
)
