"""The matrix product inside a linear layer. It owns the layer's weight, in that weight's format."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch

from turnout.dispatch.kernel import ANY_COUNT
from turnout.dispatch.op import Function, Op
from turnout.layers.builder import Builder, Repackable
from turnout.layers.quantization.merging import merge_formats
from turnout.layers.quantization.param import QuantizedParam
from turnout.layers.quantization.scheme import Scheme
from turnout.layers.sharding import Dimension, Shard
from turnout.ops.linear.op import LINEAR, LinearSpec, add_fusions
from turnout.ops.quantize.format import (
    FP8_GROUP_SIZE,
    FP8_GROUPS,
    GROUP_SIZES,
    ActivationFormat,
    Activations,
)
from turnout.ops.quantize.op import QUANTIZE, QuantizeSpec
from turnout.ops.quantized_linear.format import QuantizedWeight
from turnout.ops.quantized_linear.op import QUANTIZED_LINEAR, QuantizedLinearSpec, empty_weight
from turnout.ops.w8a8_linear.op import W8A8_LINEAR, W8A8_TOKENS, WEIGHT_ONLY_TOKENS, W8A8LinearSpec


@dataclass(frozen=True, kw_only=True)
class ProductConfig:
    """What a linear layer asks of its product, whatever the weight's format."""

    # For each of the checkpoint's layers that are merged. Their outputs lie side by side.
    output_shards: Mapping[str, Shard]
    # It has several dimensions where the checkpoint stores a convolution's weight.
    input_shape: Sequence[Dimension]
    bias: bool = False
    activation: str | None = None
    residual: bool = False  # Calls will pass one.
    # These three apply only to a product that has an `input_format`, at the counts in W8A8_TOKENS.
    quantized_input: bool = False  # The op before quantizes the activations.
    input_group_size: int | None = None  # It does so in these groups, even if the weight has none.
    output_format: ActivationFormat | None = None  # The result is quantized for the next layer.
    # These go to `Builder.op`.
    role: str
    in_decode_graph: bool = False
    per_sequence: bool = False

    @property
    def row_counts(self) -> list[int]:
        """The outputs of each merged layer on this rank."""
        return [shard.local_size for shard in self.output_shards.values()]

    def kernel(
        self, builder: Builder, op: Op[Any], spec: Any, tokens: range = ANY_COUNT
    ) -> Function:
        """Records the layer's use of an op, and returns its kernel."""
        return builder.op(op, spec, self.role, self.in_decode_graph, self.per_sequence, tokens)


class Product(Protocol):
    """Computes `activation(x @ weight.T + bias) + residual`."""

    # What x is quantized to at the counts in W8A8_TOKENS, or None if it is never quantized.
    input_format: ActivationFormat | None

    @property
    def weight(self) -> Any: ...

    def __call__(self, x: Any, bias: torch.Tensor | None, residual: torch.Tensor | None) -> Any: ...


def build_product(builder: Builder, config: ProductConfig) -> Product:
    """Allocates a linear layer's weight in the format of its parts, and returns its product."""
    if len(config.input_shape) > 1:  # No format quantizes convolutions.
        return DenseProduct(builder, config)
    input_shard = Shard.of(config.input_shape[0])
    schemes = _find_schemes(builder, config.output_shards, input_shard)
    if not schemes:
        return DenseProduct(builder, config)
    if not _can_merge(schemes, config.output_shards):
        return SeparateProducts(builder, config)
    return _build_quantized(builder, config, schemes, input_shard)


def find_input_format(
    builder: Builder, output_shards: Mapping[str, Shard], input_shard: Shard
) -> ActivationFormat | None:
    """Returns the `input_format` that a linear layer's weight implies, without building it."""
    schemes = _find_schemes(builder, output_shards, input_shard)
    if not _can_merge(schemes, output_shards):
        return None
    merged = merge_formats(schemes, output_shards, input_shard)
    code_type = merged.activation_type
    if code_type is None or code_type not in builder.activation_types:
        return None
    if merged.group_size not in GROUP_SIZES:
        return None
    return ActivationFormat(code_type, merged.group_size)


