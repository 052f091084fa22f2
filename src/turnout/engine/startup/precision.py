"""Chooses the dtypes that a model computes in and holds its weights in."""

import logging
from typing import NamedTuple

import torch

from turnout.config.engine import DTYPES
from turnout.config.model import ModelConfig
from turnout.ops.catalog import built_in_catalog
from turnout.ops.quantize.format import ACTIVATION_TYPES, ActivationType
from turnout.ops.w8a8_linear.op import W8A8_LINEAR, W8A8LinearSpec
from turnout.platforms.backends import AVX512_BF16
from turnout.platforms.platform import Platform

logger = logging.getLogger(__name__)


class Precision(NamedTuple):
    """The dtype of the activations, and that of the large weights if it is another."""

    dtype: torch.dtype
    weight_dtype: torch.dtype | None = None  # of linear layers and embeddings
    # The 8-bit types that activations may be quantized to, where a layer's format asks for that.
    activation_types: tuple[ActivationType, ...] = ()


def choose_precision(
    setting: str, platform: Platform, model: ModelConfig | None = None
) -> Precision:
    """Returns the precision for a `dtype` setting. With no model, it assumes a bfloat16 one."""
    precision = _choose_dtypes(setting, platform, model)
    activation_types = tuple(
        code_type
        for code_type in ACTIVATION_TYPES
        if _has_w8a8_kernel(code_type, precision.dtype, platform)
    )
    return precision._replace(activation_types=activation_types)


def _has_w8a8_kernel(code_type: ActivationType, dtype: torch.dtype, platform: Platform) -> bool:
    """Returns whether a kernel for layers of any shape can multiply this type on tensor cores."""
    spec = W8A8LinearSpec(dtype=dtype, outputs=1, inputs=1, weight_type=code_type)
    kernels = [kernel for kernel in built_in_catalog().kernels if kernel.op is W8A8_LINEAR]
    return any(kernel.objection(spec, platform) is None for kernel in kernels)


def _choose_dtypes(setting: str, platform: Platform, model: ModelConfig | None) -> Precision:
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
