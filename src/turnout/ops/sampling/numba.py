"""Sampling on a CPU, with a task for each row."""

from typing import NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.cpu.launch import address, launcher, numba_kernel, padded
from turnout.ops.launch import FLOATS
from turnout.ops.sampling.op import SAMPLING, RowSettings, SamplingSpec, check_arguments
from turnout.platforms.device import Device


class Job(NamedTuple):
    """The arguments of a launch. Tensors are addresses."""

    logits: int
    temperature: int
    top_k: int
    top_p: int
    min_p: int
    draw: int
    tokens: int
    vocab_size: int


def build(spec: SamplingSpec, device: Device) -> Function:
    launch = launcher("sampling", spec.dtype)
    scratch = 2 * 4 * padded(spec.vocab_size)  # a row's logits and weights

    def sampling(logits: torch.Tensor, settings: RowSettings) -> torch.Tensor:
        rows = check_arguments(spec, logits, settings)
        tokens = logits.new_empty(rows, dtype=torch.int32)
        addresses = map(address, Job._fields, (logits, *settings, tokens))
        launch(rows, Job._make((*addresses, spec.vocab_size)), scratch=scratch)
        return tokens

    return sampling


KERNEL = numba_kernel(op=SAMPLING, build=build, handles=dict(dtype=FLOATS, vocab_size=ANY))
