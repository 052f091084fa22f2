"""Gated DeltaNet, the linear attention of hybrid models, over a recurrent state."""

from collections.abc import Mapping

import torch

from turnout.config.model import ModelConfig
from turnout.layers.batch import Batch, RecurrentState
from turnout.layers.builder import Builder
from turnout.layers.linear import ColumnParallelLinear, RowParallelLinear
from turnout.layers.mixer_kernels import MixerKernels
from turnout.layers.products import find_tiled_input_format, have_one_format
from turnout.layers.sharding import Shard
from turnout.ops.gated_delta.op import (
    GATED_DELTA,
    GatedDeltaSpec,
    GatedDeltaState,
    GatedDeltaWeights,
    filled_output,
)
from turnout.ops.quantize.format import ActivationFormat, Activations
from turnout.ops.quantize.output import first_tokens


class InputProjections:
    """Computes `qkv`, `z`, `b` and `a`, in one matrix product if their weights have one format.

    Otherwise `b` and `a` have a product of their own. Published FP8 checkpoints and the
    `quantization` setting lead to that, because they keep these two small weights in 16 bits.
    """

    def __init__(
        self,
        builder: Builder,
        name: str,
        hidden_size: int,
        *,
        channels: Shard,
        outputs: Shard,
        value_heads: Shard,
    ) -> None:
        self.num_value_heads = value_heads.padded_size
        # The padding keeps every row of the result aligned, whatever the number of heads.
        gates = value_heads.aligned()
        qkvz_shards = {f"{name}.in_proj_qkv": channels, f"{name}.in_proj_z": outputs}
        ba_shards = {f"{name}.in_proj_b": gates, f"{name}.in_proj_a": gates}
        self.qkvz_sizes = [channels.local_size, outputs.local_size]
        self.ba_sizes = [gates.local_size, gates.local_size]

        def project(shards: Mapping[str, Shard], role: str, merged: bool) -> ColumnParallelLinear:
            return ColumnParallelLinear(
                builder,
                input_size=hidden_size,
                output_shards=shards,
                role=role,
                quantized_input=merged,
                in_decode_graph=True,
            )

        self.in_proj_ba: ColumnParallelLinear | None = None
        self.input_format: ActivationFormat | None = None
        if have_one_format(builder, qkvz_shards | ba_shards, Shard.of(hidden_size)):
            self.in_proj = project(qkvz_shards | ba_shards, "qkvz and ba", merged=True)
            self.input_format = self.in_proj.input_format
        else:  # The two may need different activations, so the norm before does not quantize.
            self.in_proj = project(qkvz_shards, "qkvz", merged=False)
            self.in_proj_ba = project(ba_shards, "ba", merged=False)

    def __call__(self, hidden_states: Activations) -> list[torch.Tensor]:
        """Returns `qkv`, `z`, `b` and `a`, as views of the products' results."""
        projected = self.in_proj(hidden_states)
        if self.in_proj_ba is None:
            qkv, z, b, a = projected.split_with_sizes(self.qkvz_sizes + self.ba_sizes, 1)
        else:
            qkv, z = projected.split_with_sizes(self.qkvz_sizes, 1)
            b, a = self.in_proj_ba(hidden_states).split_with_sizes(self.ba_sizes, 1)
        return [qkv, z, b[:, : self.num_value_heads], a[:, : self.num_value_heads]]


class GatedDeltaNet:
    """The input projections, one op for the convolution, recurrence and norm, and `out_proj`.

    Tensor parallelism splits it by key heads, each with the value heads that share it. A head
    that only pads a shard has weights of zero, and so an output of zero.

    Where `out_proj` takes 8-bit activations, the op quantizes its output if the heads allow.
    """

    def __init__(self, builder: Builder, config: ModelConfig, name: str) -> None:
        sizes = config.linear_attention
        assert sizes is not None
        values_per_key = sizes.num_value_heads // sizes.num_key_heads
        key_heads = builder.tp.shard(sizes.num_key_heads)
        value_heads = key_heads.times(values_per_key)
        outputs = value_heads.times(sizes.value_head_dim)
        # The checkpoint has all queries, then all keys, then all values.
        channels = key_heads.in_runs(
            sizes.key_head_dim, sizes.key_head_dim, values_per_key * sizes.value_head_dim
        )

        self.in_projections = InputProjections(
            builder,
            name,
            config.hidden_size,
            channels=channels,
            outputs=outputs,
            value_heads=value_heads,
        )
        self.input_format = self.in_projections.input_format

        conv = builder.weight(f"{name}.conv1d.weight", channels, 1, sizes.conv_kernel_size)
        # Checkpoints store these three in float32 or in bfloat16, and float32 holds both exactly.
        self.weights = GatedDeltaWeights(
            conv=conv.flatten(1),
            a_log=builder.weight(f"{name}.A_log", value_heads, dtype=torch.float32),
            dt_bias=builder.weight(f"{name}.dt_bias", value_heads, dtype=torch.float32),
            norm=builder.weight(f"{name}.norm.weight", sizes.value_head_dim, dtype=torch.float32),
        )

        self.spec = GatedDeltaSpec(
            dtype=builder.dtype,
            key_heads=key_heads.padded_size,
            value_heads=value_heads.padded_size,
            key_dim=sizes.key_head_dim,
            value_dim=sizes.value_head_dim,
            conv_kernel_size=sizes.conv_kernel_size,
            norm_eps=config.rms_norm_eps,
        )
        builder.caches.append(
            RecurrentState(
                conv_shape=self.spec.conv_state_shape,
                conv_dtype=builder.dtype,
                recurrent_shape=self.spec.recurrent_state_shape,
            )
        )

        out_name = f"{name}.out_proj"
        out_format = find_tiled_input_format(builder, out_name, outputs, config.hidden_size)
        self.kernels = MixerKernels(builder, GATED_DELTA, self.spec, out_format)
        self.output_format = self.kernels.output_format
        self.out_proj = RowParallelLinear(
            builder,
            out_name,
            input_shard=outputs,
            output_size=config.hidden_size,
            role="linear attention output",
            input_format=self.output_format,
            in_decode_graph=True,
        )

    def new_output(self, num_tokens: int, device: torch.device) -> Activations:
        """Returns an `output` for one step, which layers of one `output_format` can share.

        It starts as zeros, because the kernels may leave a CUDA graph's padding rows unwritten.
        """
        return filled_output(self.kernels.for_step(num_tokens).spec, num_tokens, 0, device)

    def __call__(
        self, hidden_states: Activations, batch: Batch, state: GatedDeltaState, output: Activations
    ) -> torch.Tensor:
        """Returns [num_tokens, hidden_size], and advances each sequence's state by its tokens.

        `output` is a scratch buffer from `new_output`.
        """
        metadata = batch.state_metadata
        assert metadata is not None
        inputs = self.in_projections(hidden_states)
        kernels = self.kernels.for_step(inputs[0].shape[0])

        # Decode must run first: in a graph, its padding overlaps the prefills' output.
        if metadata.decode is not None:
            num_decodes = metadata.decode.seq_lens.shape[0]
            decode_inputs = [tensor[:num_decodes] for tensor in inputs]
            decode_output = first_tokens(output, num_decodes)
            kernels.decode(*decode_inputs, self.weights, state, metadata.decode, decode_output)
        if metadata.prefill is not None:
            kernels.prefill(*inputs, self.weights, state, metadata.prefill, output)
        return self.out_proj(output)
