"""gpt-oss: MXFP4 or 16-bit experts, attention sinks, and a sliding window in every other layer."""

from turnout.config.family import Family, LayerClasses
from turnout.models.base_schemas import DECODER

FAMILY = Family(
    architectures=("GptOssForCausalLM",),
    model_types=("gpt_oss",),
    schema=DECODER.extend(
        defaults=dict(
            vocab_size=201088,
            hidden_size=2880,
            intermediate_size=2880,
            num_hidden_layers=36,
            num_attention_heads=64,
            num_key_value_heads=8,
            head_dim=64,
            max_position_embeddings=131072,
            rms_norm_eps=1e-5,
            tie_word_embeddings=False,
            attention_bias=True,
            sliding_window=128,
            layer_types=None,
            num_local_experts=128,
            num_experts_per_tok=4,
            swiglu_alpha=1.702,
            swiglu_limit=7.0,
        ),
        extras=dict(rope_theta=150000.0),
        inert=("router_aux_loss_coef", "output_router_logits"),
        aliases=dict(num_experts="num_local_experts"),
    ),
    default_rope=dict(
        rope_type="yarn", factor=32, truncate=False, original_max_position_embeddings=4096
    ),
    default_dtype="bfloat16",
    layers=LayerClasses(experts="moe.GptOssMoE"),
    attention_sinks=True,
    sliding_layers="even",
    overflows_float16=True,
)
