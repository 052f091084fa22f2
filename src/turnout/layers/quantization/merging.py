"""Finds the one format that holds a rank's shards of several layers exactly."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch

from turnout.layers.quantization.scheme import Scheme
from turnout.layers.sharding import Shard
from turnout.ops.quantize.format import ActivationType
from turnout.ops.quantized_linear.format import CODES_PER_BYTE, WeightType
from turnout.ops.w8a8_linear.op import BLOCK_ROWS


class MergedFormat(NamedTuple):
    """The format of a merged and sharded weight. It is the same on every rank."""

    weight_type: WeightType
    group_size: int | None
    scale_dtype: torch.dtype
    zero_points: bool
    activation_type: ActivationType | None
    block_scales: bool  # as in `W8A8LinearSpec`


def merge_formats(
    schemes: Mapping[str, Scheme], output_shards: Mapping[str, Shard], *input_shards: Shard
) -> MergedFormat:
    """Returns the format for layers whose codes are of one type. Both mappings are by layer.

    Merged layers have one input. The projections of experts have one format, but two inputs.
    """
    name, first = next(iter(schemes.items()))
    codes_per_byte = CODES_PER_BYTE[first.weight_type]
    input_unit = math.gcd(*(shard.unit for shard in input_shards))
    if math.gcd(input_unit, *(shard.full_size for shard in input_shards)) % codes_per_byte:
        raise ValueError(f"{name} has 4-bit weights, which need an even number of inputs on a rank")

    # Where groups differ, or a shard starts inside one, scales are repeated for smaller groups.
    group_sizes = [scheme.group_size for scheme in schemes.values() if scheme.group_size]
    group_size = math.gcd(*group_sizes, input_unit) if group_sizes else None
    most_inputs = max(shard.padded_size for shard in input_shards)
    if group_size and group_size >= most_inputs and first.weight_type != "fp4":
        group_size = None

    scale_dtypes = {scheme.scale_dtype for scheme in schemes.values()}
    keeps_dtype = group_size and len(scale_dtypes) == 1 and len(group_sizes) == len(schemes)
    activation_types = {scheme.activation_type for scheme in schemes.values()}
    block_scales = all(_has_whole_blocks(schemes[name], output_shards[name]) for name in schemes)
    return MergedFormat(
        weight_type=first.weight_type,
        group_size=group_size,
        scale_dtype=first.scale_dtype if keeps_dtype else torch.float32,
        zero_points=any(scheme.zero_points for scheme in schemes.values()),
        activation_type=first.activation_type if len(activation_types) == 1 else None,
        block_scales=block_scales and group_size is not None,
    )


def _has_whole_blocks(scheme: Scheme, shard: Shard) -> bool:
    """Returns whether every rank's shard consists of runs of BLOCK_ROWS with the same scales."""
    sizes = [scheme.block_rows or 0]
    for run in shard.runs:
        sizes += [run.full_size, run.unit, run.padded_size]
    return all(size % BLOCK_ROWS == 0 for size in sizes)
