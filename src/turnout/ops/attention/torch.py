"""PyTorch's fused attention, on one gathered sequence at a time."""

import torch

from turnout.dispatch.device import Device
from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.op import Function
from turnout.ops.attention.op import ATTENTION, AttentionSpec, by_sequence
from turnout.ops.launch import FLOATS
from turnout.ops.sdpa import fused_attention


def _dense(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor | None) -> torch.Tensor:
    if visible is None:  # a group's heads become rows, so that its keys are read once
        return fused_attention(q.flatten(1, 2)[None], k[None], v[None]).reshape(q.shape)
    k, v = (each[:, None].expand(-1, q.shape[1], -1, -1) for each in (k, v))
    return fused_attention(q, k, v, visible)


def build(spec: AttentionSpec, device: Device) -> Function:
    return by_sequence(spec, _dense)


KERNEL = Kernel(
    op=ATTENTION,
    provider="torch",
    build=build,
    platforms=ANY,
    capturable=False,
    handles=dict(dtype=FLOATS, heads=ANY, kv_heads=ANY, head_dim=ANY, block_size=ANY, decode=ANY, window=ANY),
)
