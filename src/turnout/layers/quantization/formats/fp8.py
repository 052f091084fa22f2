"""FP8 as Qwen and DeepSeek publish it, with a scale for each block, or with one for each tensor."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from turnout.layers.quantization.common_schemes import ByteScheme
from turnout.layers.quantization.options import is_listed, read_block, read_names, supported
from turnout.layers.quantization.scheme import CheckpointFormat, Declaration, LayerName, Scheme

# Despite its name, the codes are multiplied by it.
_BLOCK_SCALE_NAME = "weight_scale_inv"


def _read_config(config: Mapping[str, Any]) -> Declaration:
    # GPTQModel's tensors have the same names and shapes, but its codes are divided by the scales.
    supported(config, "weight_scale_semantics", None)
    supported(config, "modules_to_convert", None, [])  # such as embeddings
    supported(config, "fmt", "e4m3", "float8_e4m3fn", None)
    supported(config, "scale_fmt", "float", None)
    is_static = supported(config, "activation_scheme", "dynamic", "static", None) == "static"
    ignored = read_names(config, "ignored_layers", "modules_to_not_convert")

    scheme = ByteScheme(
        weight_type="fp8", activation_type="fp8", block_rows=None, static_input=is_static
    )
    # transformers has its own names for a tensor's scales.
    renamed = replace(scheme, scale_name=_BLOCK_SCALE_NAME, input_scale_name="activation_scale")
    schemes = [scheme, renamed]
    if config.get("weight_block_size") is not None:
        rows, columns = read_block(config, "weight_block_size")
        schemes = [replace(renamed, block_rows=rows, group_size=columns)]

    def predict(layer: LayerName) -> Scheme | None:
        return None if layer.part == "head" or is_listed(layer, ignored) else schemes[0]

    return Declaration(schemes, predict)


FORMAT = CheckpointFormat(("fp8",), _read_config)
