"""All that can be settled from a model's config alone: its dtype, its weights' shapes and its plan."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from turnout.config.engine import DTYPES, EngineConfig
from turnout.config.files import ModelFiles
from turnout.config.model import ModelConfig, read_model_config
from turnout.config.vision import VisionConfig
from turnout.dispatch.op import Function
from turnout.dispatch.overrides import read_overrides
from turnout.dispatch.plan import Plan, make_plan
from turnout.dispatch.platform import Platform, detect
from turnout.engine.sampler import sampling_ops
from turnout.models.builder import Builder
from turnout.models.decoder import Decoder
from turnout.models.vision import VisionTower
from turnout.ops.catalog import built_in_catalog


class Parts(NamedTuple):
    """Everything that asks a Builder for an op or a weight."""

    decoder: Decoder
    sampling: dict[torch.dtype, Function]
    tower: VisionTower | None


@dataclass(frozen=True)
class Blueprint:
    config: EngineConfig
    files: ModelFiles
    model: ModelConfig
    vision: VisionConfig | None  # with the user's pixel limits; None where no image is allowed
    survey: Builder  # which has listed the model's needs, and holds no memory
    plan: Plan


def build_parts(builder: Builder, model: ModelConfig, vision: VisionConfig | None) -> Parts:
    decoder, sampling = Decoder(builder, model), sampling_ops(builder, model.vocab_size)
    return Parts(decoder, sampling, VisionTower(builder, vision, model.hidden_size) if vision else None)


def make_blueprint(config: EngineConfig, platform: Platform | None = None) -> Blueprint:
    catalog = built_in_catalog()
    overrides = read_overrides(config.kernels, catalog)
    platform = platform or detect(config.device, catalog.libraries)
    files = ModelFiles.find(config.model, config.revision)
    model = read_model_config(files)
    vision = _allowed_vision(config, model.vision)

    def survey(dtype: torch.dtype) -> Builder:
        builder = Builder(dtype, config.block_size)
        build_parts(builder, model, vision)
        return builder

    builder = survey(choose_dtype(config.dtype, model.dtype, platform))
    if config.dtype == "auto" and platform.kind == "cpu" and builder.weight_bytes > platform.memory / 2:
        builder = survey(torch.bfloat16)
    return Blueprint(config, files, model, vision, builder, make_plan(builder.needs, platform, catalog, overrides))


def choose_dtype(setting: str, checkpoint: str | None, platform: Platform) -> torch.dtype:
    name = DTYPES[setting]
    if name == "bfloat16" and not platform.bfloat16:
        raise ValueError(f"{platform.name} has no bfloat16; use dtype float16 or float32")
    if name == "auto" and platform.kind == "cpu":  # most CPUs emulate 16-bit products, several times slower
        name = "float32"
    elif name == "auto":
        name = "bfloat16" if platform.bfloat16 and checkpoint != "float16" else "float16"
    dtype: torch.dtype = getattr(torch, name)
    return dtype


def _allowed_vision(config: EngineConfig, vision: VisionConfig | None) -> VisionConfig | None:
    if vision is None or config.limit_mm_per_prompt.get("image") == 0:
        return None
    asked = config.mm_processor_kwargs
    most = asked.get("max_pixels", max(vision.max_pixels, asked.get("min_pixels", 0)))
    least = asked.get("min_pixels", min(vision.min_pixels, most))
    if least > most:
        raise ValueError(f"min_pixels ({least}) is more than max_pixels ({most})")
    return replace(vision, min_pixels=least, max_pixels=most)
