"""PyTorch's fused attention, for inputs whose length changes from call to call."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN is left out because it builds a new plan for each new length.
_OTHERS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fused_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor | None = None
) -> torch.Tensor:
    """q, k and v are [batch, heads, tokens, head_dim]."""
    # Where heads share their keys, the memory-efficient kernel gives a query that is alone in a later tile (of 32 or
    # 64) the wrong row of the mask. So the last two queries go by themselves.
    queries = q.shape[2]
    if visible is not None and k.stride(1) == 0 and queries > 1 and queries % 32 == 1:
        masks = visible.expand(*visible.shape[:-2], queries, -1).split(queries - 2, dim=-2)
        parts = zip(q.split(queries - 2, dim=2), masks, strict=True)
        return torch.cat([fused_attention(some, k, v, mask) for some, mask in parts], dim=2)
    if q.is_cpu:  # has no cuDNN, and choosing backends costs more than a short decode does
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
    # PyTorch 2.11's split-KV flash kernel writes past its buffer unless the rows fill its last tile of up to 16.
    whole_tiles = q.shape[:3].numel() % 16 == 0
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, *_OTHERS] if whole_tiles else _OTHERS):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
