"""PyTorch's fused attention, for inputs whose length changes from call to call."""

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN is left out because it builds a new plan for each new length.
_NON_FLASH_BACKENDS = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fused_attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor | None = None
) -> torch.Tensor:
    """Returns `scaled_dot_product_attention`, avoiding the faults of its GPU kernels.

    q, k and v are [batch, heads, tokens, head_dim].
    """
    # Where heads share their keys, the memory-efficient kernel gives a query that is alone in a
    # later tile (of 32 or 64) the wrong row of the mask. So the last two queries go by themselves.
    num_queries = q.shape[2]
    if mask is not None and k.stride(1) == 0 and num_queries > 1 and num_queries % 32 == 1:
        mask = mask.expand(*mask.shape[:-2], num_queries, -1)
        first = fused_attention(q[:, :, :-2], k, v, mask[..., :-2, :])
        last_two = fused_attention(q[:, :, -2:], k, v, mask[..., -2:, :])
        return torch.cat([first, last_two], dim=2)
    if q.is_cpu:  # it has no cuDNN, and choosing backends costs more than a short decode does
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
    # PyTorch 2.11's split-KV flash kernel writes past its buffer unless the rows fill its last
    # tile, of up to 16.
    backends = _NON_FLASH_BACKENDS
    if q.shape[:3].numel() % 16 == 0:
        backends = [SDPBackend.FLASH_ATTENTION, *backends]
    with sdpa_kernel(backends):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask)