def find_tiled_input_format(
    builder: Builder, name: str, input_shard: Shard, output_size: int
) -> ActivationFormat | None:
    """Returns what an op that works in tiles should quantize to, for the linear layer `name`.

    A tile cannot find the scale of a whole token, so FP8 gets groups where the product takes them.
    """
    input_format = find_input_format(builder, {name: Shard.of(output_size)}, input_shard)
    has_whole_groups = input_shard.padded_size % FP8_GROUP_SIZE == 0
    if input_format == ActivationFormat("fp8") and builder.takes_fp8_groups and has_whole_groups:
        return FP8_GROUPS
    return input_format


def have_one_format(
    builder: Builder, output_shards: Mapping[str, Shard], input_shard: Shard
) -> bool:
    """Returns whether some layers are all quantized in the same way, or none of them is."""
    schemes = _find_schemes(builder, output_shards, input_shard)
    first, *others = [schemes.get(name) for name in output_shards]
    return all(other == first for other in others)


def _find_schemes(
    builder: Builder, output_shards: Mapping[str, Shard], input_shard: Shard
) -> dict[str, Scheme]:
    """Returns the schemes of those merged layers that are quantized, by name."""
    schemes = {}
    for name, shard in output_shards.items():
        scheme = builder.scheme_for(name, shard.stored_size, input_shard.stored_size)
        if scheme:
            schemes[name] = scheme
    return schemes


def _can_merge(schemes: Mapping[str, Scheme], output_shards: Mapping[str, Shard]) -> bool:
    """Returns whether all the merged layers are quantized, with codes of one type."""
    weight_types = {scheme.weight_type for scheme in schemes.values()}
    return len(schemes) == len(output_shards) and len(weight_types) == 1


def _build_quantized(
    builder: Builder, config: ProductConfig, schemes: Mapping[str, Scheme], input_shard: Shard
) -> Product:
    merged = merge_formats(schemes, config.output_shards, input_shard)
    common: dict[str, Any] = dict(
        dtype=builder.dtype,
        outputs=sum(config.row_counts),
        inputs=input_shard.padded_size,
        weight_type=merged.weight_type,
        group_size=merged.group_size,
        scale_dtype=merged.scale_dtype,
        bias=config.bias,
        activation=config.activation,
        residual=config.residual,
    )
    # The LM head has few rows, and needs its precision.
    if not config.per_sequence and find_input_format(builder, config.output_shards, input_shard):
        w8a8_spec = W8A8LinearSpec(
            **common,
            input_group_size=None if merged.group_size else config.input_group_size,
            block_scales=merged.block_scales,
            output_format=config.output_format,
        )
        few_tokens = WeightOnlyProduct(builder, config, schemes, w8a8_spec.weight_only)
        return W8A8Product(builder, config, w8a8_spec, few_tokens)
    spec = QuantizedLinearSpec(**common, zero_points=merged.zero_points)
    return WeightOnlyProduct(builder, config, schemes, spec)


class DenseProduct:
    """The product with a weight of 16 or 32 bits."""

    input_format: ActivationFormat | None = None

    def __init__(self, builder: Builder, config: ProductConfig) -> None:
        shapes = {
            f"{name}.weight": (shard, *config.input_shape)
            for name, shard in config.output_shards.items()
        }
        self.weight = builder.stacked_weight(shapes, builder.weight_dtype).flatten(1)
        output_size, input_size = self.weight.shape
        spec = LinearSpec(
            dtype=builder.dtype,
            outputs=output_size,
            inputs=input_size,
            weight_dtype=builder.weight_dtype,
            bias=config.bias,
            activation=config.activation,
            residual=config.residual,
        )
        self.kernel = config.kernel(builder, LINEAR, spec)

    def __call__(
        self, x: torch.Tensor, bias: torch.Tensor | None, residual: torch.Tensor | None
    ) -> Any:
        return self.kernel(x, self.weight, bias, residual)


