"""Qwen2.5-VL."""

from turnout.config.family import BlockDesign, Family, VideoDesign, VisionDesign

BLOCK = BlockDesign(
    norms=("norm1", "norm2"),
    qkv=("attn.qkv",),
    output="attn.proj",
    up=("mlp.gate_proj", "mlp.up_proj"),
    down="mlp.down_proj",
    centered=False,
)
DEFAULTS = dict(
    depth=32, num_heads=16, intermediate_size=3420, hidden_act="silu", patch_size=14, spatial_merge_size=2,
    temporal_patch_size=2, window_size=112, fullatt_block_indexes=[7, 15, 23, 31], tokens_per_second=4,
)  # fmt: skip
VISION = VisionDesign(prefix="visual", block=BLOCK, merger=("ln_q", "mlp.0", "mlp.2"), windows=True, defaults=DEFAULTS)
VIDEO = VideoDesign(pixels=(128 * 28**2, 768 * 28**2))
FAMILY = Family(
    architectures=("Qwen2_5_VLForConditionalGeneration",),
    spellings={"model.language_model.": "model.", "model.visual.": "visual."},
    qkv_bias=True,
    vision=VISION,
    video=VIDEO,
)
