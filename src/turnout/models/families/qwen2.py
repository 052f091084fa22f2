"""Qwen2 and Qwen2.5."""

from turnout.config.family import Family
from turnout.config.schema import DECODER, QWEN_WINDOW_DEFAULTS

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
