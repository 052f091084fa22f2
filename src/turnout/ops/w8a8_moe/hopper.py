"""`w8a8_moe` on Hopper, with the tallest tiles of its `w8a8_linear`."""

from turnout.dispatch.op import Function
from turnout.ops.launch import hopper_kernel
from turnout.ops.quantize.format import FP8_GROUP_SIZE
from turnout.ops.w8a8_linear import hopper as w8a8_linear
from turnout.ops.w8a8_linear.op import W8A8LinearSpec
from turnout.ops.w8a8_moe.grouped import HANDLES, grouped_w8a8_moe
from turnout.ops.w8a8_moe.op import W8A8_MOE, W8A8ExpertsSpec
from turnout.platforms.device import Device

_ROWS = FP8_GROUP_SIZE  # from each half of a weight, so that gate_up quantizes its own results


def _build_product(spec: W8A8LinearSpec, device: Device) -> Function:
    return w8a8_linear.launcher(spec, _ROWS, device)


def build(spec: W8A8ExpertsSpec, device: Device) -> Function:
    return grouped_w8a8_moe(spec, device, _build_product)


KERNEL = hopper_kernel(
    op=W8A8_MOE,
    build=build,
    variants=lambda spec, platform: [spec.tokens.start],
    handles=dict(
        HANDLES,
        hidden=range(2 * _ROWS, 1 << 17, 2 * _ROWS),
        inner=range(2 * _ROWS, 1 << 17, _ROWS),  # a ring needs two stages
    ),
)
