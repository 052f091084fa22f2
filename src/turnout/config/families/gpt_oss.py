"""gpt-oss."""

from turnout.config.family import Family

FAMILY = Family(
    architectures=("GptOssForCausalLM",),
    sinks=True,
    alternating_windows=True,
    mxfp4_experts=True,
    overflows_float16=True,
    defaults=dict(
        attention_bias=True,
        rms_norm_eps=1e-5,
        torch_dtype="bfloat16",
        head_dim=64,
        sliding_window=128,
        rope_theta=150000,
    ),
    default_rope=dict(rope_type="yarn", factor=32, truncate=False, original_max_position_embeddings=4096),
)
