"""PyTorch's fused attention, on one run of patches at a time."""

from collections.abc import Sequence

import torch

from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.op import Function
from turnout.ops.launch import FLOATS
from turnout.ops.sdpa import fused_attention
from turnout.ops.vision_attention.op import VISION_ATTENTION, VisionAttentionSpec
from turnout.platforms.device import Device


def build(spec: VisionAttentionSpec, device: Device) -> Function:
    def attention(
        q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, lengths: Sequence[int]
    ) -> torch.Tensor:
        split_qkv = [
            tensor.transpose(0, 1)[None].split(list(lengths), dim=2) for tensor in (q, k, v)
        ]
        results = [fused_attention(*run)[0].transpose(0, 1) for run in zip(*split_qkv, strict=True)]
        return results[0].contiguous() if len(results) == 1 else torch.cat(results)

    return attention


KERNEL = Kernel(
    op=VISION_ATTENTION,
    provider="torch",
    build=build,
    platforms=ANY,
    handles=dict(dtype=FLOATS, heads=ANY, head_dim=ANY, window=ANY),
)
