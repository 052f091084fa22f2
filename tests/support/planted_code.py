"""Device code for the planted kernels."""

import triton
import triton.language as tl


@triton.jit
def fill_unmasked(out, start):
    tl.store(out + start + tl.arange(0, 16), 0.0)
