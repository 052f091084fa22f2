"""As in AITER 0.1.5."""

import torch
from aiter.product import product


def gemm_a16w16(x, w, dtype=torch.bfloat16, y=None, config=None, activation=None):
    return product(x, w, None, dtype, y, config, activation)
