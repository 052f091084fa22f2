"""Estimates the memory that the decoder's largest step takes, from the model's sizes."""

from turnout.config.model import LayerConfig, LinearAttentionConfig, ModelConfig
from turnout.engine.sampler import prompt_logprobs_batch_size
from turnout.ops.gated_delta.triton import scratch_bytes_per_token
from turnout.ops.w8a8_linear.op import EXPERT_TILE
from turnout.ops.w8a8_moe.op import MAX_WEIGHT_ONLY_LOAD

_BYTES_PER_LOGIT = 32  # copies in float32, penalty counts and the sampler's candidates


def step_bytes(model: ModelConfig, itemsize: int, num_tokens: int, num_seqs: int) -> int:
    """Returns the memory that a step takes in its largest layer and in the sampler."""
    attention_size = model.num_heads * model.head_dim
    mixer_values = num_tokens * (3 * attention_size + 2 * model.num_kv_heads * model.head_dim)
    if model.linear_attention:
        delta_values = num_tokens * _gated_delta_values(model.linear_attention, itemsize)
        # A hybrid's attention has a gate, and keeps its output buffer during the other layers.
        mixer_values = max(mixer_values, delta_values) + num_tokens * attention_size
    mlp_values = max(_mlp_values(model, layer, num_tokens) for layer in model.layers)
    hidden_values = num_tokens * 4 * model.hidden_size
    layer_bytes = (hidden_values + mixer_values + mlp_values) * itemsize

    # A prompt's logits need about half the memory of sampled ones.
    num_prompt_rows = prompt_logprobs_batch_size(num_seqs) // 2
    num_logits = max(num_seqs, num_prompt_rows) * model.vocab_size
    return layer_bytes + num_logits * _BYTES_PER_LOGIT


def _gated_delta_values(sizes: LinearAttentionConfig, itemsize: int) -> int:
    """Returns one token's values in Gated DeltaNet's projections, output and prefill scratch."""
    key_size = sizes.num_key_heads * sizes.key_head_dim
    output_size = sizes.num_value_heads * sizes.value_head_dim
    projected_size = 2 * key_size + 2 * output_size + 2 * sizes.num_value_heads
    scratch_bytes = scratch_bytes_per_token(
        sizes.num_key_heads, sizes.num_value_heads, sizes.key_head_dim, sizes.value_head_dim
    )
    return projected_size + output_size + scratch_bytes // itemsize


def _mlp_values(model: ModelConfig, layer: LayerConfig, num_tokens: int) -> int:
    """Returns the values that a layer's MLP or experts hold at one time."""
    experts = model.experts
    if experts is None or layer.mlp == "dense":
        return num_tokens * 3 * model.intermediate_size
    # The routed experts' outputs may be held in float32 until they are summed.
    pair_values = experts.intermediate_size + 2 * model.hidden_size
    num_pairs = num_tokens * experts.top_k
    if num_pairs > MAX_WEIGHT_ONLY_LOAD * experts.num_experts:  # `w8a8_moe` pads them to tiles
        num_pairs += experts.num_experts * EXPERT_TILE
    token_values = 3 * experts.num_experts  # the logits, and the routing's counts
    if experts.shared_intermediate_size:
        token_values += 3 * experts.shared_intermediate_size + model.hidden_size
    return num_pairs * pair_values + num_tokens * token_values
