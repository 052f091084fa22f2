"""The one decoder, for every family."""

from dataclasses import replace
from functools import partial

import torch

from turnout.config.model import ModelConfig
from turnout.layers.batch import Batch, KVCache
from turnout.layers.builder import Builder
from turnout.layers.embedding import Embedding, LMHead
from turnout.layers.linear import Linear, Norm
from turnout.layers.mlp import FusedMoE, GatedMLP
from turnout.ops.attention.op import ATTENTION, AttentionSpec
from turnout.ops.norm.op import NormSpec
from turnout.ops.rope.op import ROPE, CacheWrite, HeadNorm, RopeSpec


class Attention:
    def __init__(
        self, builder: Builder, config: ModelConfig, name: str, window: int | None
    ) -> None:
        own, own_kv = builder.tp.heads(config)
        heads, kv_heads, head_dim = own.width, own_kv.width, config.head_dim
        self.head_counts = [heads, kv_heads, kv_heads]
        linear = partial(Linear, builder, captured=True)
        qkv = {
            f"{name}.{part}_proj": share.times(head_dim)
            for part, share in dict(q=own, k=own_kv, v=own_kv).items()
        }
        self.qkv = linear("qkv", qkv, config.hidden_size, bias=config.qkv_bias)
        self.head_norm = None
        if config.family.qk_norm:
            self.head_norm = HeadNorm(
                *(builder.weight(f"{name}.{part}_norm.weight", head_dim) for part in "qk")
            )
        rope = RopeSpec(
            dtype=builder.dtype,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            rotary_dim=config.rope.rotary_dim,
            frequencies=config.rope.frequencies,
            sections=config.rope.sections,
            interleaved=config.rope.interleaved,
            norm_eps=config.norm_eps if config.family.qk_norm else None,
            cache_block=builder.block_size,
        )
        self.rope = builder.op(ROPE, rope, "decoder", captured=True)
        attention = AttentionSpec(
            dtype=builder.dtype,
            heads=heads,
            kv_heads=kv_heads,
            head_dim=head_dim,
            block_size=builder.block_size,
            window=window,
            sinks=config.family.sinks,
        )
        self.sinks = builder.weight(f"{name}.sinks", own) if config.family.sinks else None
        kind = "sliding " if window else ""
        self.prefill = builder.op(ATTENTION, attention, f"{kind}prefill")
        decode = replace(attention, decode=True)
        self.decode = builder.op(
            ATTENTION, decode, f"{kind}decode", captured=True, per_sequence=True
        )
        output = {f"{name}.o_proj": config.hidden_size}
        self.output = linear(
            "attention output", output, own.times(head_dim), bias=config.output_bias
        )

    def __call__(
        self, x: torch.Tensor, batch: Batch, cache: KVCache, out: torch.Tensor
    ) -> torch.Tensor:
        """`out` is [tokens, heads, head_dim], to work in."""
        group = batch.groups[cache.group]
        q, k, v = (
            self.qkv(x)
            .unflatten(1, (sum(self.head_counts), -1))
            .split_with_sizes(self.head_counts, 1)
        )
        self.rope(
            q,
            k,
            batch.positions,
            self.head_norm,
            CacheWrite(v, cache.keys, cache.values, group.slot_mapping),
        )
        if group.decode:
            decodes = group.decode.seq_lens.shape[0]
            self.decode(
                q[:decodes], cache.keys, cache.values, group.decode, out[:decodes], self.sinks
            )
        if group.prefill:
            first = group.prefill_from
            self.prefill(
                q[first:], cache.keys, cache.values, group.prefill, out[first:], self.sinks
            )
        return self.output(out.flatten(1))


def _norm(builder: Builder, config: ModelConfig, name: str, residual: bool = True) -> Norm:
    spec = NormSpec(
        dtype=builder.dtype, size=config.hidden_size, eps=config.norm_eps, residual=residual
    )
    return Norm(builder, "decoder" if residual else "first layer", name, spec, captured=True)


class DecoderLayer:
    def __init__(self, builder: Builder, config: ModelConfig, index: int) -> None:
        name = f"{config.family.prefix}.layers.{index}"
        self.attention_norm = _norm(builder, config, f"{name}.input_layernorm", residual=index > 0)
        self.attention = Attention(builder, config, f"{name}.self_attn", config.windows[index])
        self.mlp_norm = _norm(builder, config, f"{name}.post_attention_layernorm")
        mlp, experts = f"{name}.mlp", config.experts
        self.mlp = (
            FusedMoE(builder, config, experts, mlp) if experts else GatedMLP(builder, config, mlp)
        )


class Decoder:
    def __init__(self, builder: Builder, config: ModelConfig) -> None:
        vocab, size, table = config.vocab_size, config.hidden_size, config.family.embedding
        self.embed = Embedding(builder, vocab, size)
        self.layers = [DecoderLayer(builder, config, index) for index in range(len(config.windows))]
        self.heads = builder.tp.heads(config)[0].width, config.head_dim
        self.norm = _norm(builder, config, f"{config.family.prefix}.norm")
        self.lm_head = LMHead(
            builder, table if config.tied_embeddings else config.family.head, vocab, size
        )
        self.table = self.lm_head.weight
        if not config.tied_embeddings:
            self.table = builder.weight(
                f"{table}.weight", self.embed.share, size, dtype=builder.weight_dtype
            )

    def __call__(self, batch: Batch, caches: list[KVCache]) -> torch.Tensor:
        """The hidden states [outputs, hidden] that `head` turns into logits."""
        residual, media = self.embed(batch.token_ids, self.table), batch.media
        if media:
            residual = torch.where(media.mask, media.levels[0], residual)
        attended = residual.new_zeros(
            len(residual), *self.heads
        )  # attention may leave a graph's padding unwritten
        x = None  # a block's output, which the next norm adds to the residual
        for depth, (layer, cache) in enumerate(zip(self.layers, caches, strict=True), 1):
            x = layer.attention_norm(residual) if x is None else layer.attention_norm(x, residual)
            x = layer.attention(x, batch, cache, attended)
            if (
                depth == len(self.layers) and (wanted := batch.logits_indices) is not None
            ):  # the rest have left their keys
                x, residual, media = x[wanted], residual[wanted], media and media.rows(wanted)
            x = layer.mlp(layer.mlp_norm(x, residual))
            if media and depth < len(media.levels):
                residual += media.levels[depth]
        assert x is not None
        return self.norm(x, residual)
