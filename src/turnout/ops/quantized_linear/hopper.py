"""`quantized_linear` on Hopper, for any number of tokens."""

from typing import Any, NamedTuple

import torch

from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.op import Function
from turnout.ops.launch import Next, ceil_div, check_aligned, hopper_kernel, options
from turnout.ops.linear.op import ACTIVATIONS
from turnout.ops.quantized_linear.format import CODES_PER_BYTE, QuantizedWeight
from turnout.ops.quantized_linear.hopper_layout import BLOCK_INPUTS, INTERLEAVED
from turnout.ops.quantized_linear.op import (
    QUANTIZED_LINEAR,
    SCALE_DTYPES,
    QuantizedLinearSpec,
    check_arguments,
)
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

# Tiles are chosen for each of these token counts, and serve the counts since the one before.
# The last serves all larger ones too.
_BUCKETS = (2, 16, 32, 64, 128, 256, 512, 1024)


class Tiles(NamedTuple):
    """The tile sizes and launch settings of a kernel.

    `hopper_code.Shape` explains the fields that it shares.
    """

    rows: int
    width: int
    step: int
    ring_kib: int
    registers: int  # for each thread, on average over those that compute and those that copy
    parts: int = 1
    splits: int = 1
    programs: int = 1  # on each processor


def choose_tiles(spec: QuantizedLinearSpec, platform: Platform, tokens: int) -> Tiles:
    """Returns the tiles for up to this many tokens that were fastest in a model on an H100."""
    if tokens > 128:
        return Tiles(128, 256, 64, 176, 168)
    if tokens > 64:
        return Tiles(128, 128, 64, 176, 168)
    few = 2 * ceil_div(spec.outputs, 128) <= platform.processors
    if tokens > 2:
        return Tiles(128, tokens, 128, 200, 168, splits=(4 if spec.outputs <= 4224 else 2) if few else 1)
    parts = 4 if few and _can_divide(spec, 4) else 1
    return Tiles(128, 8, 128, 104, 80, parts=parts, programs=2)


def _scales_weights(spec: QuantizedLinearSpec) -> bool:
    """Returns whether scales are applied to the weights. Otherwise they are, to the sums."""
    return spec.group_size is not None or spec.zero_points or spec.weight_type == "fp4"


def _can_divide(spec: QuantizedLinearSpec, parts: int) -> bool:
    """Returns whether each part of a row would have whole groups and whole blocks of codes."""
    if _scales_weights(spec) and spec.group_size is None:
        return False
    return spec.inputs % (parts * max(spec.group_size or 0, BLOCK_INPUTS)) == 0


def _count_tiles(spec: QuantizedLinearSpec, tiles: Tiles, tokens: int) -> int:
    """Returns the tiles of a product, with each split counted as one."""
    across = ceil_div(tokens * tiles.parts, tiles.width)
    down = ceil_div(spec.outputs * tiles.parts, tiles.rows)
    return across * down * tiles.splits


