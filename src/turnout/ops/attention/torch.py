"""PyTorch's fused attention, on keys and values gathered from their blocks."""

import torch
from torch.nn.functional import embedding, pad

from turnout.dispatch.kernel import ANY, Kernel
from turnout.dispatch.op import Function
from turnout.ops.attention.cache import CACHE_DTYPES, Cache, dequantize, unpack
from turnout.ops.attention.op import ATTENTION, AttentionSpec, PagedSequences, by_sequence
from turnout.ops.launch import FLOATS
from turnout.ops.sdpa import fused_attention
from turnout.platforms.device import Device

# Past this many values, a call for each sequence costs little beside its work.
_GATHERED_AT_ONCE = 1 << 22


def _attend(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    visible: torch.Tensor | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Returns attention with optional sinks, through PyTorch's fused kernels.

    k and v may have one head for all of q's. They are never copied for each.
    """
    mask = visible
    if sinks is not None and not q.is_cpu:
        # A sink is a key and a value of zeros, whose score comes from the mask.
        k = pad(k, (0, 0, 0, 1))
        v = pad(v, (0, 0, 0, 1))
        mask = q.new_zeros(*q.shape[:3], k.shape[2])
        if visible is not None:
            mask[..., :-1] = _as_scores(visible, q)
        mask[..., -1:] = sinks
    k = k.expand(-1, q.shape[1], -1, -1)
    v = v.expand(-1, q.shape[1], -1, -1)
    if sinks is None or not q.is_cpu:
        return fused_attention(q, k, v, mask)
    # A mask for each head is five times slower on a CPU. The public function calls this one, which
    # also returns the softmax's sums.
    mask = None if visible is None else _as_scores(visible, q)
    out, log_sums = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(
        q, k, v, attn_mask=mask
    )
    return torch.sigmoid(log_sums[..., None] - sinks).mul(out)


def _as_scores(visible: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """Returns an additive mask: 0 where a key is visible, and -inf elsewhere."""
    return like.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)


def _dense(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    visible: torch.Tensor | None,
    sinks: torch.Tensor | None,
) -> torch.Tensor:
    """Returns attention over one sequence, as `op.Dense` describes."""
    if visible is None:  # one query: a group's heads become rows, so that its keys are read once
        row_sinks = None if sinks is None else sinks.flatten(2)
        return _attend(q.flatten(1, 2)[None], k[None], v[None], None, row_sinks).reshape(q.shape)
    return _attend(q, k[:, None], v[:, None], visible, sinks)


def _read_rows(cache: Cache, rows: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Returns some heads of a cache, which `rows` numbers in the order of memory."""
    data, scales = unpack(cache)
    heads = embedding(rows, data.flatten(0, 2))
    return heads if scales is None else dequantize(heads, scales.flatten()[rows], dtype)


def build(spec: AttentionSpec, device: Device) -> Function:
    one_by_one = by_sequence(spec, _dense)
    heads = torch.arange(spec.kv_heads, device=device.torch)[:, None]

    def decode(
        q: torch.Tensor,
        key_cache: Cache,
        value_cache: Cache,
        seqs: PagedSequences,
        out: torch.Tensor,
        sinks: torch.Tensor | None = None,
    ) -> None:
        """Decodes short sequences in one call, and long ones one by one.

        Keys are gathered newest first. A sequence is padded with a key of its own, because other
        slots may hold NaN.
        """
        longest = min(max(seqs.host_seq_lens), spec.window or 1 << 31)
        if len(q) == 1 or len(q) * longest * spec.kv_heads * spec.head_dim > _GATHERED_AT_ONCE:
            one_by_one(q, key_cache, value_cache, seqs, out, sinks)
            return
        positions = seqs.seq_lens[:, None] - torch.arange(1, longest + 1, device=q.device)
        visible = positions >= 0
        positions = positions.clamp(min=0)
        blocks = seqs.block_table.gather(1, positions // spec.block_size).long()[:, None]
        offsets = positions[:, None] % spec.block_size
        rows = (blocks * spec.kv_heads + heads) * spec.block_size + offsets
        k = _read_rows(key_cache, rows, spec.dtype)
        v = _read_rows(value_cache, rows, spec.dtype)
        grouped_q = q.unflatten(1, (spec.kv_heads, -1))
        grouped_sinks = None if sinks is None else sinks.view(spec.kv_heads, -1, 1)
        result = _attend(grouped_q, k, v, visible[:, None, None], grouped_sinks)
        out.copy_(result.flatten(1, 2))

    return decode if spec.decode else one_by_one


KERNEL = Kernel(
    op=ATTENTION,
    provider="torch",
    build=build,
    platforms=ANY,
    capturable=False,
    handles=dict(
        dtype=FLOATS,
        heads=ANY,
        kv_heads=ANY,
        head_dim=ANY,
        block_size=ANY,
        decode=ANY,
        window=ANY,
        sinks=ANY,
        cache_dtype=CACHE_DTYPES,
    ),
)
