"""compressed-tensors, which LLM Compressor writes: FP8, W8A8, W4A16 and NVFP4."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from turnout import validation
from turnout.layers.quantization import nibbles
from turnout.layers.quantization.common_schemes import (
    NVFP4_GROUP_SIZE,
    ByteScheme,
    Nvfp4Scheme,
    expect_unused_zero_points,
    require_no_zero_points,
)
from turnout.layers.quantization.options import (
    compile_pattern,
    matches,
    read_block,
    read_group_size,
    read_names,
    supported,
)
from turnout.layers.quantization.scheme import CheckpointFormat, Declaration, LayerName, Scheme
from turnout.layers.stored import Expected, StoredModule, expect, expect_floats
from turnout.ops.quantize.format import ActivationType
from turnout.ops.quantized_linear.format import QuantizedWeight

Config = Mapping[str, Any]

# A class or a name of an embedding, unless an expression has it in order to leave it out.
_EMBEDDING_TARGET = re.compile(r"^(?!.*\(\?!).*embed", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class PackedScheme(Scheme):
    """4-bit integers, packed along the inputs. Their zero points are packed along the outputs."""

    def tensors(self, outputs: int, inputs: int) -> dict[str, Expected]:
        groups = self.groups(inputs)
        scales = expect_floats((outputs, groups))
        zero_points = expect("I32", nibbles.num_words(outputs), groups)
        return {
            "weight_packed": expect("I32", outputs, nibbles.num_words(inputs)),
            "weight_scale": scales,
            "weight_shape": Expected(("I64", "I32"), ((2,),), required=False),
            "weight_zero_point": zero_points
            if self.zero_points
            else expect_unused_zero_points(scales),
        }

    def check(self, stored: StoredModule, outputs: int, inputs: int) -> None:
        shape = [outputs, inputs]
        if "weight_shape" in stored:
            for stated in stored.read("weight_shape").view(-1, 2).tolist():
                if stated != shape:
                    raise stored.error("weight_shape", f"is {stated}; the config implies {shape}")
        if not self.zero_points:
            require_no_zero_points(stored)

    def read(self, stored: StoredModule, rows: slice) -> QuantizedWeight:
        codes = nibbles.as_bytes(stored.read("weight_packed", rows))
        scales = stored.read("weight_scale", rows).mT
        if not self.zero_points:
            return QuantizedWeight(codes, scales)
        zero_points = nibbles.unpack(stored.read("weight_zero_point", nibbles.words_of(rows)).mT)
        return QuantizedWeight(codes, scales, zero_points[..., : codes.shape[-2]])


def _read_config(config: Config) -> Declaration:
    supported(config, "transform_config", None, {})
    # LLM Compressor used to note the share of zeros, also where it stored every weight.
    sparsity = validation.mapping("sparsity_config", config.get("sparsity_config"))
    if sparsity.get("format") != "dense":
        supported(config, "sparsity_config", None, {})
    ignored = _read_patterns(read_names(config, "ignore"))

    # A group that names layers comes before one that takes every Linear.
    named: list[tuple[list[re.Pattern[str]], Scheme]] = []
    general: list[Scheme] = []
    for name, value in validation.mapping("config_groups", config.get("config_groups")).items():
        group = validation.mapping(name, value)
        targets = read_names(group, "targets")
        if any(_EMBEDDING_TARGET.search(target) for target in targets):
            raise ValueError(
                f"{name} has the targets {targets}, but embeddings must not be quantized"
            )
        if group.get("weights") is None and all("attention" in each.lower() for each in targets):
            continue  # It has the scales of the queries.
        scheme = _read_group({**group, "format": group.get("format") or config.get("format")})
        named.append((_read_patterns(targets), scheme))
        if "Linear" in targets:
            general.append(scheme)
    if not named and not config.get("kv_cache_scheme"):
        raise ValueError("config_groups is empty")

    def predict(layer: LayerName) -> Scheme | None:
        if any(matches(layer, pattern) for pattern in ignored):
            return None
        for patterns, scheme in named:
            if any(matches(layer, pattern) for pattern in patterns):
                return scheme
        return general[0] if general else None

    return Declaration([scheme for _, scheme in named], predict)


def _read_patterns(names: Sequence[str]) -> list[re.Pattern[str]]:
    """Returns patterns for a list whose entries are whole names, or expressions after `re:`."""
    whole_names = "|".join(re.escape(name) for name in names if not name.startswith("re:"))
    expressions = [name.removeprefix("re:") for name in names if name.startswith("re:")]
    return [compile_pattern(pattern) for pattern in (f"({whole_names})$", *expressions)]


def _read_group(group: Config) -> Scheme:
    supported(group, "output_activations", None)
    weights = _read_arguments(group, "weights")
    activations = _read_arguments(group, "input_activations")
    supported(weights, "dynamic", False, None)
    supported(weights, "actorder", "weight", "static", False, None)
    is_float = supported(weights, "type", "int", "float") == "float"
    if supported(weights, "num_bits", 4, 8) == 8:
        supported(group, "format", "float-quantized", "int-quantized", "naive-quantized")
        return _read_8_bits(weights, activations, "fp8" if is_float else "int8")
    if is_float:
        supported(group, "format", "nvfp4-pack-quantized")
        return _read_nvfp4(weights, activations)

    supported(group, "format", "pack-quantized")
    supported(group, "input_activations", None)
    by_group = supported(weights, "strategy", "group", "channel") == "group"
    return PackedScheme(
        weight_type="int4",
        group_size=read_group_size(weights) if by_group else None,
        zero_points=supported(weights, "symmetric", True, False, None) is False,
    )


def _read_arguments(group: Config, key: str) -> Config:
    """Returns how a group quantizes its weights or its activations, with the library's defaults."""
    stated = validation.mapping(key, group.get(key))
    if not stated:
        return {}
    group_size = stated.get("group_size")
    strategy = "tensor" if group_size is None else "channel" if group_size == -1 else "group"
    defaults = dict(num_bits=8, type="int", strategy=strategy)
    return defaults | {name: value for name, value in stated.items() if value is not None}


