"""A product for CPUs that widens quantized weights in registers and sums in float32."""

import math
from typing import Literal

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.cpu.launch import address, launcher, numba_kernel
from turnout.ops.cpu.product import BLOCK, ROW_STEP, Job, Product, choose_unit, multiply
from turnout.ops.launch import FLOATS, ceil_div
from turnout.ops.quantized_linear.format import WEIGHT_TYPES, QuantizedWeight
from turnout.ops.quantized_linear.op import (
    QUANTIZED_LINEAR,
    SCALE_DTYPES,
    QuantizedLinearSpec,
    check_arguments,
)
from turnout.platforms.device import Device

# The weight types, with "uint4" for int4 that has zero points.
CodeType = Literal["fp8", "int8", "int4", "uint4", "fp4"]


def table_entry_bytes(code_type: CodeType) -> int:
    """Returns the size of an entry in the scale table. For uint4, offsets follow the scales."""
    return 4 * ROW_STEP * (2 if code_type == "uint4" else 1)


def _span(spec: QuantizedLinearSpec, group_size: int) -> int:
    """Returns how many inputs share an entry of the scale table. Each span is compiled anew."""
    if math.gcd(group_size, spec.inputs) % (2 * BLOCK) == 0:
        return 2 * BLOCK
    return math.gcd(group_size, BLOCK)


def load_product(spec: QuantizedLinearSpec) -> Product:
    """Returns the product for this format, which is compiled if it is not cached."""
    group_size = spec.group_size or ceil_div(spec.inputs, BLOCK) * BLOCK
    span = _span(spec, group_size)
    code_type: CodeType = "uint4" if spec.zero_points else spec.weight_type
    unit = choose_unit(spec.dtype)
    launch = launcher("quantized_linear", spec.dtype, code_type, span, unit)
    table_bytes = ceil_div(spec.inputs, span) * table_entry_bytes(code_type)
    return Product(launch, table_bytes, SCALE_DTYPES.index(spec.scale_dtype), group_size)


def build(spec: QuantizedLinearSpec, device: Device) -> Function:
    product = load_product(spec)

    def quantized_linear(
        x: torch.Tensor,
        weight: QuantizedWeight,
        bias: torch.Tensor | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        check_arguments(spec, x, weight, bias, residual)
        out = x.new_empty((x.shape[0], spec.results))
        job = Job(
            x=address("x", x),
            weight=address("codes", weight.codes),
            scales=address("scales", weight.scales),
            zero_points=address("zero_points", weight.zero_points),
            global_scales=address("global_scales", weight.global_scales),
            bias=address("bias", bias),
            residual=address("residual", residual),
            out=address("out", out),
            outputs=spec.results,
            inputs=spec.inputs,
            parts=spec.outputs // spec.results,
            scale_dtype=product.scale_dtype,
            group_size=product.group_size,
        )
        multiply(product, job, x.shape[0])
        return out

    return quantized_linear


KERNEL = numba_kernel(
    op=QUANTIZED_LINEAR,
    build=build,
    handles=dict(
        dtype=FLOATS,
        outputs=ANY,
        inputs=ANY,
        weight_type=WEIGHT_TYPES,
        group_size=ANY,
        scale_dtype=SCALE_DTYPES,
        zero_points=ANY,
        shared_weight=ANY,
        bias=ANY,
        activation=(None, "swiglu"),
        residual=ANY,
    ),
)
