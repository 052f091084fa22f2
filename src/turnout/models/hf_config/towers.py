"""Reads vision_config and audio_config, together with the processors that feed those towers.

In this module, `composite` is the config that holds those two and text_config.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from turnout import validation
from turnout.checkpoint.files import ModelFiles
from turnout.config.family import BlockSpec, Family, VideoSpec
from turnout.config.towers import AudioConfig, BlockConfig, VideoConfig, VisionConfig
from turnout.models.hf_config.processors import (
    read_normalization,
    read_pixel_bounds,
    read_processor,
    read_resample,
)
from turnout.models.hf_config.rope import read_vision_theta
from turnout.models.hf_config.sections import read_flag, read_section, read_size


class _BlockKeys(NamedTuple):
    """What a tower's config calls the fields of `BlockConfig`."""

    hidden_size: str
    intermediate_size: str
    num_heads: str
    activation: str


_VISION_BLOCK_KEYS = _BlockKeys("hidden_size", "intermediate_size", "num_heads", "hidden_act")
_AUDIO_BLOCK_KEYS = _BlockKeys(
    "d_model", "encoder_ffn_dim", "encoder_attention_heads", "activation_function"
)
# transformers' names for the activations of an MLP with no gate, each with the linear op's.
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_python_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_accurate": "gelu_tanh",
}
# A processor's keys that must equal these keys of vision_config.
_PATCH_KEYS = {
    "patch_size": "patch_size",
    "merge_size": "spatial_merge_size",
    "temporal_patch_size": "temporal_patch_size",
}
_DEFAULT_FPS = 2  # that of Qwen's own tools, for a processor class that has no rate
_DEFAULT_MIN_FRAMES = 4
_DEFAULT_MAX_FRAMES = 768


def read_vision(
    composite: Mapping[str, Any], files: ModelFiles, family: Family
) -> VisionConfig | None:
    """Returns the settings of the vision tower and its processors, if the family has one."""
    spec = family.vision
    if spec is None:
        return None
    where = "vision_config"
    vision = read_section(composite[where], spec.schema, where)
    processor = read_processor(files, spec.processor, "image_processor")
    min_pixels, max_pixels = read_pixel_bounds(processor, spec.processor)

    patch_size = read_size(vision, "patch_size", where=where)
    merge_size = read_size(vision, "spatial_merge_size", where=where)
    position_grid = 0
    if spec.learned_positions:
        position_grid = math.isqrt(read_size(vision, "num_position_embeddings", where=where))
    window_size = 0
    if spec.window_attention:
        window_size = read_size(vision, "window_size", where=where) // (patch_size * merge_size)

    config = VisionConfig(
        spec=spec,
        depth=read_size(vision, "depth", where=where),
        block=_read_block(vision, spec.block, _VISION_BLOCK_KEYS, where),
        rope_theta=read_vision_theta(vision),
        position_grid=position_grid,
        window_size=window_size,
        full_attention_blocks=_read_block_indexes(vision, "fullatt_block_indexes"),
        deepstack_blocks=_read_block_indexes(vision, "deepstack_visual_indexes"),
        patch_size=patch_size,
        temporal_patch_size=read_size(vision, "temporal_patch_size", where=where),
        merge_size=merge_size,
        image_token_id=_read_token_id(composite, "image"),
        marks=_read_marks(composite, "vision"),
        resample=read_resample(processor),
        normalization=read_normalization(processor),
        min_pixels=min_pixels,
        max_pixels=max_pixels,
        video=_read_video(composite, vision, files, family.video) if family.video else None,
    )
    _check_patches(processor, vision, "image")
    _check_vision(config)
    return config


def _check_vision(config: VisionConfig) -> None:
    """Refuses the combinations of settings that the vision tower cannot run."""
    distinct_blocks = {index for index in config.deepstack_blocks if index < config.depth}
    if len(distinct_blocks) < len(config.deepstack_blocks):
        raise ValueError(
            "deepstack_visual_indexes must name different blocks "
            f"within the depth of {config.depth}"
        )
    # The tower tells a step of a video from an image by its number of frames.
    normalizations_differ = config.video and config.video.normalization != config.normalization
    if normalizations_differ and config.temporal_patch_size == 1:
        raise ValueError(
            "with a temporal_patch_size of 1, images and videos need the same "
            "image_mean, image_std and rescale_factor"
        )


