"""Block FP8 as Qwen publishes its hybrid models. No library is needed to write it."""

from pathlib import Path

import torch

from tests.support.quantized.layers import QuantizedLayers, linear_weights

_BLOCK = 128
_FP8 = torch.float8_e4m3fn
_KEPT_IN_16_BITS = ("lm_head", ".in_proj_a", ".in_proj_b", ".mlp.gate", ".shared_expert_gate")


def published_fp8(source: Path) -> QuantizedLayers:
    """Quantizes the decoder's large layers, and lists the others in the config."""
    tensors = {}
    dequantized = {}
    kept = []
    for layer, weight in linear_weights(source).items():
        if layer.endswith(_KEPT_IN_16_BITS) or ".visual." in layer:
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
