"""The two kernels.

Each checks its arguments as FlashInfer's launchers do, then decodes the experts that it needs.
"""

import enum
from collections import Counter

import torch

from .formats import (
    SfLayout,
    folded_places,
    from_mxfp4,
    from_sm90,
    interleave_moe_scales_for_sm90_mixed_gemm,  # noqa: F401
    interleave_moe_weights_for_sm90_mixed_gemm,  # noqa: F401
    powers,
    require,
    require_chip,
    require_tensor,
    shuffled_places,
    to_mxfp8,
    unswizzled,
)

CALLS = Counter()  # by kernel and the dtype of its activations
FP8 = torch.float8_e4m3fn
_UNSET = object()


class ActivationType(enum.IntEnum):
    Swiglu = 3


def _experts(x, chosen, weights, decode, swiglu, mxfp8, output):
    """Runs the experts, and rounds every buffer between their steps.

    `decode` gives an expert's up, gate and down matrices, each with its bias.
    """
    total = torch.zeros(output.shape)
    for expert in chosen.unique().tolist():
        tokens, ranks = torch.where(chosen == expert)
        (up, up_bias), (gate, gate_bias), (down, down_bias) = decode(expert)
        alpha, beta, limit = (value[expert].item() for value in swiglu)
        gated = (x[tokens] @ gate.T + gate_bias).clamp(max=limit)
        inner = (
            gated
            * torch.sigmoid(alpha * gated)
            * ((x[tokens] @ up.T + up_bias).clamp(-limit, limit) + beta)
        )
        if mxfp8:
            values, scales = to_mxfp8(inner)
            inner = values.float() * powers(scales)
        result = (inner.bfloat16().float() @ down.T + down_bias).bfloat16()
        total[tokens] += result.float() * weights[tokens, ranks, None]
    return [output.copy_(total)]


