"""Quantized experts that need no library, so that their tests run on any machine."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch.nn.functional import pad

from tests.support.quantized.formats import FP8_BY_GROUP, RECORDED, Recipe
from tests.support.quantized.layers import QuantizedLayers, read_config, read_tensors
from tests.support.quantized.recorded import dequantize, read_record, tensors_of

BLOCK = 128
_ROUTERS = (".gate.weight", ".shared_expert_gate.weight")
_MLP = "model.layers.0.mlp"
# The sizes of each record's layers.
_RECORD_SIZES = dict(
    awq=(128, 128),
    gptq=(128, 160),
    gptq_asymmetric=(64, 96),
    modelopt_fp8=(128, 100),
    modelopt_nvfp4=(128, 144),
)


def block_fp8(source: Path) -> QuantizedLayers:
    """Quantizes a decoder's projections as Qwen does, with its experts in the layout they have."""
    rng = torch.Generator().manual_seed(0)
    tensors = {}
    dequantized = {}
    for name, weight in read_tensors(source).items():
        if ".layers." not in name or weight.ndim < 2 or name.endswith(_ROUTERS):
            continue
        *_, rows, columns = weight.shape
        padded = pad(weight.float(), (0, -columns % BLOCK, 0, -rows % BLOCK))
        blocks = padded.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, BLOCK))
        # Uniform weights would give every block the same scale, which would hide a wrong index.
        scales = blocks.abs().amax((-3, -1), keepdim=True) / 448
        scales *= 1 + 3 * torch.rand(scales.shape, generator=rng)
        codes = (blocks / scales).to(torch.float8_e4m3fn)

        tensors[name] = codes.view(padded.shape)[..., :rows, :columns]
        tensors[f"{name}_scale_inv"] = scales.squeeze((-3, -1))
        values = (codes.float() * scales).view(padded.shape)[..., :rows, :columns]
        dequantized[name.removesuffix(".weight")] = values
    config = dict(
        quant_method="fp8", fmt="e4m3", activation_scheme="dynamic", weight_block_size=[BLOCK] * 2
    )
    return QuantizedLayers(tensors, dequantized, dict(quantization_config=config))


def block_fp8_recipe(family: str, **sizes: object) -> Recipe:
    """Returns the recipe of a family's tiny checkpoint in block FP8."""
    return Recipe(family, sizes, block_fp8, FP8_BY_GROUP)


def _experts_from_record(name: str, source: Path) -> QuantizedLayers:
    """Returns a record's layers, with its MLP turned into experts whose tensors all differ."""
    record = read_record(name)
    # Some records are of Qwen2, whose attention has biases.
    tensors = {
        key: tensor
        for key, tensor in record.tensors.items()
        if _MLP not in key and not key.endswith(".bias")
    }
    dequantized = {key: weight for key, weight in record.dequantized.items() if _MLP not in key}
    for expert in range(read_config(source)["num_experts"]):
        for projection in ("gate_proj", "up_proj", "down_proj"):
            original = tensors_of(f"{_MLP}.{projection}", record.tensors)
            own = {key: _varied(key, tensor, expert) for key, tensor in original.items()}
            layer = f"{_MLP}.experts.{expert}.{projection}"
            tensors |= {f"{layer}.{key}": tensor for key, tensor in own.items()}
            dequantized[layer] = dequantize(own)
    return replace(record, tensors=tensors, dequantized=dequantized)


def _varied(name: str, tensor: torch.Tensor, expert: int) -> torch.Tensor:
    """Returns one of a recorded layer's tensors, made different for each expert."""
    if tensor.ndim == 0:
        return tensor * (1 + expert / 8)
    if name in ("g_idx", "bias"):
        return tensor.clone()
    is_fp8 = tensor.dtype == torch.float8_e4m3fn
    bits = tensor.view(torch.uint8) if is_fp8 else tensor
    return bits.roll(expert, dims=-1).view(tensor.dtype)


def _recorded_recipe(name: str) -> Recipe:
    hidden_size, inner_size = _RECORD_SIZES[name]
    sizes = RECORDED | dict(
        hidden_size=hidden_size, moe_intermediate_size=inner_size, head_dim=hidden_size // 2
    )
    return Recipe("qwen3_moe", sizes, partial(_experts_from_record, name))


RECORDED_EXPERTS = {name: _recorded_recipe(name) for name in _RECORD_SIZES}
