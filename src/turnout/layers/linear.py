"""Linear layers: replicated, column-parallel and row-parallel, as in Megatron-LM.

A column-parallel layer feeds a row-parallel one with no communication between them. Each attention
block and each MLP therefore needs one all-reduce, at its end. Any of them may be quantized:
`products.py` has the weight, in whichever format the checkpoint or the user gives it.
"""

from collections.abc import Collection, Mapping, Sequence

import torch

from turnout.layers.builder import Builder
from turnout.layers.products import ProductConfig, build_product
from turnout.layers.sharding import Shard
from turnout.ops.quantize.format import ActivationFormat, Activations


class Linear:
    """The base of the linear layers: `activation(x @ weight.T + bias) + residual`, as one op.

    If `input_format` is not None, a batch whose size is in W8A8_TOKENS is quantized to that format.
    The op before can do so itself, and pass `QuantizedActivations`.
    """

    bias: torch.Tensor | None = None  # A subclass allocates it, with its own sharding.

    def __init__(self, builder: Builder, config: ProductConfig) -> None:
        self.product = build_product(builder, config)
        self.input_format = self.product.input_format

    def __call__(self, x: Activations, residual: torch.Tensor | None = None) -> torch.Tensor:
        output: torch.Tensor = self.product(x, self.bias, residual)
        return output


class ReplicatedLinear(Linear):
    """A linear layer that every rank holds whole.

    `input_shape` has several dimensions where the checkpoint stores a convolution's weight, which
    is flattened.
    """

    def __init__(
        self,
        builder: Builder,
        name: str,
        input_shape: Sequence[int],
        output_size: int,
        *,
        role: str,
        bias: bool = False,
        activation: str | None = None,
        residual: bool = False,
        in_decode_graph: bool = False,
    ) -> None:
        config = ProductConfig(
            output_shards={name: Shard.of(output_size)},
            input_shape=input_shape,
            bias=bias,
            activation=activation,
            residual=residual,
            role=role,
            in_decode_graph=in_decode_graph,
        )
        super().__init__(builder, config)
        if bias:
            self.bias = builder.weight(f"{name}.bias", output_size)


class ColumnParallelLinear(Linear):
    """A linear layer whose outputs are split over the ranks. Each rank returns its own shard.

    It is also vLLM's MergedColumnParallelLinear, and can apply the activation that follows it.
    `output_shards` has an entry for each of the checkpoint's layers that this one merges, such as
    gate_proj and up_proj. Their outputs lie side by side, in that order. `unbiased` names those of
    them that have no bias although the others do. `ProductConfig` explains the other arguments.
    """

    def __init__(
        self,
        builder: Builder,
        input_size: int,
        output_shards: Mapping[str, Shard],
        *,
        role: str,
        bias: bool = False,
        unbiased: Collection[str] = (),
        activation: str | None = None,
        quantized_input: bool = False,
        output_format: ActivationFormat | None = None,
        in_decode_graph: bool = False,
        per_sequence: bool = False,
    ) -> None:
        config = ProductConfig(
            output_shards=output_shards,
            input_shape=(input_size,),
            bias=bias,
            activation=activation,
            quantized_input=quantized_input,
            output_format=output_format,
            role=role,
            in_decode_graph=in_decode_graph,
            per_sequence=per_sequence,
        )
        super().__init__(builder, config)
        if bias:
            bias_shapes = {f"{name}.bias": (shard,) for name, shard in output_shards.items()}
            self.bias = builder.stacked_weight(bias_shapes)
            for name in unbiased:
                builder.fill_with_zeros(f"{name}.bias")


class RowParallelLinear(Linear):
    """A linear layer whose inputs are split over the ranks. Every rank returns the whole output.

    Each rank computes a partial sum, and an all-reduce adds them up. The bias and the residual must
    count once, so only rank 0 holds the bias, and the residual is added after the all-reduce.

    `input_format` is what the op before quantizes to, from `find_tiled_input_format`, if it does.
    Without `reduce_results`, a call returns the rank's partial sum, for the caller to reduce.
    """

    def __init__(
        self,
        builder: Builder,
        name: str,
        input_shard: Shard,
        output_size: int,
        *,
        role: str,
        bias: bool = False,
        residual: bool = False,
        input_format: ActivationFormat | None = None,
        reduce_results: bool = True,
        in_decode_graph: bool = False,
    ) -> None:
        tp = builder.tp
        self.reduces = reduce_results and tp.size > 1
        self.all_reduce = tp.all_reduce
        config = ProductConfig(
            output_shards={name: Shard.of(output_size)},
            input_shape=(input_shard,),
            bias=bias,
            residual=residual and not self.reduces,
            quantized_input=input_format is not None,
            input_group_size=input_format.group_size if input_format else None,
            role=role,
            in_decode_graph=in_decode_graph,
        )
        super().__init__(builder, config)
        if bias:
            self.bias = builder.weight(f"{name}.bias", tp.on_first_rank(output_size))

    def __call__(self, x: Activations, residual: torch.Tensor | None = None) -> torch.Tensor:
        if not self.reduces:
            output: torch.Tensor = self.product(x, self.bias, residual)
            return output
        partial_sum = self.product(x, self.bias, None)
        output = self.all_reduce(partial_sum)
        if residual is not None:
            output.add_(residual)
        return output
