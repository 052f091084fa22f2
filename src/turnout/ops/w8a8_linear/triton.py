"""`w8a8_linear` in Triton. Its declarations also tell which GPUs quantize activations at all."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.op import Function
from turnout.ops.launch import (
    FLOATS,
    Next,
    ceil_div,
    options,
    pipeline_stages,
    shrink_to_fit,
    triton_kernel,
)
from turnout.ops.linear.op import ACTIVATIONS
from turnout.ops.quantize.format import (
    FP8_GROUP_SIZE,
    FP8_GROUPS,
    GROUP_SIZES,
    ActivationType,
)
from turnout.ops.quantized_linear.format import QuantizedWeight
from turnout.ops.w8a8_linear.op import (
    ONE_WEIGHT,
    W8A8_LINEAR,
    ExpertTiles,
    W8A8LinearSpec,
    check_arguments,
)
from turnout.ops.w8a8_linear.output_quant import OUTPUT_FORMATS, empty_result, with_output_quant
from turnout.platforms.device import Device

_MAX_SMALL_TOKENS = 512


class Tiles(NamedTuple):
    """The tile sizes and launch settings of the kernel."""

    rows: int  # outputs
    width: int  # tokens
    warps: int
    stages: int


_SMALL_TILES = Tiles(rows=64, width=64, warps=4, stages=4)
_LARGE_TILES = Tiles(rows=128, width=128, warps=8, stages=3)
# These hold a group of results. On an H200, they are also a quarter faster than the large ones.
_SWIGLU_GROUP_TILES = Tiles(rows=2 * FP8_GROUP_SIZE, width=64, warps=8, stages=3)


@dataclass(frozen=True)
class _Archs:
    """NVIDIA's architectures from a compute capability on, and some of AMD's."""

    min_capability: int
    amd: tuple[str, ...]

    def __contains__(self, arch: object) -> bool:
        capability = str(arch).removeprefix("sm_")
        return int(capability) >= self.min_capability if capability.isdigit() else arch in self.amd


def _launcher(spec: W8A8LinearSpec, tiles: Tiles, device: Device) -> Function:
    """Returns a function that launches the kernel with these tiles, or with fewer stages."""
    from turnout.ops.w8a8_linear.triton_code import Shape, w8a8_kernel

    platform = device.platform
    step = spec.input_format.group_size or 128
    tiles = shrink_to_fit(
        tiles._replace(stages=pipeline_stages(tiles.stages, platform)),
        platform,
        shared_bytes=lambda tiles: tiles.stages * (tiles.rows + tiles.width) * (step + 4),
        halve=lambda tiles: tiles._replace(width=64) if tiles.width > 64 else None,
    )
    launch_options = options(platform, Next.LATE, tiles.warps, num_stages=tiles.stages)
    shape = Shape(
        outputs=spec.outputs,
        inputs=spec.inputs,
        activation=spec.activation or "",
        grouped_inputs=spec.input_format.group_size is not None,
        grouped_weights=spec.group_size is not None,
        rows=tiles.rows,
        width=tiles.width,
        step=step,
    )
    tile_results = tiles.rows // 2 if spec.activation == "swiglu" else tiles.rows
    fuses_quant = spec.output_format == FP8_GROUPS and tile_results == FP8_GROUP_SIZE

    def run(
        codes: torch.Tensor,
        scales: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        expert_tiles: ExpertTiles = ONE_WEIGHT,
    ) -> Any:
        tokens = codes.shape[0]
        result, out, out_scales = empty_result(spec, tokens, fuses_quant, codes.device)
        programs = ceil_div(tokens, tiles.width) * ceil_div(spec.outputs, tiles.rows)
        w8a8_kernel[(programs,)](
            codes,
            scales,
            weight.codes,
            weight.scales,
            bias,
            residual,
            out,
            out_scales,
            *expert_tiles,
            tokens,
            shape,
            **launch_options,
        )
        return result

    return run if fuses_quant else with_output_quant(run, spec, device)


def large_launcher(spec: W8A8LinearSpec, device: Device) -> Function:
    """Returns a function that launches the kernel with the tiles for many tokens."""
    quantizes_swiglu = spec.output_format == FP8_GROUPS and spec.activation == "swiglu"
    return _launcher(spec, _SWIGLU_GROUP_TILES if quantizes_swiglu else _LARGE_TILES, device)


def build(spec: W8A8LinearSpec, device: Device) -> Function:
    small = _launcher(spec, _SMALL_TILES, device)
    large = large_launcher(spec, device)

    def product(
        codes: torch.Tensor,
        scales: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> Any:
        check_arguments(spec, codes, scales, weight, bias, residual)
        run = small if codes.shape[0] <= _MAX_SMALL_TOKENS else large
        return run(codes, scales, weight, bias, residual)

    return product


def _declare(weight_type: ActivationType, archs: _Archs) -> Kernel:
    return triton_kernel(
        op=W8A8_LINEAR,
        build=build,
        platforms=("cuda", "rocm"),
        archs=archs,
        variants=lambda spec, platform: (_MAX_SMALL_TOKENS, _MAX_SMALL_TOKENS + 1),
        handles=dict(
            dtype=FLOATS[:2],
            outputs=ANY,
            inputs=range(1, 1 << 17),  # the sums of int8 products then fit int32
            weight_type=(weight_type,),
            group_size=GROUP_SIZES,
            input_group_size=GROUP_SIZES,
            scale_dtype=FLOATS,
            block_scales=ANY,
            bias=ANY,
            activation=ACTIVATIONS,
            residual=ANY,
            output_format=OUTPUT_FORMATS,
        ),
    )


# The FP8 of gfx942 is another format, with another exponent bias.
FP8 = _declare("fp8", _Archs(min_capability=89, amd=("gfx950",)))
INT8 = _declare("int8", _Archs(min_capability=80, amd=("gfx942", "gfx950")))
