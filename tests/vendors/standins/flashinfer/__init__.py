"""A stand-in for FlashInfer.

Its kernels see only the bytes that they are given, and import nothing from Turnout.

STAND_IN_ARCH names the chip, so that each kernel refuses to run where the real one does not exist.
"""

from .formats import (
    SfLayout,
    block_scale_interleave,
    mxfp8_quantize,
    shuffle_matrix_a,
    shuffle_matrix_sf_a,
)
from .fused_moe import CALLS, cutlass_fused_moe, trtllm_fp4_block_scale_moe

__all__ = [
    "CALLS",
    "SfLayout",
    "block_scale_interleave",
    "cutlass_fused_moe",
    "mxfp8_quantize",
    "shuffle_matrix_a",
    "shuffle_matrix_sf_a",
    "trtllm_fp4_block_scale_moe",
]
