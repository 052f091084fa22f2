"""PyTorch's fused attention, for inputs whose length changes from call to call."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN is left out because it builds a new plan for each new length.
_OTHERS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fused_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, visible: torch.Tensor | None = None
) -> torch.Tensor:
    """q, k and v are [batch, heads, tokens, head_dim]."""
    if q.is_cpu:  # has no cuDNN, and choosing backends costs more than a short decode does
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
    # PyTorch 2.11's split-KV flash kernel writes past its buffer unless the rows fill its last tile of up to 16.
    whole_tiles = q.shape[:3].numel() % 16 == 0
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, *_OTHERS] if whole_tiles else _OTHERS):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, visible)