class WeightOnlyProduct:
    """The product of a quantized weight with activations that are not quantized."""

    input_format: ActivationFormat | None = None

    def __init__(
        self,
        builder: Builder,
        config: ProductConfig,
        schemes: Mapping[str, Scheme],
        spec: QuantizedLinearSpec,
    ) -> None:
        tokens = WEIGHT_ONLY_TOKENS if spec.shared_weight else ANY_COUNT
        self.kernel = config.kernel(builder, QUANTIZED_LINEAR, spec, tokens)

        weight = empty_weight(spec, builder.device)
        input_shard = Shard.of(config.input_shape[0])
        params = {}
        first_row = 0
        for name, shard in config.output_shards.items():
            destination = weight.rows(slice(first_row, first_row + shard.local_size))
            params[f"{name}.weight"] = QuantizedParam(
                name, schemes[name], shard, input_shard, destination, spec.group_size
            )
            first_row += shard.local_size
        builder.params.update(params)

        # After loading, the entry may be replaced with one in the kernel's own layout.
        self._name = " and ".join(schemes)
        self._weights = {self._name: weight}
        builder.repackable.append(Repackable(QUANTIZED_LINEAR, spec, self._weights, tuple(params)))

    @property
    def weight(self) -> QuantizedWeight:
        return self._weights[self._name]

    def __call__(
        self, x: torch.Tensor, bias: torch.Tensor | None, residual: torch.Tensor | None
    ) -> Any:
        return self.kernel(x, self._weights[self._name], bias, residual)


class W8A8Product:
    """The product of an 8-bit weight with activations, which in a large batch have 8 bits too."""

    def __init__(
        self,
        builder: Builder,
        config: ProductConfig,
        spec: W8A8LinearSpec,
        few_tokens: WeightOnlyProduct,
    ) -> None:
        self.input_format: ActivationFormat | None = spec.input_format
        self.few_tokens = few_tokens
        self.weight = few_tokens.weight  # which no layout replaces, because both ops read it
        if not config.quantized_input:
            quantize_spec = QuantizeSpec(
                dtype=spec.dtype, size=spec.inputs, output_format=spec.input_format
            )
            self.quantize = config.kernel(builder, QUANTIZE, quantize_spec, W8A8_TOKENS)
        self.kernel = config.kernel(builder, W8A8_LINEAR, spec, W8A8_TOKENS)

    def __call__(
        self, x: Activations, bias: torch.Tensor | None, residual: torch.Tensor | None
    ) -> Any:
        if isinstance(x, torch.Tensor):
            if x.shape[0] not in W8A8_TOKENS:
                return self.few_tokens(x, bias, residual)
            x = self.quantize(x)
        return self.kernel(*x, self.weight, bias, residual)


class SeparateProducts:
    """A product for each of the merged layers, because their codes are of different types."""

    input_format: ActivationFormat | None = None

    def __init__(self, builder: Builder, config: ProductConfig) -> None:
        plain = replace(
            config,
            bias=False,
            activation=None,
            residual=False,
            quantized_input=False,
            output_format=None,
        )
        self.parts = [
            build_product(builder, replace(plain, output_shards={name: shard}))
            for name, shard in config.output_shards.items()
        ]
        fusions = LinearSpec(
            dtype=builder.dtype,
            outputs=sum(config.row_counts),
            inputs=Shard.of(config.input_shape[0]).padded_size,
            activation=config.activation,
            residual=config.residual,
        )
        self.kernel = add_fusions(fusions, _concatenate)

    @property
    def weight(self) -> list[Any]:
        return [part.weight for part in self.parts]

    def __call__(
        self, x: torch.Tensor, bias: torch.Tensor | None, residual: torch.Tensor | None
    ) -> Any:
        return self.kernel(x, self.parts, bias, residual)


def _concatenate(
    x: torch.Tensor, parts: Sequence[Product], bias: torch.Tensor | None
) -> torch.Tensor:
    """Returns the parts' outputs side by side, plus the bias."""
    output = torch.cat([part(x, None, None) for part in parts], dim=1)
    return output if bias is None else output.add_(bias)