def trtllm_fp4_block_scale_moe(
    routing_logits,
    routing_bias,
    hidden_states,
    hidden_states_scale,
    gemm1_weights,
    gemm1_weights_scale,
    gemm1_bias,
    gemm1_alpha,
    gemm1_beta,
    gemm1_clamp_limit,
    gemm2_weights,
    gemm2_weights_scale,
    gemm2_bias,
    output1_scale_scalar,
    output1_scale_gate_scalar,
    output2_scale_scalar,
    num_experts,
    top_k,
    n_group,
    topk_group,
    intermediate_size,
    local_expert_offset,
    local_num_experts,
    routed_scaling_factor,
    routing_method_type=0,
    do_finalize=True,
    enable_pdl=None,
    activation_type=ActivationType.Swiglu.value,
    per_token_scale=None,
    output=None,
    tune_max_num_tokens=8192,
    norm_topk_prob=True,
    routing_replay_out=None,
    num_fused_shared_experts=None,
    valid_hidden_size=None,
    valid_intermediate_size=None,
    hidden_states_scale_layout=None,
    workspace_buffer=None,
    nvfp4_4over6=_UNSET,
    localized_weights=None,
    localized_streams=None,
    localized_sm_count=None,
    fc2_input_out=None,
):
    require_chip("sm_100", "sm_103")
    tokens, hidden = hidden_states.shape
    inner = intermediate_size
    mxfp8 = hidden_states_scale is not None
    require(
        tokens and hidden % 256 == 0 and inner % 128 == 0,
        "tokens, hidden divisible by 256, and inner by 128",
    )
    require(
        top_k <= min(num_experts, 32) and num_experts <= 2048, "no compiled tier covers the experts"
    )
    unused = (
        routing_bias,
        output1_scale_scalar,
        output1_scale_gate_scalar,
        output2_scale_scalar,
        routed_scaling_factor,
    )
    unused += n_group, topk_group, valid_hidden_size, valid_intermediate_size
    require(
        all(value is None for value in unused) and do_finalize and routing_method_type in (0, 1),
        "not modelled",
    )
    require(
        (local_expert_offset, local_num_experts) == (0, num_experts),
        "expert parallelism is not modelled",
    )
    require_tensor("routing_logits", routing_logits, torch.bfloat16, tokens, num_experts)
    require_tensor("hidden_states", hidden_states, FP8 if mxfp8 else torch.bfloat16, tokens, hidden)
    require_tensor("output", output, torch.bfloat16, tokens, hidden)
    first = (gemm1_weights, gemm1_weights_scale, gemm1_bias)
    second = (gemm2_weights, gemm2_weights_scale, gemm2_bias)
    for (packed, scales, bias), rows, columns in (
        (first, 2 * inner, hidden),
        (second, hidden, inner),
    ):
        require_tensor("weights", packed, torch.uint8, num_experts, rows, columns // 2)
        require_tensor("weights_scale", scales, FP8, num_experts, rows, columns // 32)
        require_tensor("bias", bias, torch.float32, num_experts, rows)
    swiglu = gemm1_alpha, gemm1_beta, gemm1_clamp_limit
    for value in swiglu:
        require_tensor("alpha, beta and limit", value, torch.float32, num_experts)
    x = hidden_states.float()
    if mxfp8:
        require(
            hidden_states_scale_layout is SfLayout.layout_linear,
            "the scales must be declared linear",
        )
        require_tensor("hidden_states_scale", hidden_states_scale, FP8, tokens, hidden // 32)
        x = x * powers(hidden_states_scale)

    # The real router sorts keys that hold the logit above the complement of the index, so the lower
    # expert wins ties.
    ranked = [
        sorted(range(num_experts), key=lambda at: (-row[at], at)) for row in routing_logits.tolist()
    ]
    chosen = torch.tensor(ranked)[:, :top_k]
    logits = routing_logits.float()
    weights = (
        logits.gather(1, chosen).softmax(1)
        if routing_method_type
        else logits.softmax(1).gather(1, chosen)
    )

    def matrix(packed, scales, bias):
        places = shuffled_places(len(packed))
        return from_mxfp4(packed, unswizzled(scales, *scales.shape))[places], bias[places]

    def decode(expert):
        both, bias = matrix(*(value[expert] for value in first))
        return (
            (both[0::2], bias[0::2]),
            (both[1::2], bias[1::2]),
            matrix(*(value[expert] for value in second)),
        )

    CALLS["trtllm", hidden_states.dtype] += 1
    return _experts(x, chosen, weights.bfloat16().float(), decode, swiglu, mxfp8, output)


def cutlass_fused_moe(
    input,
    token_selected_experts,
    token_final_scales,
    fc1_expert_weights,
    fc2_expert_weights,
    output_dtype,
    quant_scales,
    fc1_expert_biases=None,
    fc2_expert_biases=None,
    input_sf=None,
    swiglu_alpha=None,
    swiglu_beta=None,
    swiglu_limit=None,
    tp_size=1,
    tp_rank=0,
    ep_size=1,
    ep_rank=0,
    cluster_size=1,
    cluster_rank=0,
    output=None,
    enable_alltoall=False,
    use_deepseek_fp8_block_scale=False,
    use_w4_group_scaling=False,
    use_mxfp8_act_scaling=False,
    min_latency_mode=False,
    use_packed_weights=False,
    use_wfp4afp8_humming=False,
    tune_max_num_tokens=8192,
    enable_pdl=None,
    activation_type=ActivationType.Swiglu,
    swizzled_input_sf=True,
    use_fused_finalize=None,
    profile_ids=None,
    workspace_buffer=None,
    *,
    clamped_relu2_limit=None,
    situ_beta=None,
    situ_linear_beta=None,
    backend="cutlass",
    nvfp4_4over6=_UNSET,
):
    mxfp8 = use_mxfp8_act_scaling
    require(use_w4_group_scaling != mxfp8 and (input_sf is not None) == mxfp8, "one way to scale")
    require_chip(*(("sm_100", "sm_103", "sm_120", "sm_121") if mxfp8 else ("sm_90",)))
    word, per_word = (torch.int64, 16) if mxfp8 else (torch.uint8, 2)
    experts, hidden, inner = *fc2_expert_weights.shape[:2], fc2_expert_weights.shape[2] * per_word
    tokens, top_k = token_selected_experts.shape
    require(tokens and hidden % 128 == 0 and inner % 128 == 0, "tokens, and sizes divisible by 128")
    require_tensor("input", input, FP8 if mxfp8 else output_dtype, tokens, hidden)
    require_tensor("output", output, output_dtype, tokens, hidden)
    require_tensor("token_selected_experts", token_selected_experts, torch.int32, tokens, top_k)
    require_tensor("token_final_scales", token_final_scales, torch.float32, tokens, top_k)
    require(len(quant_scales) == (4 if mxfp8 else 2), "the number of quant scales")
    first_scales, second_scales = quant_scales[::2] if mxfp8 else quant_scales
    factors = quant_scales[1::2] if mxfp8 else [torch.ones(experts)] * 2
    first = fc1_expert_weights, first_scales, factors[0], fc1_expert_biases
    second = fc2_expert_weights, second_scales, factors[1], fc2_expert_biases
    for (packed, scales, _, bias), rows, columns in (
        (first, 2 * inner, hidden),
        (second, hidden, inner),
    ):
        require_tensor("weights", packed, word, experts, rows, columns // per_word)
        require_tensor("biases", bias, output_dtype, experts, rows)
        form = (torch.int32, experts, rows, columns // 128)
        require_tensor(
            "scales",
            scales,
            *form if mxfp8 else (torch.uint8, experts, rows // 64, columns // 128, 16, 16),
        )
    swiglu = swiglu_alpha, swiglu_beta, swiglu_limit
    for value in (*swiglu, *factors):
        require_tensor("alpha, beta, limit and global scales", value, torch.float32, experts)
    x = input.float()
    if mxfp8:
        x = x * powers(
            unswizzled(input_sf, tokens, hidden // 32)
            if swizzled_input_sf
            else input_sf.view(tokens, -1)
        )

    def matrix(packed, scales, factor, bias):
        packed = packed.view(torch.uint8)
        shape = len(packed), packed.shape[1] // 16
        if mxfp8:
            return from_mxfp4(packed, unswizzled(scales, *shape)) * factor, bias
        return from_mxfp4(from_sm90(packed), scales.flatten()[folded_places(*shape)]), bias

    def decode(expert):
        both, bias = matrix(*(value[expert] for value in first))
        return (
            (both[:inner], bias[:inner]),
            (both[inner:], bias[inner:]),
            matrix(*(value[expert] for value in second)),
        )

    CALLS["cutlass", input.dtype] += 1
    return _experts(x, token_selected_experts, token_final_scales, decode, swiglu, mxfp8, output)
