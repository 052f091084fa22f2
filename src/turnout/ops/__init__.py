"""The operations that models are made of.

`Linear`, `Rope` and `Mxfp4Moe`, from ops/library, are `torch.nn` modules for any PyTorch program.
Turnout's own models use `turnout.layers` instead. The ops and their specs are for plugins.
"""

from turnout.ops.attention.op import ATTENTION, AttentionSpec
from turnout.ops.embedding.op import EMBEDDING, EmbeddingSpec
from turnout.ops.library.linear import Linear
from turnout.ops.library.mxfp4_moe import Mxfp4Moe
from turnout.ops.library.rope import Rope
from turnout.ops.linear.op import LINEAR, LinearSpec
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec
from turnout.ops.norm.op import NORM, NormSpec
from turnout.ops.rope.op import ROPE, RopeSpec
from turnout.ops.sampling.op import SAMPLING, SamplingSpec
from turnout.ops.vision_attention.op import VISION_ATTENTION, VisionAttentionSpec

__all__ = [
    "ATTENTION",
    "EMBEDDING",
    "LINEAR",
    "MXFP4_MOE",
    "NORM",
    "ROPE",
    "SAMPLING",
    "VISION_ATTENTION",
    "AttentionSpec",
    "EmbeddingSpec",
    "Linear",
    "LinearSpec",
    "MoeSpec",
    "Mxfp4Moe",
    "NormSpec",
    "Rope",
    "RopeSpec",
    "SamplingSpec",
    "VisionAttentionSpec",
]
