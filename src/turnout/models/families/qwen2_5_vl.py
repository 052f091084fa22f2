"""Qwen2.5-VL: Qwen2's decoder with MRoPE, and a vision tower with window attention."""

from turnout.config.family import (
    BlockSpec,
    Family,
    MergerNames,
    ProcessorSpec,
    VideoSpec,
    VisionSpec,
)
from turnout.models.base_schemas import (
    DECODER,
    PIXEL_PROCESSOR,
    PRETRAINED,
    QWEN_WINDOW_DEFAULTS,
    VISION_TOWER,
)

COMPOSITE_CONFIG = PRETRAINED.extend(
    defaults=dict(
        text_config=None,
        vision_config=None,
        image_token_id=151655,
        video_token_id=151656,
        vision_start_token_id=151652,
        vision_end_token_id=151653,
        tie_word_embeddings=False,
    ),
    restricted=dict(is_causal=(True, None)),
)
TEXT_CONFIG = DECODER.extend(
    defaults=dict(
        QWEN_WINDOW_DEFAULTS,
        vocab_size=152064,
        hidden_size=8192,
        intermediate_size=29568,
        num_hidden_layers=80,
        num_attention_heads=64,
        num_key_value_heads=8,
        max_position_embeddings=32768,
        rms_norm_eps=1e-5,
        max_window_layers=80,
    ),
    extras=dict(rope_theta=1e6, tie_word_embeddings=False),
)
VISION_CONFIG = VISION_TOWER.extend(
    defaults=dict(
        depth=32,
        hidden_size=3584,
        intermediate_size=3420,
        hidden_act="silu",
        patch_size=14,
        window_size=112,
        fullatt_block_indexes=[7, 15, 23, 31],
    ),
)

CLIP_NORMALIZATION = dict(
    image_mean=[0.48145466, 0.4578275, 0.40821073],
    image_std=[0.26862954, 0.26130258, 0.27577711],
)
PUBLISHED_PIXELS = dict(min_pixels=3136, max_pixels=12845056)
IMAGE_PROCESSOR = PIXEL_PROCESSOR.extend(
    defaults=dict(
        CLIP_NORMALIZATION,
        size=dict(shortest_edge=56**2, longest_edge=1280 * 28**2),
        min_pixels=None,
        max_pixels=None,
    ),
    restricted=dict(
        image_processor_type=(
            "Qwen2VLImageProcessor",
            "Qwen2VLImageProcessorFast",
            "Qwen2VLImageProcessorPil",
            "Qwen2_5_VLImageProcessor",
            "Qwen2_5_VLImageProcessorFast",
            None,
        ),
    ),
    inert=("disable_grouping", "image_seq_length"),
)
FRAME_PROCESSOR = PIXEL_PROCESSOR.extend(
    defaults=dict(min_frames=4, max_frames=768),
    restricted=dict(num_frames=(None,), cap_pixels_per_frame=(False, None), video_metadata=(None,)),
    inert=("max_video_tokens", "return_metadata"),  # The first only sizes the cap.
)
VIDEO_PROCESSOR = FRAME_PROCESSOR.extend(
    defaults=dict(
        CLIP_NORMALIZATION,
        size=dict(shortest_edge=128 * 28**2, longest_edge=768 * 28**2),
        min_pixels=None,
        max_pixels=None,
        do_sample_frames=False,
        fps=None,
    ),
    restricted=dict(video_processor_type=("Qwen2VLVideoProcessor", None)),
)

BLOCK = BlockSpec(
    norm1="norm1",
    qkv_proj=("attn.qkv",),
    o_proj="attn.proj",
    norm2="norm2",
    up_proj=("mlp.gate_proj", "mlp.up_proj"),
    down_proj="mlp.down_proj",
    layer_norm=False,
)
VISION = VisionSpec(
    prefix="visual",
    schema=VISION_CONFIG.extend(defaults=dict(tokens_per_second=4)),
    processor=ProcessorSpec(schema=IMAGE_PROCESSOR, published=PUBLISHED_PIXELS),
    block=BLOCK,
    merger=MergerNames(norm="ln_q", up_proj="mlp.0", down_proj="mlp.2"),
    window_attention=True,
)
VIDEO = VideoSpec(
    processor=ProcessorSpec(schema=VIDEO_PROCESSOR, published=PUBLISHED_PIXELS),
    pixels=(128 * 28**2, 768 * 28**2),
)
MEDIA_TOKENS = dict(
    image_token_id="<|image_pad|>",
    video_token_id="<|video_pad|>",
    vision_start_token_id="<|vision_start|>",
    vision_end_token_id="<|vision_end|>",
)
FAMILY = Family(
    architectures=("Qwen2_5_VLForConditionalGeneration",),
    model_types=("qwen2_5_vl", "qwen2_5_vl_text"),  # the model's own class loads either
    schema=TEXT_CONFIG,
    composite_schema=COMPOSITE_CONFIG,
    flat_text_config=True,
    default_mrope_section=(16, 24, 24),
    tokenizer_class="Qwen2Tokenizer",
    media_tokens=MEDIA_TOKENS,
    weight_renames={"model.language_model.": "model.", "model.visual.": "visual."},
    qkv_bias=True,
    sliding_layers="from max_window_layers",
    vision=VISION,
    video=VIDEO,
)
