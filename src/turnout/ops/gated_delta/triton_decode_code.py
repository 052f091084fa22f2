"""Device code for Gated DeltaNet's decode, in which one program does all of a head's work."""

import triton
import triton.language as tl

from turnout.ops.chain_code import wait
from turnout.ops.gated_delta.triton_code import L2_NORM_EPS, gates, silu, store_gated_norm


@triton.jit
def _convolve_history(
    conv_weight: tl.tensor,
    ring: tl.tensor,
    channel: tl.tensor,
    is_channel: tl.tensor,
    position: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """Returns the earlier inputs' part of the convolution, and the weights of the new input."""
    HISTORY: tl.constexpr = S.taps - 1
    conv_weight += channel * S.taps
    total = tl.zeros(channel.shape, tl.float32)
    for tap in tl.static_range(HISTORY):
        earlier = position - HISTORY + tap
        row = ring + earlier % S.taps * S.channels
        earlier_input = tl.load(row + channel, is_channel & (earlier >= 0), 0.0)
        weight = tl.load(conv_weight + tap, is_channel, 0.0)
        total += earlier_input.to(tl.float32) * weight.to(tl.float32)
    return total, tl.load(conv_weight + HISTORY, is_channel, 0.0).to(tl.float32)


@triton.jit(
    do_not_specialize=["b_stride", "a_stride", "scale_stride"],
    do_not_specialize_on_alignment=["b", "a", "slots", "seq_lens"],
)
def decode_kernel(
    qkv: tl.tensor,
    z: tl.tensor,
    b: tl.tensor,
    a: tl.tensor,
    conv_weight: tl.tensor,
    a_log: tl.tensor,
    dt_bias: tl.tensor,
    norm_weight: tl.tensor,
    rings: tl.tensor,
    matrices: tl.tensor,
    slots: tl.tensor,
    seq_lens: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    scale_stride: tl.tensor,
    qkv_stride: tl.tensor,
    z_stride: tl.tensor,
    b_stride: tl.tensor,
    a_stride: tl.tensor,
    ring_stride: tl.tensor,
    matrix_stride: tl.tensor,
    S: tl.constexpr,
    NEXT: tl.constexpr,
) -> None:
    """Advances one value head of one sequence by a token.

    The state is fetched while the kernel before still runs.
    """
    GROUP: tl.constexpr = S.value_heads // S.key_heads
    KEY_SIZE: tl.constexpr = S.key_heads * S.key_dim
    head = tl.program_id(0) % S.value_heads
    sequence = (tl.program_id(0) // S.value_heads).to(tl.int64)
    position = tl.load(seq_lens + sequence) - 1
    slot = tl.load(slots + sequence).to(tl.int64)
    is_live = position >= 0

    key_index = tl.arange(0, S.key_width)
    value_index = tl.arange(0, S.value_width)
    is_key = (key_index < S.key_dim) & is_live
    is_value = (value_index < S.value_dim) & is_live
    q_channel = head // GROUP * S.key_dim + key_index
    k_channel = KEY_SIZE + q_channel
    column = head * S.value_dim + value_index
    v_channel = 2 * KEY_SIZE + column

    matrices += slot * matrix_stride + head * (S.key_dim * S.value_dim)
    matrices += key_index[:, None] * S.value_dim + value_index[None, :]
    in_matrix = is_key[:, None] & is_value[None, :]
    matrix = tl.load(matrices, in_matrix & (position > 0), 0.0)
    ring = rings + slot * ring_stride
    q_sum, q_weight = _convolve_history(conv_weight, ring, q_channel, is_key, position, S)
    k_sum, k_weight = _convolve_history(conv_weight, ring, k_channel, is_key, position, S)
    v_sum, v_weight = _convolve_history(conv_weight, ring, v_channel, is_value, position, S)
    head_a_log = tl.load(a_log + head)
    head_dt_bias = tl.load(dt_bias + head)
    weight = tl.load(norm_weight + value_index, is_value, 0.0)
    wait(NEXT)

    qkv += sequence * qkv_stride
    q_input = tl.load(qkv + q_channel, is_key, 0.0)
    k_input = tl.load(qkv + k_channel, is_key, 0.0)
    v_input = tl.load(qkv + v_channel, is_value, 0.0)
    head_z = tl.load(z + sequence * z_stride + column, is_value, 0.0)
    head_b = tl.load(b + sequence * b_stride + head)
    head_a = tl.load(a + sequence * a_stride + head)

    ring += position % S.taps * S.channels
    stores_key = is_key & (head % GROUP == 0)
    tl.store(ring + q_channel, q_input, stores_key)
    tl.store(ring + k_channel, k_input, stores_key)
    tl.store(ring + v_channel, v_input, is_value)

    q = silu(q_sum + q_weight * q_input.to(tl.float32))
    k = silu(k_sum + k_weight * k_input.to(tl.float32))
    v = silu(v_sum + v_weight * v_input.to(tl.float32))
    q *= tl.rsqrt(tl.sum(q * q) + L2_NORM_EPS) * S.query_scale
    k *= tl.rsqrt(tl.sum(k * k) + L2_NORM_EPS)
    beta, log_decay = gates(head_b, head_a, head_a_log, head_dt_bias)

    matrix *= tl.exp(log_decay)
    delta = beta * (v - tl.sum(matrix * k[:, None], 0))
    matrix += k[:, None] * delta[None, :]
    tl.store(matrices, matrix, in_matrix)
    result = tl.sum(matrix * q[:, None], 0, keep_dims=True)
    token = tl.full([1], sequence, tl.int64)
    is_token = tl.full([1], is_live, tl.int1)
    outputs = (out, out_scales, scale_stride)
    store_gated_norm(result, head_z[None, :], weight[None, :], outputs, token, is_token, head, S)
