"""Qwen3's dense models: Llama's decoder with an RMSNorm over each head of q and k."""

from turnout.config.family import Family
from turnout.models.base_schemas import DECODER, QWEN_WINDOW_DEFAULTS
from turnout.models.families.qwen2 import SIZES

FAMILY = Family(
    architectures=("Qwen3ForCausalLM",),
    model_types=("qwen3",),
    schema=DECODER.extend(
        defaults=dict(
            SIZES,
            **QWEN_WINDOW_DEFAULTS,
            head_dim=128,
            attention_bias=False,
            tie_word_embeddings=False,
        ),
    ),
    tokenizer_class="Qwen2Tokenizer",
    qk_norm=True,
    sliding_layers="from max_window_layers",
)
