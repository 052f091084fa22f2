"""The quantized layers that a library makes, and the tensors that it makes them from."""

import json
import shutil
from dataclasses import dataclass, field
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.tiny import write_sharded_weights
from tests.support.tiny_towers import Json

Tensors = dict[str, torch.Tensor]

# The parts of a merged layer get different magnitudes, and so different scales.
_GAINS = dict(q_proj=0.75, k_proj=1.2, q=0.75, k=1.2, gate_proj=1.2, up_proj=0.7)


@dataclass
class QuantizedLayers:
    """What quantization changes in a checkpoint."""

    tensors: Tensors  # by full name; they take the place of the layers' 16-bit weights
    dequantized: Tensors  # each layer's weight in float32, by the layer's name
    config: Json  # the changes to config.json
    files: dict[str, Json] = field(default_factory=dict)  # other JSON files, by name


def read_tensors(folder: Path) -> Tensors:
    """Returns all of a checkpoint's tensors, in order of name."""
    tensors = {}
    for file in folder.glob("*.safetensors"):
        tensors |= load_file(file)
    return dict(sorted(tensors.items()))


def read_config(folder: Path) -> Json:
    return json.loads((folder / "config.json").read_text())


def linear_weights(folder: Path) -> Tensors:
    """Returns a weight to quantize for each of a tiny checkpoint's linear layers.

    The checkpoint's own weights are uniformly distributed, which would give every block the same
    scale and zero point. These have tails, so that reading the wrong one shows.
    """
    rng = torch.Generator().manual_seed(0)
    weights = {}
    for name, weight in read_tensors(folder).items():
        layer = name.removesuffix(".weight")
        is_table = layer.endswith(("embed_tokens", "pos_embed", "audio_bos_eos_token"))
        if weight.ndim != 2 or layer == name or is_table:
            continue
        noise = torch.randint(-64, 65, (4, *weight.shape), generator=rng).sum(0) / 256
        gain = _GAINS.get(layer.rpartition(".")[2], 1.0)
        weights[layer] = (weight * (1 + noise) * gain).to(weight.dtype)
    return weights


def copy_all_but_weights(source: Path, folder: Path) -> None:
    weight_files = shutil.ignore_patterns("model*.safetensors*")
    shutil.copytree(source, folder, ignore=weight_files, dirs_exist_ok=True)


def write_copy(source: Path, tensors: Tensors, folder: Path) -> None:
    """Writes a copy of a checkpoint that has other tensors."""
    copy_all_but_weights(source, folder)
    in_order = {name: tensors[name].contiguous() for name in sorted(tensors)}
    write_sharded_weights(in_order, folder)
