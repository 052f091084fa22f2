"""The vision tower's sizes, and how images and videos are prepared for it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout.config import checks
from turnout.config.family import VideoDesign, VisionDesign
from turnout.config.files import ModelFiles
from turnout.config.towers import BlockConfig, read_block, read_processor, token_id


@dataclass(frozen=True)
class VideoConfig:
    design: VideoDesign
    token_id: int
    positions_per_second: float  # 0 with timestamps
    min_pixels: int  # of a frame
    max_pixels: int
    total_pixels: tuple[int, int] | None  # the least and the most of all frames together
    fps: float  # at which frames are sampled
    min_frames: int
    max_frames: int
    samples_arrays: bool


@dataclass(frozen=True)
class VisionConfig:
    design: VisionDesign
    depth: int
    block: BlockConfig
    rope_theta: float
    position_grid: int  # the learned position table is this many patches on each side; 0 for none
    window: int  # tokens on each side; 0 for none
    full_blocks: tuple[int, ...]  # which see the whole image in spite of that
    deepstack_blocks: tuple[int, ...]  # blocks whose output is added after the decoder's first layers
    patch_size: int
    temporal_patch_size: int  # frames in one step of a video
    merge_size: int  # this many patches on each side become one token
    image_token_id: int
    marks: tuple[int, int]  # the tokens before and after an image or a video
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]
    min_pixels: int  # images are scaled until their area is within these bounds
    max_pixels: int
    video: VideoConfig | None

    @property
    def token_side(self) -> int:
        """The side in pixels of the square that one token covers."""
        return self.patch_size * self.merge_size


def read_vision(
    config: Mapping[str, Any], files: ModelFiles, design: VisionDesign, video: VideoDesign | None
) -> VisionConfig:
    vision = {**design.defaults, **(config.get("vision_config") or {})}
    config, processor = {**config, "vision_config": vision}, read_processor(files, "image_processor")

    def size(key: str, wanted: bool = True) -> int:
        return checks.integer(f"vision_config.{key}", vision.get(key), 1) if wanted else 0

    def blocks(key: str) -> tuple[int, ...]:
        return tuple(checks.integer(key, index, 0, size("depth") - 1) for index in vision.get(key, ()))

    def channels(key: str) -> tuple[float, ...]:
        values = processor.get(key, [0.5] * 3)
        if not isinstance(values, list) or len(values) != 3:
            raise ValueError(f"{key} must be three numbers, not {values!r}")
        return tuple(checks.number(key, value) for value in values)

    for step in ("do_resize", "do_rescale", "do_normalize"):
        if processor.get(step) is False:
            raise ValueError(f"an image processor with {step}=false is not supported")
    sizes = size("hidden_size"), size("intermediate_size"), size("num_heads")
    min_pixels, max_pixels = _read_pixels(processor, 1 << 16, 1 << 24)
    return VisionConfig(
        design=design,
        depth=size("depth"),
        block=read_block(design.block, *sizes, vision.get("hidden_act")),
        rope_theta=checks.positive("rope_theta", (vision.get("rope_parameters") or {}).get("rope_theta", 10000.0)),
        position_grid=math.isqrt(size("num_position_embeddings", design.learned_positions)),
        window=size("window_size", design.windows) // (size("patch_size") * size("spatial_merge_size")),
        full_blocks=blocks("fullatt_block_indexes"),
        deepstack_blocks=blocks("deepstack_visual_indexes"),
        patch_size=size("patch_size"),
        temporal_patch_size=size("temporal_patch_size"),
        merge_size=size("spatial_merge_size"),
        image_token_id=token_id(config, "image"),
        marks=(token_id(config, "vision_start"), token_id(config, "vision_end")),
        image_mean=channels("image_mean"),
        image_std=channels("image_std"),
        min_pixels=min_pixels,
        max_pixels=max_pixels,
        video=_read_video(config, files, video, size("temporal_patch_size")) if video else None,
    )


def _read_video(config: Mapping[str, Any], files: ModelFiles, design: VideoDesign, step: int) -> VideoConfig:
    processor = read_processor(files, "video_processor", "video_preprocessor_config.json")
    least, most = _read_pixels({} if design.fixed_pixels else processor, *design.pixels)
    rate = config.get("position_id_per_seconds") or config["vision_config"].get("tokens_per_second")
    samples = processor.get("do_sample_frames")
    return VideoConfig(
        design=design,
        token_id=token_id(config, "video"),
        positions_per_second=0 if design.timestamps else checks.positive("tokens_per_second", rate),
        min_pixels=1 if design.total_pixels else least,
        max_pixels=most // step if design.total_pixels else most,
        total_pixels=(least, most) if design.total_pixels else None,
        fps=checks.positive("fps", processor.get("fps") or 2),
        min_frames=checks.integer("min_frames", processor.get("min_frames") or 4, 1),
        max_frames=checks.integer("max_frames", processor.get("max_frames") or 768, 1),
        samples_arrays=design.samples_arrays if samples is None else bool(samples),
    )


def _read_pixels(processor: Mapping[str, Any], least: int, most: int) -> tuple[int, int]:
    area = processor.get("size") or {}  # whose "edges" are areas
    return (
        checks.integer("min_pixels", processor.get("min_pixels") or area.get("shortest_edge", least), 1),
        checks.integer("max_pixels", processor.get("max_pixels") or area.get("longest_edge", most), 1),
    )
