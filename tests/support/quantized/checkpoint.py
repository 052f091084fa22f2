"""Writes quantized checkpoints, and gives transformers their dequantized weights."""

from functools import cached_property
from pathlib import Path

import pytest
import torch

from tests.support.oracle import Oracle
from tests.support.quantized.layers import (
    QuantizedLayers,
    copy_all_but_weights,
    read_config,
    read_tensors,
    write_copy,
)
from tests.support.tiny import write_json


class QuantizedCheckpoint:
    """Two copies of a tiny checkpoint: `folder` is quantized, and `dequantized` is in float32.

    The tensors of each quantized layer span two files.
    """

    def __init__(self, source: Path, layers: QuantizedLayers, parent: Path) -> None:
        self.layers = layers
        self.folder = parent / "quantized"
        self.dequantized = parent / "dequantized"
        originals = read_tensors(source)
        # A stack of experts is a tensor by itself, and no module.
        weights = {
            layer if layer in originals else f"{layer}.weight": weight
            for layer, weight in layers.dequantized.items()
        }
        others = {name: tensor for name, tensor in originals.items() if name not in weights}

        write_copy(source, others | layers.tensors, self.folder)
        write_json(self.folder / "config.json", read_config(source) | layers.config)
        for name, content in layers.files.items():
            write_json(self.folder / name, content)

        biases = {name: tensor for name, tensor in layers.tensors.items() if name in others}
        write_copy(source, others | biases | weights, self.dequantized)

    @cached_property
    def oracle(self) -> Oracle:
        """transformers in float32, on the dequantized weights."""
        return Oracle(self.dequantized)


def save_with_compressed_tensors(source, folder, presets, ignore=("lm_head",), **options):
    """Quantizes and saves a model in transformers, as llm-compressor does. Returns its oracle."""
    library = pytest.importorskip("tests.support.quantized.compressed")
    model = Oracle(source, torch.bfloat16).model
    compressor = library.compress_model(model, presets, ignore, group_size=32, **options)
    copy_all_but_weights(source, folder)
    model.save_pretrained(folder)
    compressor.update_config(folder)

    oracle = Oracle(source)
    for layer, weight in library.dequantized_weights(model).items():
        oracle.model.get_submodule(layer).weight.data = weight
    return oracle
