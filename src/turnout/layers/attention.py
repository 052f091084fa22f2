"""The decoder's self-attention, over a paged KV cache."""

from dataclasses import replace

import torch

from turnout.config.model import ModelConfig
from turnout.layers.batch import Batch, KVCache, PagedKV
from turnout.layers.builder import Builder
from turnout.layers.linear import ColumnParallelLinear, RowParallelLinear
from turnout.ops.attention.cache import QuantizedCache
from turnout.ops.attention.op import ATTENTION, AttentionSpec
from turnout.ops.quantize.format import Activations
from turnout.ops.rope.op import ROPE, CacheWrite, HeadNorm, RopeSpec


class Attention:
    """Causal grouped-query attention. Tensor parallelism splits it by heads."""

    def __init__(
        self, builder: Builder, config: ModelConfig, name: str, sliding_window: int | None
    ) -> None:
        family = config.family
        heads = builder.tp.heads(config)
        self.num_heads = heads.query.padded_size  # on this rank
        self.num_kv_heads = heads.kv.padded_size
        self.head_dim = config.head_dim
        self.qkv_heads = [self.num_heads, self.num_kv_heads, self.num_kv_heads]
        self.qkv_shape = (sum(self.qkv_heads), self.head_dim)
        q_shard = heads.query.times(self.head_dim)
        kv_shard = heads.kv.times(self.head_dim)

        self.qkv_proj = ColumnParallelLinear(
            builder,
            input_size=config.hidden_size,
            output_shards={
                f"{name}.q_proj": q_shard,
                f"{name}.k_proj": kv_shard,
                f"{name}.v_proj": kv_shard,
            },
            role="qkv",
            bias=config.qkv_bias,
            quantized_input=True,
            in_decode_graph=True,
        )

        cache_dtype = builder.kv_cache_dtype
        builder.caches.append(
            PagedKV(self.num_kv_heads, self.head_dim, cache_dtype or builder.dtype, sliding_window)
        )
        self.kv_scales = builder.kv_scales(name, heads.kv) if cache_dtype else None

        self.qk_norm = None
        if family.qk_norm:
            self.qk_norm = HeadNorm(
                q_weight=builder.weight(f"{name}.q_norm.weight", self.head_dim),
                k_weight=builder.weight(f"{name}.k_norm.weight", self.head_dim),
            )
        rope_spec = RopeSpec(
            dtype=builder.dtype,
            heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            rotary_dim=config.rope.rotary_dim,
            frequencies=config.rope.frequencies,
            sections=config.rope.sections,
            interleaved=config.rope.interleaved,
            norm_eps=config.rms_norm_eps if family.qk_norm else None,
            cache_block=builder.block_size,
            cache_dtype=cache_dtype,
            static_scales=self.kv_scales is not None,
        )
        self.rope_and_cache = builder.op(ROPE, rope_spec, "decoder", in_decode_graph=True)

        self.sinks = None
        if family.attention_sinks:
            self.sinks = builder.weight(f"{name}.sinks", heads.query)
        prefill_spec = AttentionSpec(
            dtype=builder.dtype,
            heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            block_size=builder.block_size,
            window=sliding_window,
            sinks=family.attention_sinks,
            cache_dtype=cache_dtype,
        )
        decode_spec = replace(prefill_spec, decode=True)
        role_prefix = "sliding " if sliding_window else ""
        self.prefill_attention = builder.op(ATTENTION, prefill_spec, f"{role_prefix}prefill")
        self.decode_attention = builder.op(
            ATTENTION, decode_spec, f"{role_prefix}decode", in_decode_graph=True, per_sequence=True
        )

        self.o_proj = RowParallelLinear(
            builder,
            f"{name}.o_proj",
            input_shard=q_shard,
            output_size=config.hidden_size,
            role="attention output",
            bias=config.o_proj_bias,
            in_decode_graph=True,
        )

    def __call__(
        self,
        hidden_states: Activations,
        batch: Batch,
        kv_cache: KVCache,
        attn_output: torch.Tensor,
    ) -> torch.Tensor:
        """Returns [num_tokens, hidden_size], and writes the tokens' keys and values to the cache.

        `attn_output` is a scratch buffer of [num_tokens, num_heads, head_dim].
        """
        metadata = batch.attn_metadata[kv_cache.group]
        keys = kv_cache.keys
        values = kv_cache.values
        if self.kv_scales is not None:
            assert isinstance(keys, QuantizedCache) and isinstance(values, QuantizedCache)
            keys = keys._replace(static_scales=self.kv_scales[0])
            values = values._replace(static_scales=self.kv_scales[1])

        qkv = self.qkv_proj(hidden_states).unflatten(1, self.qkv_shape)
        q, k, v = qkv.split_with_sizes(self.qkv_heads, 1)

        # One op normalizes and rotates q and k in place, and then stores k and v in the cache.
        cache_write = CacheWrite(v, keys, values, metadata.slot_mapping)
        self.rope_and_cache(q, k, batch.positions, self.qk_norm, cache_write)

        # Decodes and prefills have a kernel each. Both read all keys and values from the cache.
        # Decode must run first: in a graph, its padding overlaps the prefills' output.
        if metadata.decode is not None:
            num_decodes = metadata.decode.seq_lens.shape[0]
            rows = slice(num_decodes)
            self.decode_attention(
                q[rows], keys, values, metadata.decode, attn_output[rows], self.sinks
            )
        if metadata.prefill is not None:
            self.prefill_attention(q, keys, values, metadata.prefill, attn_output, self.sinks)
        return self.o_proj(attn_output.flatten(1))
