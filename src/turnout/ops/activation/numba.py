"""The gated activation on a CPU."""

from typing import NamedTuple

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.activation.op import ACTIVATION, ActivationSpec
from turnout.ops.cpu.launch import address, by_rows, launcher, numba_kernel
from turnout.ops.launch import FLOATS, expect


class Job(NamedTuple):
    gate_up: int
    out: int
    tokens: int
    rows: int  # in a task
    size: int


def build(spec: ActivationSpec, device: Device) -> Function:
    launch = launcher("activation", spec.dtype)

    def activation(gate_up: torch.Tensor) -> torch.Tensor:
        tokens = gate_up.shape[0]
        expect("gate_up", gate_up, spec.dtype, tokens, 2 * spec.size, dense=2)
        out, (tasks, rows) = gate_up.new_empty((tokens, spec.size)), by_rows(tokens, spec.size)
        launch(tasks, Job(address("gate_up", gate_up), address("out", out), tokens, rows, spec.size))
        return out

    return activation


KERNEL = numba_kernel(op=ACTIVATION, build=build, handles=dict(dtype=FLOATS, size=ANY))
