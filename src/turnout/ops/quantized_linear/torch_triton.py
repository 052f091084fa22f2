"""PyTorch's product on chunks of the weight that Triton dequantizes, for prompts.

With many tokens the vendor's product wins back the trip through memory, and it has tensor cores on
GPUs where Triton has none.
"""

import math

import torch

from turnout.dispatch.kernel import ANY_COUNT
from turnout.dispatch.op import Function
from turnout.ops.launch import Next, ceil_div, options, triton_kernel
from turnout.ops.linear.torch_triton import with_swiglu
from turnout.ops.quantized_linear.format import CODES_PER_BYTE, FP8_MAX, QuantizedWeight
from turnout.ops.quantized_linear.op import QUANTIZED_LINEAR, QuantizedLinearSpec, check_arguments
from turnout.ops.quantized_linear.triton import HANDLES, as_bytes, has_tensor_cores
from turnout.platforms.device import Device
from turnout.platforms.platform import Platform

_CHUNK_VALUES = 1 << 25  # of the weight, dequantized at one time
_ROWS = 8  # in a tile
_STEP = 512  # inputs in a tile
_LARGEST_VALUES = {"fp8": FP8_MAX, "int8": 128.0, "int4": 15.0, "fp4": 6.0}


def _chunk_rows(spec: QuantizedLinearSpec) -> int:
    """Returns the rows of a chunk, so that chunks are alike and fill the product's tiles."""
    num_chunks = ceil_div(spec.outputs * spec.inputs, _CHUNK_VALUES)
    return min(ceil_div(spec.outputs, 256 * num_chunks) * 256, spec.outputs)


def _float16_units(spec: QuantizedLinearSpec, weight: QuantizedWeight) -> torch.Tensor:
    """Returns for each row a power of two in which its weights are within float16's range.

    It is 1 for ordinary weights. No row is enlarged further than 2 ** -8, so that its results are
    no likelier to overflow than theirs.
    """
    largest = weight.scales.float().abs().amax(0) * _LARGEST_VALUES[spec.weight_type]
    if weight.global_scales is not None:
        largest *= weight.global_scales.abs()
    exponent = largest.clamp(min=2.0**-100).log2().ceil()
    return (exponent - exponent.clamp(-8, 15)).exp2()


def _product(spec: QuantizedLinearSpec, platform: Platform) -> Function:
    """Returns the layer without its activation."""
    from turnout.ops.quantized_linear.torch_triton_code import Shape, dequantize_kernel

    shape = Shape(
        outputs=spec.outputs,
        inputs=spec.inputs,
        weight_type=spec.weight_type,
        codes_per_byte=CODES_PER_BYTE[spec.weight_type],
        groups=spec.groups,
        group_size=spec.group_size or spec.inputs,
        rows=_ROWS,
        step=_STEP,
        span=math.gcd(_STEP, spec.group_size or 0),
    )
    launch_options = options(platform, Next.LATE)
    chunk_rows = _chunk_rows(spec)

    def multiply(
        x: torch.Tensor, weight: QuantizedWeight, bias: torch.Tensor | None
    ) -> torch.Tensor:
        out = x.new_empty(x.shape[0], spec.outputs)
        buffer = x.new_empty(chunk_rows, spec.inputs)
        for first in range(0, spec.outputs, chunk_rows):
            rows = slice(first, first + chunk_rows)
            chunk = buffer[: spec.outputs - first]
            grid = ceil_div(spec.inputs, _STEP), ceil_div(len(chunk), _ROWS)
            dequantize_kernel[grid](*weight, chunk, first, len(chunk), shape, **launch_options)
            if bias is None:
                torch.mm(x, chunk.T, out=out[:, rows])
            else:
                torch.addmm(bias[rows], x, chunk.T, out=out[:, rows])
        return out

    def product(
        x: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        residual: None = None,
    ) -> torch.Tensor:
        check_arguments(spec, x, weight, bias, residual)
        if spec.dtype != torch.float16:
            return multiply(x, as_bytes(weight), bias)
        units = _float16_units(spec, weight)
        row_scales = (1 if weight.global_scales is None else weight.global_scales) / units
        out = multiply(x, as_bytes(weight._replace(global_scales=row_scales)), None)
        return out.mul_(units) if bias is None else torch.addcmul(bias, out, units, out=out)

    return product


def build(spec: QuantizedLinearSpec, device: Device) -> Function:
    product = _product(spec, device.platform)
    return with_swiglu(product, spec.results, device.platform) if spec.activation else product


KERNEL = triton_kernel(
    op=QUANTIZED_LINEAR,
    provider="torch_triton",
    build=build,
    priority=15,
    tokens=ANY_COUNT[64:],
    fastest=lambda spec, platform: ANY_COUNT[512 if has_tensor_cores(spec, platform) else 0 :],
    variants=lambda spec, platform: (65,),
    handles=dict(HANDLES, activation=(None, "swiglu")),
)
