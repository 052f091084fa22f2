"""Qwen3-MoE and Qwen3-Coder: Qwen3's decoder, with a mixture of experts in place of the MLP."""

from turnout.config.family import Family, LayerClasses
from turnout.models.base_schemas import DECODER

# What the config classes of Qwen3-MoE and of Qwen3-VL-MoE's decoder share.
SPARSE_DECODER = DECODER.extend(
    defaults=dict(
        vocab_size=151936,
        hidden_size=2048,
        num_hidden_layers=24,
        attention_bias=False,
        decoder_sparse_step=1,
        mlp_only_layers=None,
    ),
    inert=("router_aux_loss_coef", "output_router_logits"),
    aliases=dict(num_experts="num_local_experts"),
)

FAMILY = Family(
    architectures=("Qwen3MoeForCausalLM",),
    model_types=("qwen3_moe",),
    schema=SPARSE_DECODER.extend(
        defaults=dict(
            intermediate_size=6144,
            num_attention_heads=32,
            num_key_value_heads=4,
            max_position_embeddings=32768,
            tie_word_embeddings=False,
            use_sliding_window=False,
            sliding_window=4096,
            moe_intermediate_size=768,
            num_experts=128,
            num_experts_per_tok=8,
            norm_topk_prob=False,
        ),
        extras=dict(head_dim=None, layer_types=None, attention_chunk_size=None),
    ),
    tokenizer_class="Qwen2Tokenizer",
    layers=LayerClasses(experts="moe.SparseMoeBlock"),
    qk_norm=True,
    sliding_layers="all",
)
