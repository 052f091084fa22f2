"""Describes an architecture: its config classes, its tensors' names and its variations.

Each has a file in `families/`.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from turnout.config.schema import DECODER, Schema


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """A tower's block, by its tensors' names."""

    norms: tuple[str, str]  # before the attention, and before the MLP
    qkv: tuple[str, ...]  # one tensor, or three
    output: str
    up: tuple[str, ...]  # one tensor, or a gate and one
    down: str
    unbiased: tuple[str, ...] = ()  # those of `qkv` that have no bias
    centered: bool = True  # LayerNorm; otherwise RMSNorm
    eps: float = 1e-6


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
    prefix: str
    schema: Schema  # of vision_config
    processor: ProcessorSpec
    block: BlockSpec
    merger: tuple[str, str, str]  # its norm and its two linear layers
    patch_bias: bool = False
    learned_positions: bool = False
    windows: bool = False  # most blocks attend only within squares of the image


@dataclass(frozen=True, kw_only=True)
class VideoSpec:
    processor: ProcessorSpec
    pixels: tuple[int, int]  # the least and the most that the family's own tools use
    total_pixels: bool = False  # the bounds are on all frames together, not on each
    timestamps: bool = (
        False  # each step is an image after text that gives its time; otherwise positions give it
    )
    keeps_last_frame: bool = (
        False  # sampling spans the first frame to the last; otherwise it takes whole steps
    )


@dataclass(frozen=True, kw_only=True)
class AudioSpec:
    prefix: str
    schema: Schema  # of audio_config
    processor: ProcessorSpec
    block: BlockSpec


@dataclass(frozen=True, kw_only=True)
class Family:
    architectures: tuple[str, ...]  # used only if config.json has no model_type
    model_types: tuple[str, ...] = ()

    # config.json
    schema: Schema = DECODER  # of the decoder's config
    composite: Schema | None = None  # of the config that holds text_config and the towers' configs
    section: str | None = None  # the key of that config, if config.json holds other models too
    flat_text_config: bool = False  # text_config's fields may stand in the composite config instead
    default_rope: Mapping[str, Any] | None = (
        None  # for a config with neither rope_scaling nor rope_parameters
    )
    default_mrope_section: tuple[int, ...] = ()  # empty for a family without MRoPE
    default_dtype: str | None = None

    # The tokenizer
    tokenizer_class: str | None = None  # for a checkpoint that names none
    forces_tokenizer_class: bool = False  # and for one that names another
    # Ids in the composite config that transformers' processor looks up in the tokenizer instead.
    token_spellings: Mapping[str, str] = field(default_factory=dict)

    # The tensors
    prefix: str = "model"  # of the decoder's tensor names
    head: str = "lm_head"
    skipped: tuple[str, ...] = ()  # prefixes of tensors that are not needed
    spellings: Mapping[str, str] = field(
        default_factory=dict
    )  # other prefixes for the same tensors; the first counts

    # The decoder
    qk_norm: bool = False
    qkv_bias: bool = False  # true if q, k and v have a bias whatever `attention_bias` says
    interleaved: bool = (
        False  # MRoPE's sections. The architecture decides: transformers ignores mrope_interleaved.
    )
    sinks: bool = False  # each head has a score that takes a share of the softmax and adds no value
    # The layers that have a sliding window, where the config lists no layer types.
    sliding_layers: Literal["none", "even", "from max_window_layers"] = "none"
    mxfp4_experts: bool = False
    overflows_float16: bool = False

    vision: VisionSpec | None = None
    video: VideoSpec | None = None
    audio: AudioSpec | None = None

    @property
    def embedding(self) -> str:
        return f"{self.prefix}.embed_tokens"

    def own_name(self, tensor: str) -> str:
        other = next((prefix for prefix in self.spellings if tensor.startswith(prefix)), None)
        return tensor if other is None else self.spellings[other] + tensor.removeprefix(other)
