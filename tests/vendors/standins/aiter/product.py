"""A stand-in for what every version of AITER's `gemm_a16w16` computes.

Each signature has a file beside this one.
"""

from collections import Counter

import torch

CALLS = Counter()  # by whether there was a bias
ROWS = []  # of each call, which decide the form that the real kernel compiles


def product(x, w, bias, dtype, *unmodelled):
    assert x.ndim == w.ndim == 2 and x.shape[1] == w.shape[1], "Incompatible matrix shapes."
    assert x.dtype == w.dtype and x.dtype in (torch.bfloat16, torch.float16)
    assert not any(unmodelled)
    CALLS[bias is not None] += 1
    ROWS.append(len(x))
    return (x.float() @ w.float().T + (0 if bias is None else bias.float())).to(dtype=dtype)
