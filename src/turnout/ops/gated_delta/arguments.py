"""The Gated DeltaNet op's spec and the types of its arguments."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from turnout.ops.launch import check_tensor
from turnout.ops.quantize.format import FP8_GROUP_SIZE, FP8_GROUPS, ActivationFormat, Activations
from turnout.ops.quantize.output import check_output

L2_NORM_EPS = 1e-6  # added to the sum of squares of a query or a key
# In a chunk, a token's log decay counts as at least this. Next to nothing survives it, and a larger
# magnitude in the running sum would round away the decays of later tokens.
MIN_LOG_DECAY = -30.0


@dataclass(frozen=True, kw_only=True)
class GatedDeltaSpec:
    """The shapes of one Gated DeltaNet layer, in one phase."""

    dtype: torch.dtype
    key_heads: int  # the queries have as many
    value_heads: int  # value head h uses key head h // (value_heads // key_heads)
    key_dim: int  # of one head
    value_dim: int
    conv_kernel_size: int = 4
    norm_eps: float = 1e-6  # of the gated RMSNorm
    decode: bool = False  # every sequence has one token
    output_format: ActivationFormat | None = None  # fusion: `out` is quantized to it

    def __post_init__(self) -> None:
        if self.value_heads % self.key_heads:
            raise ValueError(
                f"Gated DeltaNet's {self.value_heads} value heads are not a multiple of its "
                f"{self.key_heads} key heads"
            )
        if self.output_format and not self.can_quantize_to(self.output_format):
            raise ValueError(
                f"Gated DeltaNet with value heads of {self.value_dim} cannot quantize its output "
                f"to {self.output_format}"
            )

    def can_quantize_to(self, output_format: ActivationFormat | None) -> bool:
        """Returns whether the op can quantize its output to a format: each group is one head."""
        return output_format == FP8_GROUPS and self.value_dim == FP8_GROUP_SIZE

    @property
    def key_size(self) -> int:
        """The number of values in a token's keys, and in its queries."""
        return self.key_heads * self.key_dim

    @property
    def output_size(self) -> int:
        """The number of values in a token's output, and in its values and its gate `z`."""
        return self.value_heads * self.value_dim

    @property
    def channels(self) -> int:
        """The number of the convolution's channels: all queries, all keys, then all values."""
        return 2 * self.key_size + self.output_size

    @property
    def conv_state_shape(self) -> tuple[int, int]:
        """The shape of one slot of `GatedDeltaState.conv`."""
        return self.conv_kernel_size, self.channels

    @property
    def recurrent_state_shape(self) -> tuple[int, int, int]:
        """The shape of one slot of `GatedDeltaState.recurrent`."""
        return self.value_heads, self.key_dim, self.value_dim


class GatedDeltaWeights(NamedTuple):
    """A layer's weights, other than its projections. All are contiguous."""

    conv: torch.Tensor  # [channels, conv_kernel_size] in the spec's dtype, the newest tap last
    a_log: torch.Tensor  # float32 [value_heads]
    dt_bias: torch.Tensor  # float32 [value_heads]
    norm: torch.Tensor  # float32 [value_dim]


class GatedDeltaState(NamedTuple):
    """One layer's state, with a slot for each sequence. The slots may have any stride."""

    # [slots, conv_kernel_size, channels] in the spec's dtype: a ring of the convolution's inputs.
    # Position p is in row p % conv_kernel_size, so a decode never writes a row that it reads.
    conv: torch.Tensor
    recurrent: torch.Tensor  # float32 [slots, value_heads, key_dim, value_dim]


class StateSequences(NamedTuple):
    """The sequences of a batch, and their slots in the state.

    All tensors are int32. A sequence of length 0 is padding. It touches no state, and only a decode
    may change its rows of `out`. Every other sequence has a token, and a slot of its own. A
    prefill may have rows after its last sequence, which are padding too.
    """

    slots: torch.Tensor  # [sequences]
    seq_lens: torch.Tensor  # [sequences], this step's tokens included
    cu_seqlens: torch.Tensor  # [sequences + 1]: where each sequence's rows begin
    # The same lengths on the host. A kernel that reads them cannot be captured in a graph.
    host_seq_lens: Sequence[int] = ()
    host_query_lens: Sequence[int] = ()


def check_arguments(
    spec: GatedDeltaSpec,
    qkv: torch.Tensor,
    z: torch.Tensor,
    b: torch.Tensor,
    a: torch.Tensor,
    weights: GatedDeltaWeights,
    state: GatedDeltaState,
    seqs: StateSequences,
    out: Activations,
) -> int:
    """Checks the tensors for a kernel that reads by address. Returns the number of sequences."""
    num_seqs = seqs.slots.shape[0]
    tokens = num_seqs if spec.decode else qkv.shape[0]
    check_tensor("qkv", qkv, spec.dtype, tokens, spec.channels)
    check_tensor("z", z, spec.dtype, tokens, spec.output_size)
    check_tensor("b", b, spec.dtype, tokens, spec.value_heads)
    check_tensor("a", a, spec.dtype, tokens, spec.value_heads)
    check_output(out, spec.output_format, spec.dtype, tokens, spec.output_size)

    conv_shape = (spec.channels, spec.conv_kernel_size)
    check_tensor("weights.conv", weights.conv, spec.dtype, *conv_shape, contiguous_dims=2)
    check_tensor("weights.a_log", weights.a_log, torch.float32, spec.value_heads)
    check_tensor("weights.dt_bias", weights.dt_bias, torch.float32, spec.value_heads)
    check_tensor("weights.norm", weights.norm, torch.float32, spec.value_dim)

    num_slots = state.conv.shape[0]
    ring_shape = (num_slots, *spec.conv_state_shape)
    matrix_shape = (num_slots, *spec.recurrent_state_shape)
    check_tensor("state.conv", state.conv, spec.dtype, *ring_shape, contiguous_dims=2)
    check_tensor(
        "state.recurrent", state.recurrent, torch.float32, *matrix_shape, contiguous_dims=3
    )

    check_tensor("slots", seqs.slots, torch.int32, num_seqs)
    check_tensor("seq_lens", seqs.seq_lens, torch.int32, num_seqs)
    check_tensor("cu_seqlens", seqs.cu_seqlens, torch.int32, num_seqs + 1)
    return num_seqs
