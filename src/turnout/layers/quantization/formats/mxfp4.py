"""gpt-oss's MXFP4. Only its experts are quantized, and `layers/moe/mxfp4.py` reads those."""

from turnout.layers.quantization.scheme import CheckpointFormat, Declaration

FORMAT = CheckpointFormat(("mxfp4", "gpt_oss_mxfp4"), lambda config: Declaration())