def _read_8_bits(weights: Config, activations: Config, code_type: ActivationType) -> Scheme:
    supported(weights, "symmetric", True, None)
    strategy = supported(weights, "strategy", "tensor", "channel", "group", "block")
    block_rows = None if strategy == "tensor" else 1
    group_size = read_group_size(weights) if strategy == "group" else None
    if strategy == "block":
        block_rows, group_size = read_block(weights, "block_structure")
    if activations:
        _require_activations(activations, 8, "float" if code_type == "fp8" else "int")
    return ByteScheme(
        weight_type=code_type,
        group_size=group_size,
        block_rows=block_rows,
        activation_type=code_type if activations else None,
        static_input=bool(activations) and not activations.get("dynamic"),
    )


def _read_nvfp4(weights: Config, activations: Config) -> Scheme:
    supported(weights, "symmetric", True, None)
    supported(weights, "strategy", "tensor_group")
    supported(weights, "group_size", NVFP4_GROUP_SIZE)
    if activations:
        _require_activations(activations, 4, "float")
    return Nvfp4Scheme(
        codes_name="weight_packed",
        global_scale_name="weight_global_scale",
        divides=True,
        static_input=bool(activations),
        input_scale_name="input_global_scale",
    )


def _require_activations(activations: Config, num_bits: int, kind: str) -> None:
    """Refuses activations that are quantized to another type than the weights."""
    stated = {
        "input_activations.num_bits": activations["num_bits"],
        "input_activations.type": activations["type"],
    }
    for key, allowed in zip(stated, (num_bits, kind), strict=True):
        supported(stated, key, allowed)


FORMAT = CheckpointFormat(("compressed-tensors", "compressed_tensors"), _read_config)
