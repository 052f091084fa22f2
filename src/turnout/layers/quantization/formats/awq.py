"""AWQ: 4-bit integers in groups, packed along the outputs in a shuffled order."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from turnout.layers.quantization import nibbles
from turnout.layers.quantization.options import (
    is_listed,
    read_group_size,
    read_names,
    refuse_gptqmodel_extensions,
    supported,
)
from turnout.layers.quantization.scheme import CheckpointFormat, Declaration, LayerName, Scheme
from turnout.layers.stored import Expected, StoredModule, expect, expect_floats
from turnout.ops.quantized_linear.format import QuantizedWeight

_OLD_KEYS = {"w_bit": "bits", "q_group_size": "group_size"}


@dataclass(frozen=True, kw_only=True)
class AwqScheme(Scheme):
    """The weight is `(qweight - qzeros) * scales`, and all three have the outputs last."""

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups = self.groups(inputs)
        words = nibbles.num_words(outputs)
        return {
            "qweight": expect("I32", inputs, words),
            "qzeros": expect("I32", groups, words),
            "scales": expect_floats((groups, outputs)),
        }

    def read(self, stored: StoredModule, rows: slice) -> QuantizedWeight:
        codes = nibbles.pack(_read_nibbles(stored, "qweight", rows).mT)
        scales = stored.read("scales", (slice(None), rows))
        zero_points = _read_nibbles(stored, "qzeros", rows)
        if self.zero_points:
            return QuantizedWeight(codes, scales, zero_points)
        nibbles.require_symmetric(stored, "qzeros", zero_points)
        return QuantizedWeight(codes, scales)


def _read_nibbles(stored: StoredModule, name: str, outputs: slice) -> torch.Tensor:
    """Returns some outputs' values in order. A word has its four even outputs, and then the odd."""
    shuffled = nibbles.unpack(stored.read(name, (slice(None), nibbles.words_of(outputs))))
    ordered: torch.Tensor = shuffled.unflatten(-1, (-1, 2, 4)).mT.flatten(-3)
    return ordered[..., : outputs.stop - outputs.start]


def _read_config(stored_config: Mapping[str, Any]) -> Declaration:
    config = {_OLD_KEYS.get(key, key): value for key, value in stored_config.items()}
    supported(config, "bits", 4)
    for key in ("version", "format", "checkpoint_format"):
        supported(config, key, "gemm", None)
    refuse_gptqmodel_extensions(config)
    if config.get("backend") == "llm-awq":
        raise ValueError("backend is llm-awq, which packs its weights otherwise than AutoAWQ")
    scheme = AwqScheme(
        weight_type="int4",
        group_size=read_group_size(config),
        zero_points=supported(config, "zero_point", True, False, None) is not False,
        scale_name="scales",
    )
    ignored = read_names(config, "modules_to_not_convert")

    def predict(layer: LayerName) -> Scheme | None:
        return scheme if layer.part == "decoder" and not is_listed(layer, ignored) else None

    return Declaration([scheme], predict)


FORMAT = CheckpointFormat(("awq", "awq_marlin", "auto_awq"), _read_config)
