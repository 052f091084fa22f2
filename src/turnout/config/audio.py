"""The audio tower's sizes, and how sound is prepared for it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout import validation
from turnout.checkpoint.files import ModelFiles
from turnout.config.family import AudioSpec
from turnout.config.towers import BlockConfig, BlockKeys, read_block, read_processor, token_id

_BLOCK_KEYS = BlockKeys(
    "d_model", "encoder_ffn_dim", "encoder_attention_heads", "activation_function"
)


@dataclass(frozen=True)
class AudioConfig:
    prefix: str
    depth: int
    block: BlockConfig
    window: int  # mel frames that the tower takes together. No window sees another.
    token_id: int
    marks: tuple[int, int]  # the tokens before and after a sound
    chunk_seconds: float  # a video and its sound take turns of this length
    rate: int  # samples a second
    mel_bins: int
    fft_size: int
    hop: int  # samples from one mel frame to the next
    max_seconds: int


def audio_tokens(frames: int) -> int:
    """A strided convolution halves the mel frames, rounding up, and pooling halves them again, rounding down."""
    return (frames + 1) // 4


def read_audio(config: Mapping[str, Any], files: ModelFiles, design: AudioSpec) -> AudioConfig:
    audio = design.schema.read(config["audio_config"], "audio_config")
    extractor = read_processor(files, design.processor, "feature_extractor")

    def size(key: str) -> int:
        return validation.integer(f"audio_config.{key}", audio[key], 1)

    def setting(key: str) -> int:
        return validation.integer(key, extractor[key], 1)

    if size("n_window") % 2:  # pooling would then reach across windows
        raise ValueError(f"audio_config.n_window must be even, not {size('n_window')}")
    if extractor["feature_size"] not in (None, size("num_mel_bins")):
        raise ValueError(
            f"the feature extractor's feature_size is {extractor['feature_size']!r}, "
            f"but audio_config.num_mel_bins is {size('num_mel_bins')}"
        )
    return AudioConfig(
        prefix=design.prefix,
        depth=size("encoder_layers"),
        block=read_block(design.block, audio, "audio_config", _BLOCK_KEYS),
        window=2 * size("n_window"),
        token_id=token_id(config, "audio"),
        marks=(token_id(config, "audio_start"), token_id(config, "audio_end")),
        chunk_seconds=config["seconds_per_chunk"],
        rate=setting("sampling_rate"),
        mel_bins=size("num_mel_bins"),
        fft_size=setting("n_fft"),
        hop=setting("hop_length"),
        max_seconds=setting("chunk_length"),
    )
