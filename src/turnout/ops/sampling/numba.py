"""Sampling on a CPU, with a task for each row."""

from typing import NamedTuple

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.cpu.launch import address, launcher, numba_kernel, padded
from turnout.ops.launch import FLOATS, expect
from turnout.ops.sampling.op import SAMPLING, RowSettings, SamplingSpec
from turnout.platforms.device import Device


class Job(NamedTuple):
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

    def sampling(logits: torch.Tensor, settings: RowSettings) -> torch.Tensor:
        rows = logits.shape[0]
        expect("logits", logits, spec.dtype, rows, spec.vocab_size, dense=2)
        for name, values in zip(RowSettings._fields, settings, strict=True):
            expect(name, values, torch.int32 if name == "top_k" else torch.float32, rows)
        tokens = logits.new_empty(rows, dtype=torch.int32)
        tensors = map(address, Job._fields, (logits, *settings, tokens))
        launch(
            rows, Job._make((*tensors, spec.vocab_size)), scratch=2 * 4 * padded(spec.vocab_size)
        )
        return tokens

    return sampling


KERNEL = numba_kernel(op=SAMPLING, build=build, handles=dict(dtype=FLOATS, vocab_size=ANY))
