"""Finds how a model is quantized: from its config, and then from its tensors' headers.

A model that was expanded to 16 bits again often keeps the quantizer's own config file. Such a file
is ignored if the headers show no quantized tensor.
"""

from dataclasses import replace

from turnout.config.engine import EngineConfig
from turnout.config.model import ModelConfig
from turnout.layers.quantization.model import ModelQuantization, read_quantization
from turnout.layers.stored import Headers

# Every format's codes have such a dtype in a safetensors header, and no 16-bit model's tensor has.
_CODE_DTYPE_PREFIXES = ("I8", "I16", "I32", "U", "F8", "F4")


def find_quantization(
    config: EngineConfig, model: ModelConfig, headers: Headers | None
) -> tuple[ModelConfig, ModelQuantization | None]:
    """Returns the model and its quantization, by the headers too if they have been read.

    Raises ValueError as `read_quantization` does.
    """
    try:
        quantization = read_quantization(model, config.quantization, config.model)
    except ValueError:
        if headers and _has_only_a_config_file(model) and not _has_codes(headers):
            return _without_quantization_config(config, model)
        raise
    if headers and quantization and model.quantization:
        return _follow_headers(config, model, replace(quantization, headers=headers))
    return model, quantization


def _follow_headers(
    config: EngineConfig, model: ModelConfig, quantization: ModelQuantization
) -> tuple[ModelConfig, ModelQuantization | None]:
    """Changes the model's config where the headers in `quantization` overrule it."""
    is_contradicted = quantization.declaration.schemes and not quantization.has_quantized_tensors
    if is_contradicted and _has_only_a_config_file(model):
        return _without_quantization_config(config, model)
    if quantization.is_stored_quantized(model.family.lm_head):  # It cannot be the embedding too.
        model = replace(model, tie_word_embeddings=False)
    return model, quantization


def _has_only_a_config_file(model: ModelConfig) -> bool:
    """Returns whether a quantizer's own file declares a format, and config.json does not."""
    return model.quantization is not None and not model.quantization.is_in_config_json


def _has_codes(headers: Headers) -> bool:
    """Returns whether any tensor could hold quantized weights, in any format."""
    return any(header.dtype.startswith(_CODE_DTYPE_PREFIXES) for header in headers.values())


def _without_quantization_config(
    config: EngineConfig, model: ModelConfig
) -> tuple[ModelConfig, ModelQuantization | None]:
    """Returns the model as a 16-bit one, which only the `quantization` setting can quantize."""
    model = replace(model, quantization=None)
    return model, read_quantization(model, config.quantization, config.model)
