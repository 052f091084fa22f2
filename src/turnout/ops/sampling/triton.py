"""Greedy and filtered sampling in one Triton launch, with no sort."""

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, Next, ceil_div, next_power_of_two, options, triton_kernel
from turnout.ops.sampling.op import SAMPLING, RowSettings, SamplingSpec, check_arguments
from turnout.platforms.device import Device

# Measured on an H100.
TILE = 4096
WARPS = 16


def build(spec: SamplingSpec, device: Device) -> Function:
    from turnout.ops.sampling.triton_code import sampling_kernel

    tile = min(TILE, next_power_of_two(spec.vocab_size))
    padded_vocab = ceil_div(spec.vocab_size, tile) * tile
    launch_options = options(device.platform, Next.LATE, warps=min(max(tile // 256, 1), WARPS))

    def sampling(logits: torch.Tensor, settings: RowSettings) -> torch.Tensor:
        rows = check_arguments(spec, logits, settings)
        tokens = logits.new_empty(rows, dtype=torch.int32)
        gaps = logits.new_empty(rows, padded_vocab, dtype=torch.float32)
        ids = tokens.new_empty(rows, padded_vocab)
        sampling_kernel[(rows,)](
            logits,
            *settings,
            gaps,
            ids,
            tokens,
            spec.vocab_size,
            padded_vocab,
            tile,
            **launch_options,
        )
        return tokens

    return sampling


KERNEL = triton_kernel(op=SAMPLING, build=build, handles=dict(dtype=FLOATS, vocab_size=ANY))
