"""Llama, and the models that keep its layout, such as SmolLM2."""

from turnout.config.family import Family
from turnout.models.base_schemas import CACHE_WINDOW_EXTRAS, DECODER

FAMILY = Family(
    architectures=("LlamaForCausalLM",),
    model_types=("llama",),
    schema=DECODER.extend(
        defaults=dict(
            vocab_size=32000,
            hidden_size=4096,
            intermediate_size=11008,
            num_hidden_layers=32,
            num_attention_heads=32,
            num_key_value_heads=None,
            head_dim=None,
            max_position_embeddings=2048,
            tie_word_embeddings=False,
            attention_bias=False,
            mlp_bias=False,
        ),
        extras=CACHE_WINDOW_EXTRAS,
        inert=("pretraining_tp",),
    ),
)
