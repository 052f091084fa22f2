"""Qwen2.5-Omni's thinker, which reads images, video and audio and writes text.

The talker and token2wav, which turn that text into speech, are skipped.
"""

from dataclasses import replace

from turnout.config.family import AudioSpec, BlockSpec, Family, ProcessorSpec
from turnout.config.schema import Schema
from turnout.models.base_schemas import DECODER, PRETRAINED, QWEN_WINDOW_DEFAULTS
from turnout.models.families.qwen2_5_vl import BLOCK, VIDEO, VISION, VISION_CONFIG

THINKER_CONFIG = PRETRAINED.extend(
    defaults=dict(
        text_config=None,
        vision_config=None,
        audio_config=None,
        audio_token_index=151646,
        image_token_index=151655,
        video_token_index=151656,
        audio_start_token_id=151647,
        audio_end_token_id=151648,
        position_id_per_seconds=25,
        seconds_per_chunk=2,
        tie_word_embeddings=False,
    ),
    extras=dict(vision_start_token_id=151652, vision_end_token_id=151653),
    # transformers' processor interleaves a video with its sound by 25 and 2, whatever the config
    # says. With other values, the model would then number the tokens by another layout.
    restricted=dict(position_id_per_seconds=(25,), seconds_per_chunk=(2,), is_causal=(True, None)),
    inert=("user_token_id",),
    aliases=dict(
        audio_token_id="audio_token_index",
        image_token_id="image_token_index",
        video_token_id="video_token_index",
    ),
)
TEXT_CONFIG = DECODER.extend(
    defaults=dict(
        QWEN_WINDOW_DEFAULTS,
        vocab_size=152064,
        hidden_size=3584,
        intermediate_size=18944,
        num_hidden_layers=28,
        num_attention_heads=28,
        num_key_value_heads=4,
        max_position_embeddings=32768,
        sliding_window=32768,
    ),
    extras=dict(rope_theta=1e6, head_dim=None),
    inert=("tie_word_embeddings",),  # The thinker's key of that name decides.
)
AUDIO_CONFIG = PRETRAINED.extend(
    defaults=dict(
        num_mel_bins=128,
        encoder_layers=32,
        encoder_attention_heads=20,
        encoder_ffn_dim=5120,
        d_model=1280,
        activation_function="gelu",
        n_window=100,
    ),
    restricted=dict(is_causal=(False, None)),
    inert=(
        "dropout",
        "attention_dropout",
        "activation_dropout",
        "scale_embedding",  # transformers computes the scale and never applies it
        "max_source_positions",
        "output_dim",
    ),
    aliases=dict(
        num_hidden_layers="encoder_layers",
        hidden_size="d_model",
        num_attention_heads="encoder_attention_heads",
        intermediate_size="encoder_ffn_dim",
    ),
)

FEATURE_EXTRACTOR = Schema(
    defaults=dict(sampling_rate=16000, hop_length=160, chunk_length=30, n_fft=400),
    extras=dict(feature_size=None),  # must agree with the tower, if the file gives it at all
    restricted=dict(
        feature_extractor_type=("WhisperFeatureExtractor", None),
        dither=(0,),
        padding_value=(0,),
        padding_side=("right",),
    ),
    inert=("return_attention_mask", "n_samples", "nb_max_frames"),
)
VIDEO_OVERRIDES = dict(
    size=dict(shortest_edge=128 * 28**2, longest_edge=768 * 28**2),
    min_pixels=None,
    max_pixels=None,
)

AUDIO_BLOCK = BlockSpec(
    norm1="self_attn_layer_norm",
    qkv_proj=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    unbiased=("self_attn.k_proj",),
    o_proj="self_attn.out_proj",
    norm2="final_layer_norm",
    up_proj=("fc1",),
    down_proj="fc2",
    eps=1e-5,
)
FAMILY = Family(
    architectures=(
        "Qwen2_5OmniModel",
        "Qwen2_5OmniForConditionalGeneration",
        "Qwen2_5OmniThinkerForConditionalGeneration",
    ),
    model_types=("qwen2_5_omni", "qwen2_5_omni_thinker"),
    schema=TEXT_CONFIG,
    composite_schema=THINKER_CONFIG,
    composite_key="thinker_config",
    default_mrope_section=(16, 24, 24),
    tokenizer_class="Qwen2Tokenizer",
    media_tokens=dict(
        image_token_index="<|IMAGE|>",
        video_token_index="<|VIDEO|>",
        audio_token_index="<|AUDIO|>",
        vision_start_token_id="<|vision_bos|>",
        vision_end_token_id="<|vision_eos|>",
        audio_start_token_id="<|audio_bos|>",
        audio_end_token_id="<|audio_eos|>",
    ),
    prefix="thinker.model",
    lm_head="thinker.lm_head",
    skipped_prefixes=("talker.", "token2wav.", "thinker.audio_tower.audio_bos_eos_token."),
    weight_renames={
        "thinker.model.language_model.": "thinker.model.",
        "thinker.model.visual.": "thinker.visual.",
        "thinker.model.audio_tower.": "thinker.audio_tower.",
        # The rest are for a thinker that was saved alone.
        "model.language_model.": "thinker.model.",
        "model.visual.": "thinker.visual.",
        "model.audio_tower.": "thinker.audio_tower.",
        "model.": "thinker.model.",
        "lm_head.": "thinker.lm_head.",
        "visual.": "thinker.visual.",
        "audio_tower.": "thinker.audio_tower.",
    },
    qkv_bias=True,
    sliding_layers="from max_window_layers",
    vision=replace(
        VISION,
        prefix="thinker.visual",
        schema=VISION_CONFIG,
        block=replace(BLOCK, qkv_proj=("attn.q", "attn.k", "attn.v")),
    ),
    video=replace(VIDEO, processor=replace(VIDEO.processor, overrides=VIDEO_OVERRIDES)),
    audio=AudioSpec(
        prefix="thinker.audio_tower",
        schema=AUDIO_CONFIG,
        processor=ProcessorSpec(schema=FEATURE_EXTRACTOR, published=dict(chunk_length=300)),
        block=AUDIO_BLOCK,
    ),
)
