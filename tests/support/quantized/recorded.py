"""Layers that ModelOpt and auto-round quantized, as `record.py` saved them in `records/`.

Those libraries are too large to install for every run, and their dequantized weights too large to
keep. So the weights are dequantized here, and must have the hash of the library's own result.
"""

import hashlib
import json
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.quantized.layers import QuantizedLayers, Tensors

RECORDS = Path(__file__).with_name("records")

E2M1_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_AWQ_NIBBLE_OF_COLUMN = [0, 4, 1, 5, 2, 6, 3, 7]


def read_record(name: str) -> QuantizedLayers:
    """Returns the layers of a record."""
    record = json.loads((RECORDS / f"{name}.json").read_text())
    tensors = load_file(RECORDS / f"{name}.safetensors")
    dequantized = {}
    for layer, expected_hash in record["dequantized_sha256"].items():
        dequantized[layer] = dequantize(tensors_of(layer, tensors))
        assert weight_hash(dequantized[layer]) == expected_hash, f"{name}: {layer}"
    return QuantizedLayers(tensors, dequantized, record["config"], record["files"])


def tensors_of(layer: str, tensors: Tensors) -> Tensors:
    """Returns one layer's tensors, by their names within it."""
    prefix = f"{layer}."
    return {name.removeprefix(prefix): tensors[name] for name in tensors if name.startswith(prefix)}


def weight_hash(weight: torch.Tensor) -> str:
    """Returns a hash of a float32 weight's values."""
    values = weight + 0.0  # no negative zeros
    return hashlib.sha256(values.numpy().tobytes()).hexdigest()


def dequantize(tensors: Tensors) -> torch.Tensor:
    """Returns the float32 weight of one layer's tensors, in any of the recorded formats."""
    if "g_idx" in tensors:
        return _dequantize_gptq(tensors)
    if "qweight" in tensors:
        return _dequantize_awq(tensors)
    if "weight_scale_2" in tensors:
        return _dequantize_nvfp4(tensors)
    return tensors["weight"].float() * tensors["weight_scale"]


def _dequantize_gptq(tensors: Tensors) -> torch.Tensor:
    codes = _nibbles(tensors["qweight"].T).flatten(1)
    zero_points = _nibbles(tensors["qzeros"]).flatten(1) + 1
    groups = tensors["g_idx"]
    return (codes - zero_points[groups].T) * tensors["scales"][groups].T.float()


def _dequantize_awq(tensors: Tensors) -> torch.Tensor:
    codes = _nibbles(tensors["qweight"])[..., _AWQ_NIBBLE_OF_COLUMN].flatten(1)
    zero_points = _nibbles(tensors["qzeros"])[..., _AWQ_NIBBLE_OF_COLUMN].flatten(1)
    groups = torch.arange(len(codes)) // (len(codes) // len(zero_points))
    return ((codes - zero_points[groups]) * tensors["scales"][groups].float()).T


def _dequantize_nvfp4(tensors: Tensors) -> torch.Tensor:
    magnitudes = torch.tensor(E2M1_MAGNITUDES)
    values = torch.cat([magnitudes, -magnitudes])[_nibbles(tensors["weight"]).flatten(1)]
    scales = tensors["weight_scale"].float() * tensors["weight_scale_2"]
    return values * scales.repeat_interleave(16, dim=1)


def _nibbles(words: torch.Tensor) -> torch.Tensor:
    """Returns each integer's nibbles along a new last dimension, lowest first."""
    shifts = torch.arange(0, 8 * words.itemsize, 4)
    return (words[..., None].long() >> shifts) & 15
