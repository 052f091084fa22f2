"""The decoders of the tiny Qwen3.5 checkpoints, whose head counts and sizes all differ."""

from tests.support.tiny_towers import Json
from tests.support.weights import Weights


def hybrid_config(family: str) -> Json:
    """Returns what a Qwen3.5 family changes in the tiny decoders' common config."""
    mrope = dict(mrope_interleaved=True, mrope_section=[3, 3, 2], rope_type="default")
    config: Json = dict(
        hidden_size=160,
        intermediate_size=224,
        head_dim=64,
        attention_bias=False,
        attn_output_gate=True,
        partial_rotary_factor=0.25,
        rope_scaling=mrope,
        # Two ranks cannot split three key heads evenly.
        linear_num_key_heads=3,
        linear_num_value_heads=6,
        linear_key_head_dim=16,
        linear_value_head_dim=32,
        linear_conv_kernel_dim=4,
        mamba_ssm_dtype="float32",
        mtp_num_hidden_layers=1,
        tie_word_embeddings=family == "qwen3_5_text",
    )
    if "moe" in family:
        config.update(
            num_experts=7,
            num_experts_per_tok=3,
            moe_intermediate_size=96,
            shared_expert_intermediate_size=128,
        )
    return config


def as_published(config: Json) -> Json:
    """Returns a decoder's config in the published form, once a test has made its changes.

    Unless the test lists `layer_types`, the third layer has attention, or the last of fewer.
    """
    config = dict(config)
    num_layers = config["num_hidden_layers"]
    interval = config.setdefault("full_attention_interval", min(3, num_layers))
    pattern = ["linear_attention"] * (interval - 1) + ["full_attention"]
    config.setdefault("layer_types", [pattern[index % interval] for index in range(num_layers)])
    config["rope_parameters"] = dict(
        config.pop("rope_scaling"),
        rope_theta=config.pop("rope_theta"),
        partial_rotary_factor=config.pop("partial_rotary_factor"),
    )
    if "num_experts" in config:
        del config["intermediate_size"]
    return config


def add_gated_delta(weights: Weights, config: Json, name: str) -> None:
    """Adds a layer whose heads remember from a few tokens to a few hundred."""
    hidden_size = config["hidden_size"]
    num_value_heads = config["linear_num_value_heads"]
    key_size = config["linear_num_key_heads"] * config["linear_key_head_dim"]
    value_size = num_value_heads * config["linear_value_head_dim"]
    channels = 2 * key_size + value_size

    weights.linear(f"{name}.in_proj_qkv", channels, hidden_size)
    weights.linear(f"{name}.in_proj_z", value_size, hidden_size)
    weights.linear(f"{name}.in_proj_b", num_value_heads, hidden_size)
    weights.linear(f"{name}.in_proj_a", num_value_heads, hidden_size)
    weights.linear(f"{name}.conv1d", channels, 1, config["linear_conv_kernel_dim"])
    weights.add(f"{name}.A_log", num_value_heads, std=1.2, mean=-3.0)
    weights.add(f"{name}.dt_bias", num_value_heads, std=0.7)
    weights.norm(f"{name}.norm", config["linear_value_head_dim"])
    weights.linear(f"{name}.out_proj", hidden_size, value_size)
    if "num_experts" not in config:
        # Qwen3.5 stores these in float32, and 3.6 in bfloat16. The factor fills their low bits.
        for tensor in (f"{name}.A_log", f"{name}.norm.weight"):
            weights.tensors[tensor] = weights.tensors[tensor].float() * 1.003


def finish_decoder(weights: Weights, config: Json, prefix: str) -> None:
    """Stores the norms as offsets from 1, and adds a stand-in for the head that a loader skips."""
    for name, tensor in weights.tensors.items():
        is_norm = name.startswith(prefix) and name.endswith("norm.weight")
        if is_norm and ".linear_attn." not in name:
            # The factor gives them bits that 1 + weight would lose in bfloat16.
            weights.tensors[name] = ((tensor.float() - 1) * 1.01).bfloat16()
    hidden_size = config["hidden_size"]
    weights.linear("mtp.fc", hidden_size, 2 * hidden_size)
    weights.norm("mtp.layers.0.input_layernorm", hidden_size)
