"""Qwen3-VL-MoE: Qwen3-VL, with a mixture of experts in place of the MLP."""

from dataclasses import replace

from turnout.config.family import LayerClasses
from turnout.models.base_schemas import CACHE_WINDOW_EXTRAS
from turnout.models.families import qwen3_vl
from turnout.models.families.qwen3_moe import SPARSE_DECODER

TEXT_CONFIG = SPARSE_DECODER.extend(
    defaults=dict(
        intermediate_size=5632,
        num_attention_heads=16,
        num_key_value_heads=16,
        head_dim=None,
        max_position_embeddings=128000,
        moe_intermediate_size=1408,
        num_experts=60,
        num_experts_per_tok=4,
    ),
    extras=dict(CACHE_WINDOW_EXTRAS, rope_theta=500000.0),
    inert=("tie_word_embeddings",),  # The composite config's decides.
)

FAMILY = replace(
    qwen3_vl.FAMILY,
    architectures=("Qwen3VLMoeForConditionalGeneration",),
    model_types=("qwen3_vl_moe",),
    schema=TEXT_CONFIG,
    layers=LayerClasses(experts="moe.SparseMoeBlock"),
)
