"""A quantized checkpoint on disk, beside the same model with dequantized weights."""

from functools import cached_property
from pathlib import Path

from tests.support.oracle import Oracle
from tests.support.quantized.layers import QuantizedLayers, read_config, read_tensors, write_copy
from tests.support.tiny import write_json


class QuantizedCheckpoint:
    """Two copies of a tiny checkpoint: `folder` is quantized, and `dequantized` is in float32.

    The tensors of each quantized layer span two files.
    """

    def __init__(self, source: Path, layers: QuantizedLayers, parent: Path) -> None:
        self.layers = layers
        self.folder = parent / "quantized"
        self.dequantized = parent / "dequantized"
        weights = {f"{layer}.weight": weight for layer, weight in layers.dequantized.items()}
        originals = read_tensors(source)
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
