"""Qwen3-VL's dense models."""

from turnout.config.family import BlockDesign, Family, VideoDesign, VisionDesign

BLOCK = BlockDesign(
    norms=("norm1", "norm2"), qkv=("attn.qkv",), output="attn.proj", up=("mlp.linear_fc1",), down="mlp.linear_fc2"
)
FAMILY = Family(
    architectures=("Qwen3VLForConditionalGeneration",),
    prefix="model.language_model",
    qk_norm=True,
    interleaved=True,
    vision=VisionDesign(
        prefix="model.visual",
        block=BLOCK,
        merger=("norm", "linear_fc1", "linear_fc2"),
        patch_bias=True,
        learned_positions=True,
    ),
    video=VideoDesign(
        pixels=(4096, 24576 * 32**2), total_pixels=True, timestamps=True, keeps_last_frame=True, samples_arrays=True
    ),
)
