"""`w8a8_moe` in Triton, for the GPUs whose tensor cores take FP8."""

from turnout.dispatch.op import Function
from turnout.ops.launch import triton_kernel
from turnout.ops.w8a8_linear import triton as w8a8_linear
from turnout.ops.w8a8_moe.grouped import HANDLES, grouped_w8a8_moe
from turnout.ops.w8a8_moe.op import W8A8_MOE, W8A8ExpertsSpec
from turnout.platforms.device import Device


def build(spec: W8A8ExpertsSpec, device: Device) -> Function:
    return grouped_w8a8_moe(spec, device, w8a8_linear.large_launcher)


KERNEL = triton_kernel(
    op=W8A8_MOE,
    build=build,
    platforms=w8a8_linear.FP8.platforms,
    archs=w8a8_linear.FP8.archs,
    variants=lambda spec, platform: [spec.tokens.start],
    handles=HANDLES,
)