def launcher(spec: QuantizedLinearSpec, tiles: Tiles, device: Device) -> Function:
    """Returns a function that launches the kernel with these tiles."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from turnout.ops.quantized_linear.hopper_code import Shape, quantized_linear_kernel

    half = spec.outputs // 2
    parts = tiles.parts
    rows = tiles.rows // 2 // parts  # from each half
    scales_weights = _scales_weights(spec)
    groups = ceil_div(tiles.step, spec.group_size or tiles.step)  # in a step
    code_bytes = tiles.step // CODES_PER_BYTE[spec.weight_type]  # of a row, in a step
    group_bytes = groups * (spec.scale_dtype.itemsize + spec.zero_points) if scales_weights else 0
    input_bytes = tiles.width * tiles.step * spec.dtype.itemsize
    stage_bytes = input_bytes + tiles.rows * (code_bytes + group_bytes)
    steps = 2 * ceil_div(spec.inputs, 2 * tiles.step * parts * tiles.splits)
    shape = Shape(
        half=half,
        activation=spec.activation or "",
        weight_type=spec.weight_type,
        group_size=spec.group_size or spec.inputs,
        rows=tiles.rows,
        width=tiles.width,
        step=tiles.step,
        steps=steps,
        stages=min((tiles.ring_kib << 10) // stage_bytes, steps),
        stage_bytes=stage_bytes,
        parts=parts,
        splits=tiles.splits,
    )
    # A thread loads a pair of 8-bit codes, or four pairs of 4-bit codes, at a time.
    load_dtype = torch.uint16 if CODES_PER_BYTE[spec.weight_type] == 1 else torch.int32
    x_layout = NVMMASharedLayout(128, 16, rank=2)
    code_layout = NVMMASharedLayout(min(code_bytes, 128), 8 * load_dtype.itemsize, rank=4)
    code_block = [2, parts, rows, code_bytes // load_dtype.itemsize]
    max_programs = device.platform.processors * tiles.programs // tiles.splits * tiles.splits
    warps = tiles.rows // 16
    launch_options = options(device.platform, Next.AT_ONCE, warps, maxnreg=tiles.registers)
    describe = TensorDescriptor.from_tensor
    counters = None
    if tiles.splits > 1:
        counters = torch.zeros(_count_tiles(spec, tiles, _BUCKETS[-1]), dtype=torch.int32, device=device.torch)

    def describe_groups(values: torch.Tensor | None) -> Any:
        if values is None or not scales_weights:
            return None
        by_part = values.view(parts, -1, 2, half).permute(1, 2, 0, 3)
        layout = NVMMASharedLayout(0, 8 * values.itemsize, rank=4)
        return describe(by_part, [groups, 2, parts, rows], layout)

    def run(
        x: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
    ) -> torch.Tensor:
        tokens = x.shape[0]
        out = x.new_empty(tokens, spec.results)
        if not tokens:
            return out
        num_tiles = _count_tiles(spec, tiles, tokens)
        split_sums = None
        if tiles.splits > 1:
            split_sums = x.new_empty(num_tiles, tiles.rows, tiles.width, dtype=torch.float32)
        codes = weight.codes.view(load_dtype).view(2, half, parts, -1).transpose(1, 2)
        quantized_linear_kernel[(min(num_tiles, max_programs),)](
            describe(x.view(tokens * parts, -1), [tiles.width, tiles.step], x_layout),
            describe(codes, code_block, code_layout),
            describe_groups(weight.scales),
            describe_groups(weight.zero_points),
            weight.global_scales if scales_weights else weight.scales,
            bias,
            residual,
            out,
            split_sums,
            counters,
            num_tiles,
            shape,
            **launch_options,
        )
        return out

    return run


def build(spec: QuantizedLinearSpec, device: Device) -> Function:
    by_bucket = {
        bucket: launcher(spec, choose_tiles(spec, device.platform, bucket), device)
        for bucket in _BUCKETS
    }

    def quantized_linear(
        x: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> Any:
        check_arguments(spec, x, weight, bias, residual)
        check_aligned(x=x, codes=weight.codes, scales=weight.scales)
        bucket = next((bucket for bucket in _BUCKETS if x.shape[0] <= bucket), _BUCKETS[-1])
        return by_bucket[bucket](x, weight, bias, residual)

    return quantized_linear


def _variants(spec: QuantizedLinearSpec, platform: Platform) -> list[int]:
    """Returns a token count for each kind of tile."""
    by_tiles = {choose_tiles(spec, platform, bucket): bucket for bucket in reversed(_BUCKETS)}
    return sorted(by_tiles.values())


def _declare(dtype: torch.dtype, weight_types: tuple[str, ...], **fields: Any) -> Kernel:
    is_packed = CODES_PER_BYTE[weight_types[0]] == 2
    return hopper_kernel(
        op=QUANTIZED_LINEAR,
        build=build,
        variants=_variants,
        layout=INTERLEAVED if is_packed else None,
        handles=dict(
            dtype=(dtype,),
            weight_type=weight_types,
            # The copy engine takes rows of codes and of zero points that are aligned to 16 bytes.
            outputs=range(32, 1 << 24, 32),
            inputs=range(BLOCK_INPUTS, 1 << 24, BLOCK_INPUTS),
            group_size=(None, 16, 32, 64, 128, 256),
            zero_points=ANY,
            shared_weight=(False,) if is_packed else ANY,
            bias=ANY,
            residual=ANY,
            activation=ACTIVATIONS,
            **fields,
        ),
    )


EIGHT_BITS = _declare(torch.bfloat16, ("fp8", "int8"), scale_dtype=SCALE_DTYPES)
FOUR_BITS = _declare(torch.bfloat16, ("int4", "fp4"), scale_dtype=SCALE_DTYPES)
# Only these weights are sure to be within float16's range, because they were rounded from it.
FOUR_BITS_FLOAT16 = _declare(torch.float16, ("int4",), scale_dtype=(torch.float16,))
