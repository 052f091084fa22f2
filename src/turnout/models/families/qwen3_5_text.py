"""The dense decoder of Qwen3.5, 3.6 and 3.8, exported without the vision tower.

Most of its layers have Gated DeltaNet, and the others have attention with an output gate.
"""

from turnout.config.family import Family, LayerClasses
from turnout.models.base_schemas import DECODER

# What the dense and the sparse config classes share.
HYBRID_DECODER = DECODER.extend(
    defaults=dict(
        vocab_size=248320,
        num_attention_heads=16,
        head_dim=256,
        max_position_embeddings=32768,
        tie_word_embeddings=False,
        attention_bias=False,
        layer_types=None,
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        linear_conv_kernel_dim=4,
    ),
    extras=dict(full_attention_interval=4, partial_rotary_factor=0.25),
    # transformers ignores this key, which names the activation of Gated DeltaNet's output gate.
    restricted=dict(output_gate_type=("swish", "silu", None)),
)
LAYERS = LayerClasses(
    norm="norm.UnitOffsetRMSNorm",
    attention="attention.GatedAttention",
    linear_attention="gated_delta.GatedDeltaNet",
)
FAMILY = Family(
    architectures=("Qwen3_5ForCausalLM",),
    model_types=("qwen3_5_text",),
    schema=HYBRID_DECODER.extend(
        defaults=dict(
            hidden_size=4096, intermediate_size=12288, num_hidden_layers=32, num_key_value_heads=4
        ),
    ),
    default_mrope_section=(11, 11, 10),
    # The published files name Qwen2's class, which splits words at combining marks.
    tokenizer_class="Qwen3_5Tokenizer",
    forces_tokenizer_class=True,
    # The head for multi-token prediction, and a tower that an export has kept.
    skipped_prefixes=("mtp.", "model.visual."),
    weight_renames={"model.language_model.": "model."},
    layers=LAYERS,
    qk_norm=True,
    mrope_interleaved=True,
)
