"""Qwen2 and Qwen2.5: Llama's decoder with biases on q, k and v."""

from turnout.config.family import Family
from turnout.models.base_schemas import DECODER, QWEN_WINDOW_DEFAULTS

# The default sizes, which the Qwen3 classes share.
SIZES = dict(
    vocab_size=151936,
    hidden_size=4096,
    intermediate_size=22016,
    num_hidden_layers=32,
    num_attention_heads=32,
    num_key_value_heads=32,
    max_position_embeddings=32768,
)
FAMILY = Family(
    architectures=("Qwen2ForCausalLM",),
    model_types=("qwen2",),
    schema=DECODER.extend(
        defaults=dict(SIZES, **QWEN_WINDOW_DEFAULTS, tie_word_embeddings=False),
        extras=dict(head_dim=None),
    ),
    tokenizer_class="Qwen2Tokenizer",
    forces_tokenizer_class=True,
    qkv_bias=True,
    sliding_layers="from max_window_layers",
)
