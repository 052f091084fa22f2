"""Linear layers: replicated, column-parallel and row-parallel, as in Megatron-LM.

A column-parallel layer feeds a row-parallel one with no communication between them. Each attention
block and each MLP therefore needs one all-reduce, at its end.
"""

from collections.abc import Collection, Mapping, Sequence

import torch

from turnout.layers.builder import Builder
from turnout.layers.sharding import Dimension, Shard
from turnout.ops.linear.op import LINEAR, LinearSpec


class Linear:
    """The base of the linear layers: `activation(x @ weight.T + bias) + residual`, as one op.

    `weight` and `bias` come from the builder. `residual` says whether calls will pass one. `role`,
    `in_decode_graph` and `per_sequence` go to `Builder.op`.
    """

    def __init__(
        self,
        builder: Builder,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        *,
        role: str,
        activation: str | None = None,
        residual: bool = False,
        in_decode_graph: bool = False,
        per_sequence: bool = False,
    ) -> None:
        self.weight = weight.flatten(1)
        self.bias = bias
        output_size, input_size = self.weight.shape
        spec = LinearSpec(
            dtype=builder.dtype,
            outputs=output_size,
            inputs=input_size,
            weight_dtype=builder.weight_dtype,
            bias=bias is not None,
            activation=activation,
            residual=residual,
        )
        self.kernel = builder.op(LINEAR, spec, role, in_decode_graph, per_sequence)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        output: torch.Tensor = self.kernel(x, self.weight, self.bias, residual)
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
        shape = (output_size, *input_shape)
        super().__init__(
            builder,
            builder.weight(f"{name}.weight", *shape, dtype=builder.weight_dtype),
            builder.weight(f"{name}.bias", output_size) if bias else None,
            role=role,
            activation=activation,
            residual=residual,
            in_decode_graph=in_decode_graph,
        )


class ColumnParallelLinear(Linear):
    """A linear layer whose outputs are split over the ranks. Each rank returns its own shard.

    It is also vLLM's MergedColumnParallelLinear, and can apply the activation that follows it.
    `output_shards` has an entry for each of the checkpoint's layers that this one merges, such as
    gate_proj and up_proj. Their outputs lie side by side, in that order. `unbiased` names those of
    them that have no bias although the others do.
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
        in_decode_graph: bool = False,
        per_sequence: bool = False,
    ) -> None:
        weight_shapes: dict[str, Sequence[Dimension]] = {
            f"{name}.weight": (shard, input_size) for name, shard in output_shards.items()
        }
        stacked_weight = builder.stacked_weight(weight_shapes, builder.weight_dtype)
        stacked_bias = None
        if bias:
            bias_shapes = {f"{name}.bias": (shard,) for name, shard in output_shards.items()}
            stacked_bias = builder.stacked_weight(bias_shapes)
            for name in unbiased:
                builder.fill_with_zeros(f"{name}.bias")
        super().__init__(
            builder,
            stacked_weight,
            stacked_bias,
            role=role,
            activation=activation,
            in_decode_graph=in_decode_graph,
            per_sequence=per_sequence,
        )


class RowParallelLinear(Linear):
    """A linear layer whose inputs are split over the ranks. Every rank returns the whole output.

    Each rank computes a partial sum, and an all-reduce adds them up. The bias and the residual must
    count once, so only rank 0 holds the bias, and the residual is added after the all-reduce.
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
        in_decode_graph: bool = False,
    ) -> None:
        tp = builder.tp
        self.tp_size = tp.size
        self.all_reduce = tp.all_reduce
        super().__init__(
            builder,
            builder.weight(f"{name}.weight", output_size, input_shard, dtype=builder.weight_dtype),
            builder.weight(f"{name}.bias", tp.on_first_rank(output_size)) if bias else None,
            role=role,
            residual=residual and tp.size == 1,
            in_decode_graph=in_decode_graph,
        )

    def __call__(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> torch.Tensor:
        if self.tp_size == 1:
            output: torch.Tensor = self.kernel(x, self.weight, self.bias, residual)
            return output
        partial_sum = self.kernel(x, self.weight, self.bias, None)
        output = self.all_reduce(partial_sum)
        if residual is not None:
            output.add_(residual)
        return output
