"""The formats in which Qwen and NVIDIA publish hybrid models, written without a library."""

import re
from pathlib import Path

import torch

from tests.support.quantized.layers import QuantizedLayers, Tensors, linear_weights
from tests.support.quantized.recorded import E2M1_MAGNITUDES, dequantize

_BLOCK = 128
_FP8 = torch.float8_e4m3fn
_GATES = (".in_proj_a", ".in_proj_b", ".mlp.gate", ".shared_expert_gate")


def published_fp8(source: Path) -> QuantizedLayers:
    """Quantizes the decoder's large layers, and lists the others in the config."""
    tensors = {}
    dequantized = {}
    kept = []
    for layer, weight in linear_weights(source).items():
        if layer.endswith(("lm_head", *_GATES)) or ".visual." in layer:
            kept.append(layer)
            continue
        codes, scales, dequantized[layer] = _quantize_blocks(weight.float())
        tensors[f"{layer}.weight"] = codes
        tensors[f"{layer}.weight_scale_inv"] = scales
    config = dict(
        quant_method="fp8",
        activation_scheme="dynamic",
        weight_block_size=[_BLOCK, _BLOCK],
        modules_to_not_convert=kept,
    )
    return QuantizedLayers(tensors, dequantized, dict(quantization_config=config))


def published_mixed_nvfp4(source: Path) -> QuantizedLayers:
    """Gives the MLPs and the head NVFP4 weights, and the mixers FP8, as NVIDIA's Qwen3.6 has."""
    tensors = {}
    dequantized = {}
    quantized_layers = {}
    for layer, weight in linear_weights(source).items():
        if layer.endswith(_GATES) or layer.startswith(("mtp.", "model.visual.")):
            continue
        if "_attn." in layer:
            own = _quantize_tensor(weight.float())
            quantized_layers[layer] = dict(quant_algo="FP8")
        else:
            own = _quantize_nvfp4(weight.float())
            module = re.sub(r"(?<=\.experts)\..*", "", layer)  # One entry has all the experts.
            quantized_layers[module] = dict(quant_algo="W4A16_NVFP4", group_size=16)
        tensors |= {f"{layer}.{name}": tensor for name, tensor in own.items()}
        dequantized[layer] = dequantize(own)
    config = dict(
        quant_method="modelopt",
        quant_algo="MIXED_PRECISION",
        quantized_layers=quantized_layers,
        ignore=["mtp*"],
    )
    return QuantizedLayers(tensors, dequantized, dict(quantization_config=config))


def _quantize_tensor(weight: torch.Tensor) -> Tensors:
    """Returns a layer's tensors in ModelOpt's FP8."""
    scale = weight.abs().max() / torch.finfo(_FP8).max
    return dict(weight=(weight / scale).to(_FP8), weight_scale=scale, input_scale=torch.tensor(1.0))


def _quantize_nvfp4(weight: torch.Tensor) -> Tensors:
    """Returns a layer's tensors in ModelOpt's NVFP4, with no scale for the activations."""
    groups = weight.unflatten(1, (-1, 16))
    exact_scales = groups.abs().amax(-1, keepdim=True) / E2M1_MAGNITUDES[-1]
    global_scale = exact_scales.max() / torch.finfo(_FP8).max
    scales = (exact_scales / global_scale).to(_FP8)
    values = (groups / (scales.float() * global_scale)).flatten(1)
    nearest = (values.abs()[..., None] - torch.tensor(E2M1_MAGNITUDES)).abs().argmin(-1)
    codes = (nearest + 8 * (values < 0)).to(torch.uint8)
    packed = codes[:, 0::2] | codes[:, 1::2] << 4
    return dict(weight=packed, weight_scale=scales.squeeze(-1), weight_scale_2=global_scale)


def _quantize_blocks(weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the codes, each block's scale, and the weight that these stand for."""
    outputs, inputs = weight.shape
    largest_code = torch.finfo(_FP8).max
    absmax = torch.nn.functional.max_pool2d(weight.abs()[None], _BLOCK, ceil_mode=True)[0]
    scales = (absmax / largest_code).bfloat16()
    repeated = scales.float().repeat_interleave(_BLOCK, 0).repeat_interleave(_BLOCK, 1)
    repeated = repeated[:outputs, :inputs]
    codes = (weight / repeated).clamp(-largest_code, largest_code).to(_FP8)
    return codes, scales, codes.float() * repeated
