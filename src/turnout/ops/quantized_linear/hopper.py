"""`quantized_linear` on Hopper's tensor cores, with the weights dequantized in registers."""

import functools
import itertools
from typing import Any

import torch

from turnout.dispatch.kernel import ANY, ANY_COUNT, Kernel
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, Next, ceil_div, check_aligned, hopper_kernel, options
from turnout.ops.linear.op import ACTIVATIONS
from turnout.ops.quantized_linear import triton as portable
from turnout.ops.quantized_linear.format import CODES_PER_BYTE, QuantizedWeight
from turnout.ops.quantized_linear.hopper_layout import BLOCK_INPUTS, INTERLEAVED
from turnout.ops.quantized_linear.hopper_tiles import BOUNDARIES, Tiles, choose_tiles, count_tiles
from turnout.ops.quantized_linear.op import QUANTIZED_LINEAR, QuantizedLinearSpec, check_arguments
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

# What a program gets, by the number of programs on a processor.
_RING_BYTES = {1: 208 << 10, 2: 104 << 10, 3: 70 << 10}
_REGISTERS = {1: 168, 2: 128, 3: 80}  # for a thread, on average over the warps
_GROUP_SIZES = (None, 16, 32, 64, 128, 256)


def _launcher(spec: QuantizedLinearSpec, tiles: Tiles, device: Device) -> Function:
    """Returns a function that launches the kernel with these tiles."""
    from triton.experimental.gluon.language import NVMMASharedLayout
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    from turnout.ops.quantized_linear.hopper_code import Shape, quantized_linear_kernel

    half = spec.outputs // 2
    parts = tiles.parts
    rows = tiles.rows // 2 // parts  # from each half
    scales_weights = spec.group_size is not None or spec.zero_points  # or else the sums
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
        stages=min(_RING_BYTES[tiles.programs] // stage_bytes, steps),
        stage_bytes=stage_bytes,
        parts=parts,
        splits=tiles.splits,
    )
    # A thread loads a pair of 8-bit codes, or four pairs of 4-bit codes, at a time.
    load_dtype = torch.uint16 if CODES_PER_BYTE[spec.weight_type] == 1 else torch.int32
    x_layout = NVMMASharedLayout(128, 16, rank=2)
    code_layout = NVMMASharedLayout(min(code_bytes, 128), 8 * load_dtype.itemsize, rank=4)
    code_block = [2, parts, rows, code_bytes // load_dtype.itemsize]
    max_programs = device.platform.processors * tiles.programs
    warps = tiles.rows // 16
    registers = _REGISTERS[tiles.programs]
    launch_options = options(device.platform, Next.AT_ONCE, warps, maxnreg=registers)
    describe = TensorDescriptor.from_tensor
    counters = None
    if tiles.splits > 1:
        counters = torch.zeros(max_programs, dtype=torch.int32, device=device.torch)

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
        num_tiles = count_tiles(spec, tiles, tokens)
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
    platform = device.platform
    kinds = {choose_tiles(spec, platform, tokens) for tokens in _first_counts()}
    by_tiles = {tiles: _launcher(spec, tiles, device) for tiles in kinds}
    vector = _vector_launcher(spec, platform)

    @functools.cache
    def launcher_for(tokens: int) -> Function:
        if tokens == 1 and vector:
            return vector
        return by_tiles[choose_tiles(spec, platform, tokens)]

    def quantized_linear(
        x: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> Any:
        check_arguments(spec, x, weight, bias, residual)
        check_aligned(x=x, codes=weight.codes, scales=weight.scales)
        if x.shape[0] == 0:
            return x.new_empty(0, spec.results)
        return launcher_for(x.shape[0])(x, weight, bias, residual)

    return quantized_linear


def _vector_launcher(spec: QuantizedLinearSpec, platform: Platform) -> Function | None:
    """Returns the portable kernel for one token of int4, which is faster than tensor cores.

    A plan cannot choose it by itself, as it does for 8 bits, because the layout is not its own.
    """
    tiles = portable.choose_tiles(spec, platform, tokens=1)
    if spec.weight_type != "int4" or tiles.width > 1:
        return None
    return portable.launcher(spec, tiles, platform, interleaved=True)


def _first_counts() -> list[int]:
    """Returns each token count at which the tiles may change."""
    return [2, *(boundary + 1 for boundary in BOUNDARIES)]


def _variants(spec: QuantizedLinearSpec, platform: Platform) -> list[int]:
    """Returns one token, and each count at which the tiles change."""
    runs = itertools.groupby(_first_counts(), lambda tokens: choose_tiles(spec, platform, tokens))
    return [1, *(next(run) for _, run in runs)]


def _declare(formats: dict[str, Any], **declared: Any) -> Kernel:
    shapes: dict[str, Any] = dict(
        # The copy engine takes rows of codes and of zero points that are aligned to 16 bytes.
        outputs=range(32, 1 << 24, 32),
        inputs=range(BLOCK_INPUTS, 1 << 24, BLOCK_INPUTS),
        bias=ANY,
        residual=ANY,
        activation=ACTIVATIONS,
    )
    return hopper_kernel(
        op=QUANTIZED_LINEAR, build=build, variants=_variants, handles=shapes | formats, **declared
    )


_BFLOAT16: dict[str, Any] = dict(
    dtype=(torch.bfloat16,), scale_dtype=FLOATS, group_size=_GROUP_SIZES
)
_INT4: dict[str, Any] = dict(_BFLOAT16, weight_type=("int4",), zero_points=ANY)
EIGHT_BITS = _declare(
    dict(_BFLOAT16, weight_type=("fp8", "int8"), shared_weight=ANY),
    tokens=ANY_COUNT[1:],  # For one token, the portable kernel is faster without tensor cores.
)
INT4 = _declare(_INT4, layout=INTERLEAVED)
# These weights are sure to be within float16's range, because they were rounded from it.
INT4_FLOAT16 = _declare(
    dict(_INT4, dtype=(torch.float16,), scale_dtype=(torch.float16,)), layout=INTERLEAVED
)
NVFP4 = _declare(
    dict(_BFLOAT16, weight_type=("fp4",), scale_dtype=(torch.float8_e4m3fn,), group_size=(16,)),
    layout=INTERLEAVED,
)
