"""Qwen3-VL's dense models: Qwen3's decoder with interleaved MRoPE, and a DeepStack vision tower."""

from turnout.config.family import (
    BlockSpec,
    Family,
    MergerNames,
    ProcessorSpec,
    VideoSpec,
    VisionSpec,
)
from turnout.models.base_schemas import CACHE_WINDOW_EXTRAS, DECODER, VISION_TOWER
from turnout.models.families.qwen2 import SIZES
from turnout.models.families.qwen2_5_vl import (
    COMPOSITE_CONFIG,
    FRAME_PROCESSOR,
    IMAGE_PROCESSOR,
    MEDIA_TOKENS,
)

TEXT_CONFIG = DECODER.extend(
    defaults=dict(SIZES, head_dim=128, max_position_embeddings=128000, attention_bias=False),
    extras=dict(CACHE_WINDOW_EXTRAS, rope_theta=500000.0),
)
VISION_SIZES = dict(
    depth=27,
    hidden_size=1152,
    intermediate_size=4304,
    hidden_act="gelu_pytorch_tanh",
    patch_size=16,
    num_position_embeddings=2304,
)
VISION_CONFIG = VISION_TOWER.extend(
    defaults=dict(VISION_SIZES, deepstack_visual_indexes=[8, 16, 24]),
)

NORMALIZATION = dict(image_mean=[0.5] * 3, image_std=[0.5] * 3)
PUBLISHED_IMAGE = dict(
    NORMALIZATION, patch_size=16, size=dict(shortest_edge=64 * 32**2, longest_edge=16384 * 32**2)
)
PUBLISHED_VIDEO = dict(size=dict(shortest_edge=4 * 32**2, longest_edge=24576 * 32**2))
VIDEO_PROCESSOR = FRAME_PROCESSOR.extend(
    defaults=dict(
        NORMALIZATION,
        size=dict(shortest_edge=128 * 32**2, longest_edge=768 * 32**2),
        patch_size=16,
        do_sample_frames=True,
        fps=2,
    ),
    restricted=dict(video_processor_type=("Qwen3VLVideoProcessor", None)),
)

BLOCK = BlockSpec(
    norm1="norm1",
    qkv_proj=("attn.qkv",),
    o_proj="attn.proj",
    norm2="norm2",
    up_proj=("mlp.linear_fc1",),
    down_proj="mlp.linear_fc2",
)
VISION = VisionSpec(
    prefix="model.visual",
    schema=VISION_CONFIG,
    processor=ProcessorSpec(schema=IMAGE_PROCESSOR, published=PUBLISHED_IMAGE),
    block=BLOCK,
    merger=MergerNames(norm="norm", up_proj="linear_fc1", down_proj="linear_fc2"),
    patch_bias=True,
    learned_positions=True,
)
VIDEO = VideoSpec(
    processor=ProcessorSpec(schema=VIDEO_PROCESSOR, published=PUBLISHED_VIDEO),
    pixels=(4096, 24576 * 32**2),
    total_pixels=True,
    timestamps=True,
    keeps_last_frame=True,
)
FAMILY = Family(
    architectures=("Qwen3VLForConditionalGeneration",),
    model_types=("qwen3_vl",),
    schema=TEXT_CONFIG,
    composite_schema=COMPOSITE_CONFIG,
    default_mrope_section=(24, 20, 20),
    tokenizer_class="Qwen2Tokenizer",
    media_tokens=MEDIA_TOKENS,
    prefix="model.language_model",
    qk_norm=True,
    mrope_interleaved=True,
    vision=VISION,
    video=VIDEO,
)
