"""GPTQ: 4-bit integers in groups, packed along the inputs."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from turnout import validation
from turnout.layers.quantization import nibbles
from turnout.layers.quantization.options import (
    compile_pattern,
    matches,
    read_group_size,
    refuse_gptqmodel_extensions,
    supported,
)
from turnout.layers.quantization.scheme import CheckpointFormat, Declaration, LayerName, Scheme
from turnout.layers.stored import Expected, StoredModule, expect, expect_floats
from turnout.ops.quantized_linear.format import INT4_ZERO, QuantizedWeight

_ONE_IN_EACH_NIBBLE = 0x11111111


@dataclass(frozen=True, kw_only=True)
class GptqScheme(Scheme):
    """The weight is `(qweight - qzeros - zero_offset) * scales`, all with the outputs last."""

    zero_offset: int  # 1, or 0 in gptq_v2

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups = self.groups(inputs)
        return {
            "qweight": expect("I32", nibbles.num_words(inputs), outputs),
            "qzeros": expect("I32", groups, nibbles.num_words(outputs)),
            "scales": expect_floats((groups, outputs)),
            "g_idx": Expected(("I32", "I64"), ((inputs,),), required=False),
        }

    def read(self, stored: StoredModule, rows: slice) -> QuantizedWeight:
        codes = nibbles.as_bytes(stored.read("qweight", (slice(None), rows)).mT)
        scales = stored.read("scales", (slice(None), rows))
        words = stored.read("qzeros", (slice(None), nibbles.words_of(rows)))
        num_rows = codes.shape[-2]
        # Qwen3.5's symmetric checkpoints have no offset, although their configs do not say so.
        if not self.zero_points and (nibbles.unpack(words)[..., :num_rows] == INT4_ZERO).all():
            return QuantizedWeight(codes, scales)

        # The offset was subtracted from whole words, so a zero point of 0 borrowed from the next.
        zero_points = nibbles.unpack(words + self.zero_offset * _ONE_IN_EACH_NIBBLE)[..., :num_rows]
        if self.zero_points:
            return QuantizedWeight(codes, scales, zero_points)
        nibbles.require_symmetric(stored, "qzeros", zero_points)
        return QuantizedWeight(codes, scales)

    def check(self, stored: StoredModule, outputs: int, inputs: int) -> None:
        if "g_idx" not in stored:
            return
        groups = stored.read("g_idx")
        ordered = torch.arange(inputs, device=groups.device) // (self.group_size or inputs)
        if (groups != ordered).any():
            raise stored.error("g_idx", "reorders the groups; the config implies no desc_act")


def _read_scheme(config: Mapping[str, Any]) -> Scheme:
    supported(config, "bits", 4)
    supported(config, "is_marlin_format", False, None)
    refuse_gptqmodel_extensions(config)
    versions = [
        supported(config, key, "gptq", "gptq_v2", None) for key in ("checkpoint_format", "format")
    ]
    group_size = read_group_size(config)
    # The order of the inputs changes nothing on disk with one group, or with static ones.
    meta = validation.mapping("meta", config.get("meta"))
    has_static_groups = config.get("static_groups") or meta.get("static_groups")
    if group_size and not has_static_groups:
        supported(config, "desc_act", False, None)
    return GptqScheme(
        weight_type="int4",
        group_size=group_size,
        zero_points=supported(config, "sym", True, False, None) is False,
        zero_offset=0 if "gptq_v2" in versions else 1,
        scale_name="scales",
    )


def _read_config(config: Mapping[str, Any]) -> Declaration:
    default = _read_scheme(config)
    # The first pattern that matches a layer leaves it in 16 bits, or changes some of its settings.
    rules: dict[re.Pattern[str], Scheme | None] = {}
    for key, changes in validation.mapping("dynamic", config.get("dynamic")).items():
        if key.startswith("-:"):
            rules[compile_pattern(key.removeprefix("-:"))] = None
        else:
            changed = {**config, **validation.mapping(key, changes)}
            rules[compile_pattern(key.removeprefix("+:"))] = _read_scheme(changed)
    parts = ("decoder", "head") if config.get("lm_head") else ("decoder",)

    def predict(layer: LayerName) -> Scheme | None:
        if layer.part not in parts:
            return None
        return next((rules[pattern] for pattern in rules if matches(layer, pattern)), default)

    return Declaration([default, *filter(None, rules.values())], predict)


FORMAT = CheckpointFormat(("gptq", "gptq_marlin", "auto_gptq"), _read_config)
