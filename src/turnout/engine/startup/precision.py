"""Chooses the dtypes that a model computes in and holds its weights in."""

import logging
from typing import NamedTuple

import torch

from turnout.config.engine import DTYPES
from turnout.config.model import ModelConfig
from turnout.platforms.backends import AVX512_BF16
from turnout.platforms.platform import Platform

logger = logging.getLogger(__name__)


class Precision(NamedTuple):
    """The dtype of the activations, and that of the large weights if it is another."""

    dtype: torch.dtype
    weight_dtype: torch.dtype | None = None  # of linear layers and embeddings


def choose_precision(
    setting: str, platform: Platform, model: ModelConfig | None = None
) -> Precision:
    """Returns the precision for a `dtype` setting. With no model, it assumes a bfloat16 one."""
    name = DTYPES[setting]
    if name == "auto":
        return _default_precision(platform, model)
    if name == "bfloat16" and not platform.bfloat16:
        raise ValueError(
            f"{platform.name} has no bfloat16; leave dtype at auto, or use float16 or float32"
        )
    if name == "float16" and model and model.family.overflows_float16:
        logger.warning("this model's activations can overflow float16; dtype auto is safe")
    return Precision(getattr(torch, name))


def _default_precision(platform: Platform, model: ModelConfig | None) -> Precision:
    """Returns the fastest precision that is safe for the checkpoint on this platform."""
    stored = model.dtype if model else "bfloat16"
    overflows_float16 = model is not None and model.family.overflows_float16
    has_experts = model is not None and model.experts is not None

    # Experts compute in float32 on every CPU, so a model with them would gain little.
    if stored == "bfloat16" and platform.details.endswith(AVX512_BF16) and not has_experts:
        return Precision(torch.bfloat16)

    # Other CPUs emulate 16-bit products, several times slower. 16-bit weights widen exactly.
    if platform.kind == "cpu" or (overflows_float16 and not platform.bfloat16):
        if stored in ("bfloat16", "float16"):
            return Precision(torch.float32, weight_dtype=getattr(torch, stored))
        return Precision(torch.float32)

    if platform.bfloat16 and (overflows_float16 or stored != "float16"):
        return Precision(torch.bfloat16)
    return Precision(torch.float16)
