"""What sets an architecture apart and is not written in its config. Each has a file in `families/`."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class BlockDesign:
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
class VisionDesign:
    prefix: str
    block: BlockDesign
    merger: tuple[str, str, str]  # its norm and its two linear layers
    patch_bias: bool = False
    learned_positions: bool = False
    windows: bool = False  # most blocks attend only within squares of the image
    defaults: Mapping[str, Any] = field(default_factory=dict, hash=False)  # for keys that vision_config may leave out


@dataclass(frozen=True, kw_only=True)
class VideoDesign:
    pixels: tuple[int, int]  # the least and the most, where the checkpoint does not say
    fixed_pixels: bool = False  # the checkpoint's are not used
    total_pixels: bool = False  # they bound all frames together, not each
    timestamps: bool = False  # each step is an image after text that gives its time; otherwise positions give it
    keeps_last_frame: bool = False  # sampling spans the first frame to the last; otherwise it takes whole steps
    samples_arrays: bool = False  # where the checkpoint does not say


@dataclass(frozen=True, kw_only=True)
class AudioDesign:
    prefix: str
    block: BlockDesign


@dataclass(frozen=True, kw_only=True)
class Family:
    architectures: tuple[str, ...]  # as config.json names it
    section: str | None = None  # of config.json that describes the model, if that holds other models too
    prefix: str = "model"  # of the decoder's tensor names
    head: str = "lm_head"
    skipped: tuple[str, ...] = ()  # prefixes of tensors that are not needed
    spellings: Mapping[str, str] = field(default_factory=dict)  # other prefixes for the same tensors; the first counts
    qk_norm: bool = False
    qkv_bias: bool = False  # true if q, k and v have a bias whatever `attention_bias` says
    interleaved: bool = False  # MRoPE's sections. The architecture decides: transformers ignores mrope_interleaved.
    sinks: bool = False  # each head has a score that takes a share of the softmax and adds no value
    alternating_windows: bool = False  # where the config lists no layer types
    mxfp4_experts: bool = False
    overflows_float16: bool = False
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for keys that a config may leave out
    default_rope: Mapping[str, Any] | None = None  # for a config with neither rope_scaling nor rope_parameters
    vision: VisionDesign | None = None
    video: VideoDesign | None = None
    audio: AudioDesign | None = None

    def spare(self, loaded: Collection[str]) -> tuple[str, ...]:
        """Prefixes of the tensors that a checkpoint may hold unused: a tied head, a tower that is switched off."""
        towers = [f"{tower.prefix}." for tower in (self.vision, self.audio) if tower]
        off = [prefix for prefix in towers if not any(name.startswith(prefix) for name in loaded)]
        return f"{self.head}.", *self.skipped, *off

    def own_name(self, tensor: str) -> str:
        other = next((prefix for prefix in self.spellings if tensor.startswith(prefix)), None)
        return tensor if other is None else self.spellings[other] + tensor.removeprefix(other)
