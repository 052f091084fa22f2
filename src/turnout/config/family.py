"""`Family`, which describes an architecture: its config classes, tensor names and variations.

Each file in `models/families/` defines one. That package's docstring says how to add a model.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from turnout.config.schema import Schema


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """A tower's transformer block: what the checkpoint calls its modules, and its kind of norm."""

    norm1: str  # before the attention
    qkv_proj: tuple[str, ...]  # one fused module, or q, k and v
    o_proj: str
    norm2: str  # before the MLP
    up_proj: tuple[str, ...]  # one module, or gate and up
    down_proj: str
    unbiased: tuple[str, ...] = ()  # those of `qkv_proj` that have no bias
    layer_norm: bool = True  # otherwise RMSNorm
    eps: float = 1e-6


class LayerClasses(NamedTuple):
    """The classes that the decoder is built from, each as "module.Class" in `turnout.layers`.

    They are given by name because a config is read without importing PyTorch.
    `models/decoder.py` has the interfaces that they implement.
    """

    norm: str = "norm.RMSNorm"
    attention: str = "attention.Attention"
    linear_attention: str | None = None  # in place of attention, in most layers of a hybrid model
    mlp: str = "mlp.GatedMLP"
    experts: str | None = None  # in place of the MLP, in sparse layers


class MergerNames(NamedTuple):
    """What the checkpoint calls the modules of a vision tower's patch merger."""

    norm: str
    up_proj: str
    down_proj: str


@dataclass(frozen=True, kw_only=True)
class ProcessorSpec:
    """An image processor, a video processor or an audio feature extractor."""

    schema: Schema
    # The published models' settings, for a folder that has no processor file. The class's own
    # defaults would be wrong there: Qwen3-VL shares a class with Qwen2-VL, but not its mean.
    published: Mapping[str, Any] = field(hash=False)
    # Settings that the family's processor passes on every call, whatever the file says.
    overrides: Mapping[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True, kw_only=True)
class VisionSpec:
    """A family's vision tower and image processor."""

    prefix: str  # of the tower's tensor names
    schema: Schema  # of vision_config
    processor: ProcessorSpec
    block: BlockSpec
    merger: MergerNames
    patch_bias: bool = False
    learned_positions: bool = False  # A table of position embeddings is added to the patches.
    window_attention: bool = False  # Most blocks attend only within squares of the image.


@dataclass(frozen=True, kw_only=True)
class VideoSpec:
    """How a family samples videos and puts them in a prompt.

    A step of a video is the `temporal_patch_size` frames that the tower takes together.
    """

    processor: ProcessorSpec
    pixels: tuple[int, int]  # the minimum and the maximum that the family's own tools use
    # The bounds on pixels are for all frames together, not for each.
    total_pixels: bool = False
    # Each step is an image after text that gives its time. Otherwise its positions give the time.
    timestamps: bool = False
    # Sampling spans the first frame to the last. Otherwise it takes whole steps.
    keeps_last_frame: bool = False


@dataclass(frozen=True, kw_only=True)
class AudioSpec:
    """A family's audio tower and feature extractor."""

    prefix: str  # of the tower's tensor names
    schema: Schema  # of audio_config
    processor: ProcessorSpec
    block: BlockSpec


@dataclass(frozen=True, kw_only=True)
class Family:
    """All that Turnout must know about an architecture and that its config.json does not say."""

    architectures: tuple[str, ...]  # used only if config.json has no model_type
    model_types: tuple[str, ...] = ()

    # How config.json is read

    schema: Schema  # of the decoder's config
    # The schema of the composite config, which holds text_config and the towers' configs.
    composite_schema: Schema | None = None
    # The key of the composite config, if config.json holds other models too.
    composite_key: str | None = None
    # The fields of text_config may stand directly in the composite config instead.
    flat_text_config: bool = False
    # For a config with neither rope_scaling nor rope_parameters.
    default_rope: Mapping[str, Any] | None = None
    default_mrope_section: tuple[int, ...] = ()  # empty for a family without MRoPE
    default_dtype: str | None = None

    # The tokenizer

    tokenizer_class: str | None = None  # for a checkpoint that names none
    forces_tokenizer_class: bool = False  # Use it also for a checkpoint that names another.
    # The composite config's keys for token ids that transformers' processor looks up in the
    # tokenizer instead, each with its token.
    media_tokens: Mapping[str, str] = field(default_factory=dict)

    # The names of the tensors

    prefix: str = "model"  # of the decoder's
    lm_head: str = "lm_head"
    skipped_prefixes: tuple[str, ...] = ()  # of tensors that are never needed
    # Other prefixes that checkpoints use, each with the model's. The first that matches applies.
    weight_renames: Mapping[str, str] = field(default_factory=dict)

    # The decoder's variations

    layers: LayerClasses = field(default_factory=LayerClasses)
    qk_norm: bool = False  # RMSNorm over each head of q and k
    qkv_bias: bool = False  # q, k and v have a bias, whatever `attention_bias` says.
    # MRoPE's sections are interleaved. The architecture decides this, because transformers ignores
    # the config's key of the same name.
    mrope_interleaved: bool = False
    # Each head has a learned score that takes part in the softmax and adds no value.
    attention_sinks: bool = False
    # The layers that have a sliding window, where the config lists no layer types.
    sliding_layers: Literal["none", "all", "even", "from max_window_layers"] = "none"
    overflows_float16: bool = False  # The activations are too large for float16.

    # The towers

    vision: VisionSpec | None = None
    video: VideoSpec | None = None
    audio: AudioSpec | None = None

    @property
    def embed_tokens(self) -> str:
        """The name of the token embedding in the checkpoint."""
        return f"{self.prefix}.embed_tokens"
