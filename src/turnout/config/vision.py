"""The vision tower's sizes, and how images and videos are prepared for it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout import validation
from turnout.checkpoint.files import ModelFiles
from turnout.config.family import ProcessorSpec, VideoSpec, VisionSpec
from turnout.config.rope import read_vision_theta
from turnout.config.schema import read_flag
from turnout.config.towers import BlockConfig, BlockKeys, read_block, read_processor, token_id

_BLOCK_KEYS = BlockKeys("hidden_size", "intermediate_size", "num_heads", "hidden_act")
_PATCH_KEYS = {
    "patch_size": "patch_size",
    "merge_size": "spatial_merge_size",
    "temporal_patch_size": "temporal_patch_size",
}
_USUAL_FPS = 2  # of Qwen's own tools, for a processor class that has no rate


@dataclass(frozen=True)
class Normalization:
    """Turns a byte of each channel into `(byte * rescale - mean) / std`."""

    rescale: float
    mean: tuple[float, ...]
    std: tuple[float, ...]


@dataclass(frozen=True)
class VideoConfig:
    design: VideoSpec
    token_id: int
    positions_per_second: float  # 0 with timestamps
    resample: int  # one of Pillow's filters
    normalization: Normalization
    min_pixels: int  # of a frame
    max_pixels: int
    total_pixels: tuple[int, int] | None  # the least and the most of all frames together
    fps: float  # at which frames are sampled
    min_frames: int
    max_frames: int
    samples_arrays: bool


@dataclass(frozen=True)
class VisionConfig:
    design: VisionSpec
    depth: int
    block: BlockConfig
    rope_theta: float
    position_grid: int  # the learned position table is this many patches on each side; 0 for none
    window: int  # tokens on each side; 0 for none
    full_blocks: tuple[int, ...]  # which see the whole image in spite of that
    deepstack_blocks: tuple[
        int, ...
    ]  # blocks whose output is added after the decoder's first layers
    patch_size: int
    temporal_patch_size: int  # frames in one step of a video
    merge_size: int  # this many patches on each side become one token
    image_token_id: int
    marks: tuple[int, int]  # the tokens before and after an image or a video
    resample: int  # one of Pillow's filters
    normalization: Normalization
    min_pixels: int  # images are scaled until their area is within these bounds
    max_pixels: int
    video: VideoConfig | None

    @property
    def token_side(self) -> int:
        """The side in pixels of the square that one token covers."""
        return self.patch_size * self.merge_size


def read_vision(
    config: Mapping[str, Any], files: ModelFiles, design: VisionSpec, video: VideoSpec | None
) -> VisionConfig:
    """Returns the settings of the tower and of its processors. `config` is the composite config."""
    vision = design.schema.read(config["vision_config"], "vision_config")
    processor = read_processor(files, design.processor, "image_processor")

    def size(key: str) -> int:
        return validation.integer(f"vision_config.{key}", vision[key], 1)

    token_side = size("patch_size") * size("spatial_merge_size")
    min_pixels, max_pixels = _read_pixels(processor, design.processor)
    result = VisionConfig(
        design=design,
        depth=size("depth"),
        block=read_block(design.block, vision, "vision_config", _BLOCK_KEYS),
        rope_theta=read_vision_theta(vision),
        position_grid=math.isqrt(size("num_position_embeddings"))
        if design.learned_positions
        else 0,
        window=size("window_size") // token_side if design.windows else 0,
        full_blocks=_read_blocks(vision, "fullatt_block_indexes"),
        deepstack_blocks=_read_blocks(vision, "deepstack_visual_indexes"),
        patch_size=size("patch_size"),
        temporal_patch_size=size("temporal_patch_size"),
        merge_size=size("spatial_merge_size"),
        image_token_id=token_id(config, "image"),
        marks=(token_id(config, "vision_start"), token_id(config, "vision_end")),
        resample=validation.integer("resample", processor["resample"], 0, 5),
        normalization=_read_normalization(processor),
        min_pixels=min_pixels,
        max_pixels=max_pixels,
        video=_read_video(config, vision, files, video) if video else None,
    )
    _check_patches(processor, vision, "image")
    if len(set(result.deepstack_blocks) & set(range(result.depth))) < len(result.deepstack_blocks):
        raise ValueError(
            f"deepstack_visual_indexes must name different blocks within the depth of {result.depth}"
        )
    # The tower tells a step of a video from an image by its number of frames.
    if (
        result.video
        and result.video.normalization != result.normalization
        and result.temporal_patch_size == 1
    ):
        raise ValueError(
            "with a temporal_patch_size of 1, images and videos need the same image_mean, image_std and rescale_factor"
        )
    return result


def _read_video(
    config: Mapping[str, Any], vision: Mapping[str, Any], files: ModelFiles, design: VideoSpec
) -> VideoConfig:
    processor = read_processor(files, design.processor, "video_processor")
    _check_patches(processor, vision, "video")
    least, most = _read_pixels(processor, design.processor)
    fps = processor["fps"]
    if fps is None and design.processor.schema.defaults["fps"] is None:
        fps = _USUAL_FPS
    if design.timestamps:
        positions_per_second = 0.0
    elif "position_id_per_seconds" in config:
        positions_per_second = config["position_id_per_seconds"]
    else:
        positions_per_second = validation.positive("tokens_per_second", vision["tokens_per_second"])
    return VideoConfig(
        design=design,
        token_id=token_id(config, "video"),
        positions_per_second=positions_per_second,
        resample=validation.integer("resample", processor["resample"], 0, 5),
        normalization=_read_normalization(processor),
        min_pixels=1 if design.total_pixels else least,
        max_pixels=most // vision["temporal_patch_size"] if design.total_pixels else most,
        total_pixels=(least, most) if design.total_pixels else None,
        fps=validation.positive("fps", fps),
        min_frames=validation.integer("min_frames", processor["min_frames"] or 4, 1),
        max_frames=validation.integer("max_frames", processor["max_frames"] or 768, 1),
        samples_arrays=read_flag(processor, "do_sample_frames"),
    )


def _read_blocks(vision: Mapping[str, Any], key: str) -> tuple[int, ...]:
    """Returns a list of block indexes, which is empty if the family has no such key."""
    indexes = vision.get(key, [])
    if not isinstance(indexes, list):
        raise ValueError(f"vision_config.{key} must be a list, not {indexes!r}")
    return tuple(validation.integer(key, index, 0) for index in indexes)


def _check_patches(processor: Mapping[str, Any], vision: Mapping[str, Any], kind: str) -> None:
    """Refuses a processor that cuts other patches than the tower takes."""
    for key, tower_key in _PATCH_KEYS.items():
        if processor[key] != vision[tower_key]:
            raise ValueError(
                f"the {kind} processor's {key} is {processor[key]!r}, "
                f"but vision_config.{tower_key} is {vision[tower_key]}"
            )


def _read_pixels(processor: Mapping[str, Any], design: ProcessorSpec) -> tuple[int, int]:
    """Returns the least and the most pixels. The "edges" in `size` are areas."""
    size = validation.mapping("size", processor["size"])
    bounds = []
    for edge, key in (("shortest_edge", "min_pixels"), ("longest_edge", "max_pixels")):
        candidates = [processor.get(key), size.get(edge), size.get(key)]
        given = [value for value in candidates if value is not None]
        if size and not given:
            raise ValueError(
                f"the processor's size must give shortest_edge and longest_edge, not {size}"
            )
        value = given[0] if given else design.schema.defaults["size"][edge]
        bounds.append(validation.integer(f"{key} (size.{edge})", value, 1))
    return bounds[0], bounds[1]


def _read_normalization(processor: Mapping[str, Any]) -> Normalization:
    rescale = 1.0
    if read_flag(processor, "do_rescale"):
        rescale = validation.positive("rescale_factor", processor["rescale_factor"])
    if not read_flag(processor, "do_normalize"):
        return Normalization(rescale, (0.0,) * 3, (1.0,) * 3)
    mean = [
        validation.number("image_mean", value) for value in _per_channel(processor, "image_mean")
    ]
    std = [
        validation.positive("image_std", value) for value in _per_channel(processor, "image_std")
    ]
    return Normalization(rescale, tuple(mean), tuple(std))


def _per_channel(processor: Mapping[str, Any], key: str) -> list[Any]:
    values = processor[key]
    if not isinstance(values, list):
        return [values] * 3
    if len(values) != 3:
        raise ValueError(f"{key} must be one number or three, not {values!r}")
    return values
