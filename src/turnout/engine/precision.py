"""Which dtypes a model computes in and holds its matrices in."""

import logging
from typing import NamedTuple

import torch

from turnout.config.engine import DTYPES
from turnout.config.model import ModelConfig
from turnout.platforms.backends import AVX512_BF16
from turnout.platforms.platform import Platform

logger = logging.getLogger(__name__)


class Precision(NamedTuple):
    dtype: torch.dtype
    weight_dtype: torch.dtype | None = (
        None  # of linear layers and embeddings; None if it is the dtype
    )


def choose_precision(
    setting: str, platform: Platform, model: ModelConfig | None = None
) -> Precision:
    name, stored = DTYPES[setting], model.dtype if model else "bfloat16"
    overflows = model is not None and model.family.overflows_float16
    if name == "bfloat16" and not platform.bfloat16:
        raise ValueError(
            f"{platform.name} has no bfloat16; leave dtype at auto, or use float16 or float32"
        )
    if name == "float16" and overflows:
        logger.warning("this model's activations can overflow float16; dtype auto is safe")
    if name != "auto":
        return Precision(getattr(torch, name))
    # The experts' product is in float32 on every CPU, so such a model would gain little.
    if (
        stored == "bfloat16"
        and platform.details.endswith(AVX512_BF16)
        and not (model and model.experts)
    ):
        return Precision(torch.bfloat16)
    # Other CPUs emulate 16-bit products, several times slower. The checkpoint's own weights widen exactly.
    if platform.kind == "cpu" or (overflows and not platform.bfloat16):
        return Precision(
            torch.float32, getattr(torch, stored) if stored in ("bfloat16", "float16") else None
        )
    return Precision(
        torch.bfloat16
        if platform.bfloat16 and (overflows or stored != "float16")
        else torch.float16
    )
