"""The dense Qwen3.5, 3.6 and 3.8: a hybrid decoder, and Qwen3-VL's tower without DeepStack."""

from dataclasses import replace

from turnout.models.base_schemas import VISION_TOWER
from turnout.models.families import qwen3_5_text, qwen3_vl
from turnout.models.families.qwen2_5_vl import COMPOSITE_CONFIG, MEDIA_TOKENS

FAMILY = replace(
    qwen3_5_text.FAMILY,
    # Some text-only exports keep this config, and change only the architecture.
    architectures=("Qwen3_5ForConditionalGeneration", "Qwen3_5ForCausalLM"),
    model_types=("qwen3_5",),
    composite_schema=COMPOSITE_CONFIG.extend(
        defaults=dict(
            image_token_id=248056,
            video_token_id=248057,
            vision_start_token_id=248053,
            vision_end_token_id=248054,
        ),
    ),
    media_tokens=MEDIA_TOKENS,
    prefix="model.language_model",
    skipped_prefixes=("mtp.",),
    weight_renames={
        "model.embed_tokens.": "model.language_model.embed_tokens.",
        "model.layers.": "model.language_model.layers.",
        "model.norm.": "model.language_model.norm.",
        # Some releases of transformers 5 nested the prefixes in the fine-tunes that they saved.
        "model.language_model.language_model.language_model.": "model.language_model.",
        "model.language_model.language_model.": "model.language_model.",
        "model.language_model.visual.": "model.visual.",
    },
    vision=replace(qwen3_vl.VISION, schema=VISION_TOWER.extend(defaults=qwen3_vl.VISION_SIZES)),
    video=qwen3_vl.VIDEO,
)
