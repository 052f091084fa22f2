"""Greedy and filtered sampling in one Triton launch, with no sort."""

import torch

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS, Next, ceil_div, expect, options, power_of_two, triton_kernel
from turnout.ops.sampling.op import SAMPLING, RowSettings, SamplingSpec
from turnout.platforms.device import Device

# Measured on an H100.
TILE = 4096
WARPS = 16


def build(spec: SamplingSpec, device: Device) -> Function:
    from turnout.ops.sampling.triton_code import sampling_kernel

    tile = min(TILE, power_of_two(spec.vocab_size))
    room = ceil_div(spec.vocab_size, tile) * tile
    launch = options(device.platform, Next.LATE, warps=min(max(tile // 256, 1), WARPS))

    def sampling(logits: torch.Tensor, settings: RowSettings) -> torch.Tensor:
        rows = logits.shape[0]
        expect("logits", logits, spec.dtype, rows, spec.vocab_size, dense=2)
        for name, values in zip(settings._fields, settings, strict=True):
            expect(name, values, torch.int32 if name == "top_k" else torch.float32, rows)
        tokens = logits.new_empty(rows, dtype=torch.int32)
        gaps, ids = logits.new_empty(rows, room, dtype=torch.float32), tokens.new_empty(rows, room)
        sampling_kernel[(rows,)](
            logits, *settings, gaps, ids, tokens, spec.vocab_size, room, tile, **launch
        )
        return tokens

    return sampling


KERNEL = triton_kernel(
    op=SAMPLING,
    build=build,
    handles=dict(dtype=FLOATS, vocab_size=ANY),
)
