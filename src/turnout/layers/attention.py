"""The decoder's self-attention, over a paged KV cache."""

import torch

from turnout.config.model import ModelConfig
from turnout.layers.batch import Batch, KVCache, PagedKV
from turnout.layers.builder import Builder
from turnout.layers.linear import ColumnParallelLinear, RowParallelLinear
from turnout.layers.mixer_kernels import MixerKernels
from turnout.layers.products import find_tiled_input_format
from turnout.ops.attention.cache import QuantizedCache
from turnout.ops.attention.op import ATTENTION, AttentionSpec, filled_output
from turnout.ops.quantize.format import Activations
from turnout.ops.quantize.output import first_tokens
from turnout.ops.rope.op import ROPE, CacheWrite, HeadNorm, RopeSpec


class Attention:
    """Causal grouped-query attention. Tensor parallelism splits it by heads.

    Where `o_proj` takes 8-bit activations, attention quantizes its output if the heads allow.
    """

    output_gate = False
    qk_norm_unit_offset = False

    def __init__(
        self, builder: Builder, config: ModelConfig, name: str, sliding_window: int | None
    ) -> None:
        family = config.family
        heads = builder.tp.heads(config)
        self.num_heads = heads.query.padded_size  # on this rank
        self.num_kv_heads = heads.kv.padded_size
        self.head_dim = config.head_dim
        parts_per_head = 2 if self.output_gate else 1  # in q_proj: a query, and perhaps a gate
        self.qkv_heads = [parts_per_head * self.num_heads, self.num_kv_heads, self.num_kv_heads]
        self.qkv_shape = (sum(self.qkv_heads), self.head_dim)
        q_shard = heads.query.times(parts_per_head * self.head_dim)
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
        self.input_format = self.qkv_proj.input_format

        cache_dtype = builder.kv_cache_dtype
        builder.caches.append(
            PagedKV(self.num_kv_heads, self.head_dim, cache_dtype or builder.dtype, sliding_window)
        )
        self.kv_scales = builder.kv_scales(name, heads.kv) if cache_dtype else None

        self.qk_norm = None
        if family.qk_norm:
            identity = 0.0 if self.qk_norm_unit_offset else None
            self.qk_norm = HeadNorm(
                q_weight=builder.weight(
                    f"{name}.q_norm.weight", self.head_dim, dummy_value=identity
                ),
                k_weight=builder.weight(
                    f"{name}.k_norm.weight", self.head_dim, dummy_value=identity
                ),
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
            norm_unit_offset=self.qk_norm_unit_offset,
            cache_block=builder.block_size,
            cache_dtype=cache_dtype,
            static_scales=self.kv_scales is not None,
            gated_q=self.output_gate,
        )
        self.rope_and_cache = builder.op(ROPE, rope_spec, "decoder", in_decode_graph=True)

        self.sinks = None
        if family.attention_sinks:
            self.sinks = builder.weight(f"{name}.sinks", heads.query)
        spec = AttentionSpec(
            dtype=builder.dtype,
            heads=self.num_heads,
            kv_heads=self.num_kv_heads,
            head_dim=self.head_dim,
            block_size=builder.block_size,
            window=sliding_window,
            sinks=family.attention_sinks,
            cache_dtype=cache_dtype,
            output_gate=self.output_gate,
        )
        o_name = f"{name}.o_proj"
        o_shard = heads.query.times(self.head_dim)
        o_format = find_tiled_input_format(builder, o_name, o_shard, config.hidden_size)
        role_prefix = "sliding " if sliding_window else ""
        self.kernels = MixerKernels(builder, ATTENTION, spec, o_format, role_prefix)
        self.output_format = self.kernels.output_format

        self.o_proj = RowParallelLinear(
            builder,
            o_name,
            input_shard=o_shard,
            output_size=config.hidden_size,
            role="attention output",
            bias=config.o_proj_bias,
            input_format=self.output_format,
            in_decode_graph=True,
        )

    def new_output(self, num_tokens: int, device: torch.device) -> Activations:
        """Returns an `attn_output` for one step, which layers of one `output_format` can share.

        It starts as zeros, because the kernels may leave a CUDA graph's padding rows unwritten.
        """
        return filled_output(self.kernels.for_step(num_tokens).spec, num_tokens, 0, device)

    def __call__(
        self,
        hidden_states: Activations,
        batch: Batch,
        kv_cache: KVCache,
        attn_output: Activations,
    ) -> torch.Tensor:
        """Returns [num_tokens, hidden_size], and writes the tokens' keys and values to the cache.

        `attn_output` is a scratch buffer from `new_output`.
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
        if self.output_gate:
            q = q.view(-1, self.num_heads, 2 * self.head_dim)

        # One op normalizes and rotates q and k in place, and then stores k and v in the cache.
        cache_write = CacheWrite(v, keys, values, metadata.slot_mapping)
        self.rope_and_cache(q, k, batch.positions, self.qk_norm, cache_write)

        # Decodes and prefills have a kernel each. Both read all keys and values from the cache.
        # Decode must run first: in a graph, its padding overlaps the prefills' output.
        kernels = self.kernels.for_step(q.shape[0])
        if metadata.decode is not None:
            num_decodes = metadata.decode.seq_lens.shape[0]
            output = first_tokens(attn_output, num_decodes)
            kernels.decode(q[:num_decodes], keys, values, metadata.decode, output, self.sinks)
        if metadata.prefill is not None:
            kernels.prefill(q, keys, values, metadata.prefill, attn_output, self.sinks)
        if isinstance(attn_output, torch.Tensor):
            attn_output = attn_output.flatten(1)
        return self.o_proj(attn_output)


class GatedAttention(Attention):
    """Qwen3.5's attention, whose result is multiplied by the sigmoid of a gate before `o_proj`.

    q_proj has each head's query rows and then its gate rows, and the ops read both where they lie.
    The norms of q and k multiply by 1 + weight.
    """

    output_gate = True
    qk_norm_unit_offset = True
