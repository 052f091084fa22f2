"""The decoder-only transformer that serves every family.

`ModelConfig` and its `Family` select the variations: biases, q and k norms, sliding windows,
attention sinks, and experts in place of the dense MLP.
"""

import torch

from turnout.config.model import ModelConfig
from turnout.layers.attention import Attention
from turnout.layers.batch import Batch, KVCache
from turnout.layers.builder import Builder
from turnout.layers.embedding import LMHead, VocabParallelEmbedding
from turnout.layers.mlp import GatedMLP
from turnout.layers.moe import FusedMoE
from turnout.layers.norm import RMSNorm
from turnout.ops.quantize.format import Activations


class DecoderLayer:
    """One pre-norm transformer layer: attention, then an MLP."""

    def __init__(self, builder: Builder, config: ModelConfig, layer_index: int) -> None:
        name = f"{config.family.prefix}.layers.{layer_index}"
        self.layer_index = layer_index
        self.is_last = layer_index == config.num_layers - 1

        self.input_layernorm = _decoder_norm(
            builder, config, f"{name}.input_layernorm", residual=layer_index > 0
        )
        self.self_attn = Attention(
            builder, config, f"{name}.self_attn", sliding_window=config.windows[layer_index]
        )
        self.input_layernorm.fuse_output_quant(builder, self.self_attn.qkv_proj.input_format)
        self.post_attention_layernorm = _decoder_norm(
            builder, config, f"{name}.post_attention_layernorm"
        )
        self.mlp: GatedMLP | FusedMoE
        if config.experts:
            self.mlp = FusedMoE(builder, config, config.experts, f"{name}.mlp")
        else:
            self.mlp = GatedMLP(builder, config, f"{name}.mlp")
            self.post_attention_layernorm.fuse_output_quant(builder, self.mlp.input_format)

    def __call__(
        self,
        hidden_states: torch.Tensor,
        residual: torch.Tensor | None,
        batch: Batch,
        kv_cache: KVCache,
        attn_output: Activations,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the MLP's output and the residual stream, to which the next norm will add it.

        `residual` is None for the first layer. It is updated in place: `norm(x, residual)` first
        does `residual += x`, and then normalizes the sum.
        """
        if residual is None:
            residual = hidden_states
            hidden_states = self.input_layernorm(hidden_states)
        else:
            hidden_states = self.input_layernorm(hidden_states, residual)
        hidden_states = self.self_attn(hidden_states, batch, kv_cache, attn_output)

        media = batch.media
        if self.is_last and batch.logits_indices is not None:
            # Only the rows that need logits go through the last MLP. The others have written their
            # keys and values to the cache by now, and nothing else of theirs is ever read.
            hidden_states = hidden_states[batch.logits_indices]
            residual = residual[batch.logits_indices]
            if media is not None:
                media = media.rows(batch.logits_indices)

        hidden_states = self.post_attention_layernorm(hidden_states, residual)
        hidden_states = self.mlp(hidden_states)

        # DeepStack: features from inside the vision tower are added after the first few layers.
        level = self.layer_index + 1
        if media is not None and level < len(media.levels):
            residual += media.levels[level]
        return hidden_states, residual


class Decoder:
    """The language model. A call gives hidden states, and `lm_head` turns them into logits."""

    def __init__(self, builder: Builder, config: ModelConfig) -> None:
        family = config.family
        vocab_size = config.vocab_size
        hidden_size = config.hidden_size
        self.embed_tokens = VocabParallelEmbedding(builder, vocab_size, hidden_size)
        self.layers = [DecoderLayer(builder, config, index) for index in range(config.num_layers)]
        self.norm = _decoder_norm(builder, config, f"{family.prefix}.norm")

        if config.tie_word_embeddings:
            self.lm_head = LMHead(builder, family.embed_tokens, vocab_size, hidden_size)
            self.embed_tokens.weight = self.lm_head.weight
        else:
            self.lm_head = LMHead(builder, family.lm_head, vocab_size, hidden_size)
            self.embed_tokens.weight = builder.weight(
                f"{family.embed_tokens}.weight",
                self.embed_tokens.shard,
                hidden_size,
                dtype=builder.weight_dtype,
            )

        self._attention_by_format = {
            layer.self_attn.output_format: layer.self_attn for layer in self.layers
        }

    def __call__(self, batch: Batch, kv_caches: list[KVCache]) -> torch.Tensor:
        """Returns the final hidden states of the rows in `batch.logits_indices`, or of all rows."""
        hidden_states = self.embed_tokens(batch.token_ids)
        if batch.media is not None:
            hidden_states = torch.where(batch.media.mask, batch.media.levels[0], hidden_states)

        # The layers share one buffer for attention's output, unless they differ in its format.
        attn_outputs = {
            output_format: attention.new_output(len(hidden_states), hidden_states.device)
            for output_format, attention in self._attention_by_format.items()
        }

        residual = None
        for layer, kv_cache in zip(self.layers, kv_caches, strict=True):
            attn_output = attn_outputs[layer.self_attn.output_format]
            hidden_states, residual = layer(hidden_states, residual, batch, kv_cache, attn_output)
        output: torch.Tensor = self.norm(hidden_states, residual)
        return output


def _decoder_norm(
    builder: Builder, config: ModelConfig, name: str, *, residual: bool = True
) -> RMSNorm:
    """Builds one of the decoder's norms. Only the very first has no residual to add to."""
    return RMSNorm(
        builder,
        name,
        config.hidden_size,
        config.rms_norm_eps,
        role="decoder" if residual else "first layer",
        residual=residual,
        in_decode_graph=True,
    )
