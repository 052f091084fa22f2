"""Quantizes and dequantizes layers with the compressed-tensors library."""

import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationArgs,
    QuantizationConfig,
    QuantizationScheme,
    apply_quantization_config,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from torch import nn

from tests.support.quantized.layers import QuantizedLayers, Tensors, read_config

_INPUT_RANGE = 8.0  # stands in for a calibration's result


def compress_weights(
    weights: Tensors, presets: Mapping[str, str], ignore: Sequence[str], group_size: int
) -> QuantizedLayers:
    """Quantizes linear layers, given their weights by name.

    The library gets a model that has only these layers, under the checkpoint's own names.
    """
    model = nn.Module()
    for name, weight in weights.items():
        *path, last = name.split(".")
        parent = model
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, nn.Module())
            parent = parent.get_submodule(part)
        layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
        layer.weight = nn.Parameter(weight.clone())
        parent.add_module(last, layer)

    compressor = compress_model(model, presets, ignore, group_size)
    with tempfile.TemporaryDirectory() as scratch:
        compressor.update_config(scratch)
        config = read_config(Path(scratch))
    tensors = {}
    for name, layer in _quantized_layers(model).items():
        tensors |= layer.state_dict(prefix=f"{name}.")
    return QuantizedLayers(tensors, dequantized_weights(model), config)


@torch.no_grad()
def compress_model(
    model: nn.Module,
    presets: Mapping[str, str],
    ignore: Sequence[str],
    group_size: int,
    **options: Any,
) -> ModelCompressor:
    """Quantizes a model in place, and returns the compressor that writes its config.

    `presets` has the name of one of the library's schemes for each target. `group_size` applies to
    integer groups. `options` are fields of the library's config.
    """
    groups = {
        f"group_{index}": _scheme(preset, target, group_size)
        for index, (target, preset) in enumerate(presets.items())
    }
    config = QuantizationConfig(config_groups=groups, ignore=list(ignore), **options)
    apply_quantization_config(model, config)
    for layer in _quantized_layers(model).values():
        _set_weight_scales(layer)
        _set_input_scales(layer)
    _set_kv_scales(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    return compressor


def dequantized_weights(model: nn.Module) -> Tensors:
    """Returns the float32 weight of each of a compressed model's quantized layers."""
    return {name: _dequantize(layer) for name, layer in _quantized_layers(model).items()}


def _quantized_layers(model: nn.Module) -> dict[str, nn.Module]:
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}


def _scheme(preset: str, target: str, group_size: int) -> QuantizationScheme:
    scheme = preset_name_to_scheme(preset, [target])
    if scheme.weights.strategy == "group":
        scheme.weights.group_size = group_size
    return scheme


def _set_weight_scales(layer: nn.Module) -> None:
    args = layer.quantization_scheme.weights
    minima, maxima = _ranges(layer.weight, args)
    global_scale = None
    if hasattr(layer, "weight_global_scale"):
        global_scale = generate_gparam(minima.min().float(), maxima.max().float())
        layer.weight_global_scale.copy_(global_scale)
    scales, zero_points = calculate_qparams(minima, maxima, args, global_scale)
    layer.weight_scale.copy_(scales.reshape_as(layer.weight_scale))
    layer.weight_zero_point.copy_(zero_points.reshape_as(layer.weight_scale))


def _ranges(weight: torch.Tensor, args: QuantizationArgs) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the minimum and the maximum of the weights that share each scale."""
    if args.strategy == "tensor":
        block = weight.shape
    else:
        block = args.block_structure or (1, args.group_size or weight.shape[1])

    def maxima(values: torch.Tensor) -> torch.Tensor:
        return nn.functional.max_pool2d(values[None], block, ceil_mode=True)[0]

    return -maxima(-weight), maxima(weight)


def _set_input_scales(layer: nn.Module) -> None:
    args = layer.quantization_scheme.input_activations
    maximum = torch.tensor([_INPUT_RANGE])
    if hasattr(layer, "input_scale"):
        scale, _ = calculate_qparams(-maximum, maximum, args)
        layer.input_scale.copy_(scale)
    if hasattr(layer, "input_global_scale"):
        layer.input_global_scale.copy_(generate_gparam(-maximum, maximum))


def _set_kv_scales(model: nn.Module) -> None:
    """Gives the keys, the values and each head scales that differ, and not by a power of two."""
    rng = torch.Generator().manual_seed(0)
    for name, scales in model.named_parameters():
        if name.endswith((".k_scale", ".v_scale")):
            scales.uniform_(0.02, 0.04, generator=rng)


def _dequantize(layer: nn.Module) -> torch.Tensor:
    scheme = layer.quantization_scheme
    tensors = layer.state_dict()
    tensors["weight_scale"] = tensors["weight_scale"].float()  # the library computes in its dtype
    if scheme.format != "nvfp4-pack-quantized":
        compressor = BaseCompressor.get_value_from_registry(scheme.format.value)
        return compressor.decompress(tensors, scheme)["weight"]
    # This format's `decompress` would round to bfloat16, so its two steps are taken here.
    values = unpack_fp4_from_uint8(
        tensors["weight_packed"], layer.out_features, layer.in_features, torch.float32
    )
    global_scale = tensors["weight_global_scale"]
    return dequantize(
        values, tensors["weight_scale"], args=scheme.weights, global_scale=global_scale
    )
