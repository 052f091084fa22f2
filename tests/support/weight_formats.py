"""The fields of `QuantizedLinearSpec` for the formats that checkpoints have."""

import torch

FORMATS = {
    "fp8": dict(weight_type="fp8"),
    "block_fp8": dict(weight_type="fp8", group_size=128),
    "int8": dict(weight_type="int8", scale_dtype=torch.bfloat16),
    "int8_by_32": dict(weight_type="int8", group_size=32, scale_dtype=torch.bfloat16),
    "w4a16": dict(weight_type="int4", group_size=128, scale_dtype=torch.bfloat16),
    "awq": dict(weight_type="int4", group_size=64, scale_dtype=torch.float16, zero_points=True),
    "awq_by_row": dict(weight_type="int4", scale_dtype=torch.float16, zero_points=True),
    "nvfp4": dict(weight_type="fp4", group_size=16, scale_dtype=torch.float8_e4m3fn),
}
