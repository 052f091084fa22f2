"""A model's sizes and variations, as `models/hf_config/` reads them from its checkpoint."""

from dataclasses import dataclass
from typing import Literal

from turnout.config.experts import ExpertsConfig
from turnout.config.family import Family
from turnout.config.quantization import QuantizationConfig
from turnout.config.rope import RopeConfig
from turnout.config.towers import AudioConfig, VisionConfig


@dataclass(frozen=True)
class LinearAttentionConfig:
    """The sizes of a hybrid model's Gated DeltaNet layers."""

    num_key_heads: int  # The queries have as many.
    num_value_heads: int  # Consecutive value heads share a key head.
    key_head_dim: int
    value_head_dim: int
    conv_kernel_size: int


@dataclass(frozen=True)
class LayerConfig:
    """What one of the decoder's layers consists of. The family names the classes."""

    mixer: Literal["attention", "linear_attention"] = "attention"
    # Attention's sliding window, in tokens and counting the query's own. None is no window.
    window: int | None = None
    mlp: Literal["dense", "sparse"] = "dense"  # A sparse one is a mixture of experts.


@dataclass(frozen=True)
class ModelConfig:
    """Everything that building a model takes. The sizes are the whole model's, not one rank's."""

    architecture: str
    family: Family
    dtype: str | None  # the checkpoint's, if its config names one
    vocab_size: int
    hidden_size: int
    intermediate_size: int  # of a dense layer's MLP; 0 if the family has none
    num_heads: int
    num_kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    max_length: int  # the context that the model was made for, in tokens
    rms_norm_eps: float
    rope: RopeConfig
    qkv_bias: bool
    o_proj_bias: bool
    mlp_bias: bool
    linear_attention: LinearAttentionConfig | None  # None unless the model is a hybrid
    experts: ExpertsConfig | None  # None for a dense model
    # As the config says. An LM head that is stored and differs from the embedding overrules it.
    tie_word_embeddings: bool
    vision: VisionConfig | None
    audio: AudioConfig | None
    quantization: QuantizationConfig | None

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def fp8_kv_cache(self) -> bool:
        """Whether the checkpoint's config asks for an FP8 KV cache."""
        return self.quantization is not None and self.quantization.kv_cache == "fp8"
