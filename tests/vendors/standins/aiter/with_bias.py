"""As in AITER 0.1.7 to 0.1.10."""

import torch
from aiter.product import product


def gemm_a16w16(
    x, w, bias=None, dtype=torch.bfloat16, y=None, config=None, activation=None, skip_reduce=False
):
    return product(x, w, bias, dtype, y, config, activation, skip_reduce)
