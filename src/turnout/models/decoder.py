"""The decoder-only transformer that serves every family.

`ModelConfig.layers` says what each layer consists of, and the family names the classes of those
parts. The rest of the config selects smaller variations, such as biases and q and k norms.
"""

import pkgutil
from typing import Any, Protocol

import torch

from turnout.config.model import LayerConfig, ModelConfig
from turnout.layers.batch import Batch, LayerCache
from turnout.layers.builder import Builder
from turnout.layers.embedding import LMHead, VocabParallelEmbedding
from turnout.layers.norm import Norm
from turnout.ops.quantize.format import ActivationFormat, Activations


class Mixer(Protocol):
    """The part of a layer that mixes tokens: attention, or linear attention.

    Its constructor declares its cache in `builder.caches`.
    """

    # What the norm before it should quantize its result to, if anything.
    input_format: ActivationFormat | None
    # The format of `new_output`. Mixers of one class and format share that buffer.
    output_format: ActivationFormat | None

    def new_output(self, num_tokens: int, device: torch.device) -> Activations:
        """Returns a scratch buffer for one step, for what goes into the output projection."""

    def __call__(
        self, hidden_states: Activations, batch: Batch, cache: Any, output: Any, /
    ) -> torch.Tensor:
        """Returns [num_tokens, hidden_size], and adds the tokens to the cache."""


class FeedForward(Protocol):
    """The part of a layer that treats each token alone: an MLP, or a mixture of experts."""

    input_format: ActivationFormat | None  # as in `Mixer`

    def __call__(self, hidden_states: Activations, /) -> torch.Tensor: ...


class DecoderLayer:
    """One pre-norm transformer layer: a mixer, then an MLP."""

    def __init__(self, builder: Builder, config: ModelConfig, layer_index: int) -> None:
        name = f"{config.family.prefix}.layers.{layer_index}"
        layer = config.layers[layer_index]
        self.layer_index = layer_index
        self.is_last = layer_index == config.num_layers - 1

        self.input_layernorm = _build_norm(
            builder, config, f"{name}.input_layernorm", residual=layer_index > 0
        )
        self.mixer = _build_mixer(builder, config, layer, name)
        self.input_layernorm.fuse_output_quant(builder, self.mixer.input_format)
        self.output_key = (type(self.mixer), self.mixer.output_format)

        self.post_attention_layernorm = _build_norm(
            builder, config, f"{name}.post_attention_layernorm"
        )
        self.mlp = _build_mlp(builder, config, layer, name)
        self.post_attention_layernorm.fuse_output_quant(builder, self.mlp.input_format)

    def __call__(
        self,
        hidden_states: torch.Tensor,
        residual: torch.Tensor | None,
        batch: Batch,
        cache: LayerCache,
        mixer_output: Activations,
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
        hidden_states = self.mixer(hidden_states, batch, cache, mixer_output)

        media = batch.media
        if self.is_last and batch.logits_indices is not None:
            # Only the rows that need logits go through the last MLP. The others are in the cache
            # by now, and nothing else of theirs is ever read.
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
        self.norm = _build_norm(builder, config, f"{family.prefix}.norm")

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

        self._mixers_by_output = {layer.output_key: layer.mixer for layer in self.layers}

    def __call__(self, batch: Batch, caches: list[LayerCache]) -> torch.Tensor:
        """Returns the final hidden states of the rows in `batch.logits_indices`, or of all rows."""
        hidden_states = self.embed_tokens(batch.token_ids)
        if batch.media is not None:
            hidden_states = torch.where(batch.media.mask, batch.media.levels[0], hidden_states)

        # Mixers of one class share a buffer for their output, unless they differ in its format.
        mixer_outputs = {
            key: mixer.new_output(len(hidden_states), hidden_states.device)
            for key, mixer in self._mixers_by_output.items()
        }

        residual = None
        for layer, cache in zip(self.layers, caches, strict=True):
            mixer_output = mixer_outputs[layer.output_key]
            hidden_states, residual = layer(hidden_states, residual, batch, cache, mixer_output)
        output: torch.Tensor = self.norm(hidden_states, residual)
        return output


def _layer_class(name: str | None) -> Any:
    """Returns the class that a field of `LayerClasses` names."""
    return pkgutil.resolve_name(f"turnout.layers.{name}")


def _build_mixer(builder: Builder, config: ModelConfig, layer: LayerConfig, name: str) -> Mixer:
    """Builds the mixer of the layer `name`."""
    classes = config.family.layers
    if layer.mixer == "linear_attention":
        linear_class = _layer_class(classes.linear_attention)
        linear_attention: Mixer = linear_class(builder, config, f"{name}.linear_attn")
        return linear_attention
    attention_class = _layer_class(classes.attention)
    attention: Mixer = attention_class(builder, config, f"{name}.self_attn", layer.window)
    return attention


def _build_mlp(builder: Builder, config: ModelConfig, layer: LayerConfig, name: str) -> FeedForward:
    """Builds the MLP or the experts of the layer `name`."""
    classes = config.family.layers
    mlp_class = _layer_class(classes.experts if layer.mlp == "sparse" else classes.mlp)
    mlp: FeedForward = mlp_class(builder, config, f"{name}.mlp")
    return mlp


def _build_norm(builder: Builder, config: ModelConfig, name: str, *, residual: bool = True) -> Norm:
    """Builds one of the decoder's norms. Only the very first has no residual to add to."""
    norm: Norm = _layer_class(config.family.layers.norm)(
        builder,
        name,
        config.hidden_size,
        config.rms_norm_eps,
        role="decoder" if residual else "first layer",
        residual=residual,
        in_decode_graph=True,
    )
    return norm