def _read_video(
    composite: Mapping[str, Any], vision: Mapping[str, Any], files: ModelFiles, spec: VideoSpec
) -> VideoConfig:
    processor = read_processor(files, spec.processor, "video_processor")
    _check_patches(processor, vision, "video")

    min_pixels, max_pixels = read_pixel_bounds(processor, spec.processor)
    total_pixels = None
    if spec.total_pixels:
        # The bounds are for the whole video, and the shortest video has one step.
        total_pixels = (min_pixels, max_pixels)
        min_pixels = 1
        max_pixels //= vision["temporal_patch_size"]

    fps = processor["fps"]
    if fps is None and spec.processor.schema.defaults["fps"] is None:
        fps = _DEFAULT_FPS
    min_frames = processor["min_frames"] or _DEFAULT_MIN_FRAMES
    max_frames = processor["max_frames"] or _DEFAULT_MAX_FRAMES

    if spec.timestamps:
        positions_per_second = 0.0
    elif "position_id_per_seconds" in composite:
        positions_per_second = composite["position_id_per_seconds"]
    else:
        positions_per_second = validation.positive("tokens_per_second", vision["tokens_per_second"])

    return VideoConfig(
        spec=spec,
        token_id=_read_token_id(composite, "video"),
        positions_per_second=positions_per_second,
        resample=read_resample(processor),
        normalization=read_normalization(processor),
        min_pixels=min_pixels,
        max_pixels=max_pixels,
        total_pixels=total_pixels,
        fps=validation.positive("fps", fps),
        min_frames=validation.integer("min_frames", min_frames, low=1),
        max_frames=validation.integer("max_frames", max_frames, low=1),
        samples_arrays=read_flag(processor, "do_sample_frames"),
    )


def _check_patches(processor: Mapping[str, Any], vision: Mapping[str, Any], kind: str) -> None:
    """Refuses a processor that cuts other patches than the tower takes."""
    for key, tower_key in _PATCH_KEYS.items():
        if processor[key] != vision[tower_key]:
            raise ValueError(
                f"the {kind} processor's {key} is {processor[key]!r}, "
                f"but vision_config.{tower_key} is {vision[tower_key]}"
            )


def _read_block_indexes(vision: Mapping[str, Any], key: str) -> tuple[int, ...]:
    """Returns a list of blocks, which is empty if the family has no such key."""
    indexes = vision.get(key, [])
    if not isinstance(indexes, list):
        raise ValueError(f"vision_config.{key} must be a list, not {indexes!r}")
    return tuple(validation.integer(key, index, low=0) for index in indexes)


def read_audio(
    composite: Mapping[str, Any], files: ModelFiles, family: Family
) -> AudioConfig | None:
    """Returns the settings of the audio tower and its feature extractor, if the family has one."""
    spec = family.audio
    if spec is None:
        return None
    where = "audio_config"
    audio = read_section(composite[where], spec.schema, where)
    extractor = read_processor(files, spec.processor, "feature_extractor")

    n_window = read_size(audio, "n_window", where=where)
    if n_window % 2:  # Pooling would then reach across windows.
        raise ValueError(f"audio_config.n_window must be even, not {n_window}")
    mel_bins = read_size(audio, "num_mel_bins", where=where)
    if extractor["feature_size"] not in (None, mel_bins):
        raise ValueError(
            f"the feature extractor's feature_size is {extractor['feature_size']!r}, "
            f"but audio_config.num_mel_bins is {mel_bins}"
        )
    return AudioConfig(
        prefix=spec.prefix,
        depth=read_size(audio, "encoder_layers", where=where),
        block=_read_block(audio, spec.block, _AUDIO_BLOCK_KEYS, where),
        window=2 * n_window,  # n_window counts the frames after the strided convolution.
        token_id=_read_token_id(composite, "audio"),
        marks=_read_marks(composite, "audio"),
        chunk_seconds=composite["seconds_per_chunk"],
        rate=read_size(extractor, "sampling_rate"),
        mel_bins=mel_bins,
        fft_size=read_size(extractor, "n_fft"),
        hop=read_size(extractor, "hop_length"),
        max_seconds=read_size(extractor, "chunk_length"),
    )


def _read_block(
    tower: Mapping[str, Any], spec: BlockSpec, keys: _BlockKeys, where: str
) -> BlockConfig:
    """Returns the sizes and the activation of a tower's blocks."""
    hidden_size = read_size(tower, keys.hidden_size, where=where)
    intermediate_size = read_size(tower, keys.intermediate_size, where=where)
    num_heads = read_size(tower, keys.num_heads, where=where)
    if hidden_size % num_heads:
        raise ValueError(
            f"{where}.{keys.hidden_size} ({hidden_size}) is no multiple of "
            f"{keys.num_heads} ({num_heads})"
        )
    is_gated = len(spec.up_proj) == 2
    choices = ["silu", "swish"] if is_gated else _ACTIVATIONS
    activation = validation.one_of(f"{where}.{keys.activation}", tower[keys.activation], choices)
    return BlockConfig(
        spec=spec,
        hidden_size=hidden_size,
        intermediate_size=intermediate_size,
        num_heads=num_heads,
        activation=None if is_gated else _ACTIVATIONS[activation],
    )


def _read_marks(composite: Mapping[str, Any], tower: str) -> tuple[int, int]:
    """Returns the ids of the tokens before and after a tower's placeholders."""
    return _read_token_id(composite, f"{tower}_start"), _read_token_id(composite, f"{tower}_end")


def _read_token_id(composite: Mapping[str, Any], name: str) -> int:
    """Returns a special token's id. Qwen2.5-Omni's keys for some of them end in `_index`."""
    key = f"{name}_token_index" if f"{name}_token_index" in composite else f"{name}_token_id"
    return validation.integer(key, composite[key], low=0)
