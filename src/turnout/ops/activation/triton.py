"""The gated activation in one Triton launch."""

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.activation.op import ACTIVATION, ActivationSpec
from turnout.ops.launch import FLOATS, Next, ceil_div, expect, options, triton_kernel

TILE = 1024  # with four warps, one 16-byte load of 16-bit values for each thread


def build(spec: ActivationSpec, device: Device) -> Function:
    from turnout.ops.activation.triton_code import activation_kernel

    def activation(gate_up: torch.Tensor) -> torch.Tensor:
        tokens = gate_up.shape[0]
        expect("gate_up", gate_up, spec.dtype, tokens, 2 * spec.size, dense=2)
        out = gate_up.new_empty(tokens, spec.size)
        activation_kernel[(tokens * ceil_div(spec.size, TILE),)](
            gate_up, out, spec.size, TILE, **options(device.platform, Next.AT_ONCE)
        )
        return out

    return activation


KERNEL = triton_kernel(
    op=ACTIVATION,
    build=build,
    handles=dict(dtype=FLOATS, size=ANY),
)
