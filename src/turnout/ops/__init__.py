"""The operations that models are made of.

`Linear`, `Rope` and `Mxfp4Moe`, from ops/library, are `torch.nn` modules for any PyTorch program.
Turnout's own models use `turnout.layers` instead. The ops and their specs are for plugins.
"""

from turnout.ops.attention.op import ATTENTION, AttentionSpec
from turnout.ops.embedding.op import EMBEDDING, EmbeddingSpec
from turnout.ops.gated_delta.op import GATED_DELTA, GatedDeltaSpec
from turnout.ops.library.linear import Linear
from turnout.ops.library.mxfp4_moe import Mxfp4Moe
from turnout.ops.library.rope import Rope
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.ops.moe.op import MOE
from turnout.ops.moe.spec import ExpertsSpec
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec
from turnout.ops.norm.op import NORM, NormSpec
from turnout.ops.quantize.format import FP8_GROUPS, ActivationFormat, QuantizedActivations
from turnout.ops.quantize.op import QUANTIZE, QuantizeSpec
from turnout.ops.quantized_linear.op import QUANTIZED_LINEAR, QuantizedLinearSpec
from turnout.ops.rope.op import ROPE, RopeSpec
from turnout.ops.sampling.op import SAMPLING, SamplingSpec
from turnout.ops.vision_attention.op import VISION_ATTENTION, VisionAttentionSpec
from turnout.ops.w8a8_linear.op import W8A8_LINEAR, W8A8LinearSpec
from turnout.ops.w8a8_moe.op import W8A8_MOE, W8A8ExpertsSpec

__all__ = [
    "ATTENTION",
    "EMBEDDING",
    "FP8_GROUPS",
    "GATED_DELTA",
    "LINEAR",
    "MOE",
    "MXFP4_MOE",
    "NORM",
    "QUANTIZE",
    "QUANTIZED_LINEAR",
    "ROPE",
    "SAMPLING",
    "VISION_ATTENTION",
    "W8A8_LINEAR",
    "W8A8_MOE",
    "ActivationFormat",
    "AttentionSpec",
    "EmbeddingSpec",
    "ExpertsSpec",
    "GatedDeltaSpec",
    "Linear",
    "LinearSpec",
    "MoeSpec",
    "Mxfp4Moe",
    "NormSpec",
    "QuantizeSpec",
    "QuantizedActivations",
    "QuantizedLinearSpec",
    "Rope",
    "RopeSpec",
    "SamplingSpec",
    "VisionAttentionSpec",
    "W8A8ExpertsSpec",
    "W8A8LinearSpec",
]
