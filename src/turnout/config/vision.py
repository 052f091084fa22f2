"""The vision tower's sizes, and how images are prepared for it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from turnout.config import checks
from turnout.config.files import ModelFiles

_ACTIVATIONS = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh", "gelu_new": "gelu_tanh"}


@dataclass(frozen=True)
class VisionConfig:
    depth: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    activation: str
    rope_theta: float
    position_grid: int  # the learned position table is this many patches on each side
    deepstack_blocks: tuple[int, ...]  # blocks whose output is added after the decoder's first layers
    patch_size: int
    temporal_patch_size: int
    merge_size: int  # this many patches on each side become one token
    image_token_id: int
    image_mean: tuple[float, ...]
    image_std: tuple[float, ...]
    min_pixels: int  # images are scaled until their area is within these bounds
    max_pixels: int

    @property
    def token_side(self) -> int:
        """The side in pixels of the square that one token covers."""
        return self.patch_size * self.merge_size


def read_vision(config: Mapping[str, Any], files: ModelFiles) -> VisionConfig:
    vision = config.get("vision_config") or {}
    processor = files.json("processor_config.json").get("image_processor") or files.json("preprocessor_config.json")
    area = processor.get("size") or {}

    def size(key: str) -> int:
        return checks.integer(f"vision_config.{key}", vision.get(key), 1)

    def channels(key: str) -> tuple[float, ...]:
        values = processor.get(key, [0.5] * 3)
        if not isinstance(values, list) or len(values) != 3:
            raise ValueError(f"{key} must be three numbers, not {values!r}")
        return tuple(checks.number(key, value) for value in values)

    for step in ("do_resize", "do_rescale", "do_normalize"):
        if processor.get(step) is False:
            raise ValueError(f"an image processor with {step}=false is not supported")
    return VisionConfig(
        depth=size("depth"),
        hidden_size=size("hidden_size"),
        intermediate_size=size("intermediate_size"),
        num_heads=size("num_heads"),
        activation=_ACTIVATIONS[checks.one_of("vision_config.hidden_act", vision.get("hidden_act"), _ACTIVATIONS)],
        rope_theta=checks.positive("rope_theta", (vision.get("rope_parameters") or {}).get("rope_theta", 10000.0)),
        position_grid=math.isqrt(size("num_position_embeddings")),
        deepstack_blocks=tuple(
            checks.integer("deepstack_visual_indexes", index, 0, size("depth") - 1)
            for index in vision.get("deepstack_visual_indexes", ())
        ),
        patch_size=size("patch_size"),
        temporal_patch_size=size("temporal_patch_size"),
        merge_size=size("spatial_merge_size"),
        image_token_id=checks.integer("image_token_id", config.get("image_token_id"), 0),
        image_mean=channels("image_mean"),
        image_std=channels("image_std"),
        min_pixels=checks.integer("min_pixels", processor.get("min_pixels") or area.get("shortest_edge", 1 << 16), 1),
        max_pixels=checks.integer("max_pixels", processor.get("max_pixels") or area.get("longest_edge", 1 << 24), 1),
    )
