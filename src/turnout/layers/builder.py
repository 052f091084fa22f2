"""The `Builder`, from which a model's layers get their weights and their kernels.

A model is constructed twice:

1. On the meta device, with no `bind`. This only lists the model's weights and ops, so that the plan
   is made and the checkpoint is checked before any memory is taken.
2. On the real device. The layers now get the planned kernels, and tensors for the loader to fill.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch

from turnout.dispatch.candidates import OpUse
from turnout.dispatch.kernel import ANY_COUNT
from turnout.dispatch.op import Function, Op
from turnout.layers.batch import DeclaredCache, PagedKV, RecurrentState
from turnout.layers.quantization.kv_scales import KVScalesParam
from turnout.layers.quantization.model import ModelQuantization
from turnout.layers.quantization.scheme import Scheme
from turnout.layers.sharding import Dimension, Shard, SliceCopy, TPInfo, slice_copies
from turnout.layers.stored import ConvertedParam, Headers
from turnout.ops.quantize.format import ActivationType


class Param(NamedTuple):
    """Tells the loader where one tensor of the checkpoint goes."""

    shape: tuple[int, ...]  # in the checkpoint
    destination: torch.Tensor  # this rank's shard, with its padding
    copies: list[SliceCopy]
    dummy_value: float | None = None  # fills dummy weights, whatever the name suggests

    @property
    def nbytes(self) -> int:
        """The memory that the shard takes."""
        return self.destination.nbytes


# By name in the checkpoint. A quantized weight has the name that it would have in 16 bits.
Params = dict[str, Param | ConvertedParam]


class Repackable(NamedTuple):
    """Weights that are converted to their kernel's layout as soon as they are loaded."""

    op: Op[Any]
    spec: Any
    # By name. The layer reads this same dict, so replacing an entry replaces the layer's weight.
    weights: dict[str, Any]
    param_names: tuple[str, ...]  # of the params that fill them


@dataclass
class Builder:
    """Hands weights and kernels to a model's layers, and records what they asked for."""

    dtype: torch.dtype  # of activations
    block_size: int  # of the KV cache
    device: torch.device = field(default_factory=lambda: torch.device("meta"))
    # Returns the planned kernel for an op and a spec. It is None in the first pass.
    bind: Callable[[Op[Any], Any], Function] | None = None
    tp: TPInfo = field(default_factory=TPInfo)
    # The dtype of linear layers' weights and of embeddings, if it is not `dtype`.
    weight_dtype: torch.dtype | None = None
    kv_cache_dtype: torch.dtype | None = None  # if it is not `dtype`
    use_stored_kv_scales: bool = True  # where the checkpoint has any
    quantization: ModelQuantization | None = None
    # The checkpoint's, once they are read. Only quantized layers and experts depend on them.
    headers: Headers | None = None
    # The 8-bit types that activations may be quantized to, where a layer's scheme asks for that.
    activation_types: tuple[ActivationType, ...] = ()
    # FP8 activations may have groups even if the weight has none, as the product takes them.
    takes_fp8_groups: bool = False

    # What the layers have asked for.
    op_uses: list[OpUse] = field(default_factory=list)
    params: Params = field(default_factory=dict)
    repackable: list[Repackable] = field(default_factory=list)
    caches: list[DeclaredCache] = field(default_factory=list)  # in the order of the layers

    _kernels: dict[tuple[Op[Any], Any], Function] = field(default_factory=dict)

    def fresh(self, **changes: Any) -> "Builder":
        """Returns a builder with these settings, from which no layer has asked for anything."""
        return replace(
            self, op_uses=[], params={}, repackable=[], caches=[], _kernels={}, **changes
        )

    def op(
        self,
        op: Op[Any],
        spec: Any,
        role: str,
        in_decode_graph: bool = False,
        per_sequence: bool = False,
        tokens: range = ANY_COUNT,
    ) -> Function:
        """Records a use of an op, and returns the kernel that the plan has for it.

        `role` names the use in plans. `in_decode_graph` says that it runs in the decode step's CUDA
        graph, and `per_sequence` that it gets a row for each sequence instead of each token.
        The kernel may only be called with a row count in `tokens`.
        """
        self.op_uses.append(OpUse(op, spec, role, in_decode_graph, per_sequence, tokens))
        if self.bind is None:
            return _unplanned_kernel
        if (op, spec) not in self._kernels:
            self._kernels[op, spec] = self.bind(op, spec)
        return self._kernels[op, spec]

    def weight(
        self,
        name: str,
        *shape: Dimension,
        dtype: torch.dtype | None = None,
        dummy_value: float | None = None,
    ) -> torch.Tensor:
        """Allocates this rank's shard of one tensor of the checkpoint, for the loader to fill."""
        return self.stacked_weight({name: shape}, dtype, dummy_value)

    def stacked_weight(
        self,
        shapes: Mapping[str, Sequence[Dimension]],
        dtype: torch.dtype | None = None,
        dummy_value: float | None = None,
    ) -> torch.Tensor:
        """Allocates one tensor for this rank's shards of several, stacked along dimension 0.

        This is how q_proj, k_proj and v_proj become one matrix. `shapes` is by checkpoint name.
        """
        shards_by_name = {name: list(map(Shard.of, shape)) for name, shape in shapes.items()}
        local_shapes = []
        has_padding = False
        for shards in shards_by_name.values():
            local_shapes.append([shard.local_size for shard in shards])
            has_padding |= any(shard.length < shard.padded_size for shard in shards)

        row_counts = [shape[0] for shape in local_shapes]
        row_shape = local_shapes[0][1:]
        # The loader never writes the padding, which must be zero.
        allocate = torch.zeros if has_padding else torch.empty
        stack = allocate(sum(row_counts), *row_shape, dtype=dtype or self.dtype, device=self.device)

        destinations = stack.split(row_counts)
        for (name, shards), destination in zip(shards_by_name.items(), destinations, strict=True):
            checkpoint_shape = tuple(shard.stored_size for shard in shards)
            self.params[name] = Param(
                checkpoint_shape, destination, slice_copies(shards), dummy_value
            )
        return stack

    def fill_with_zeros(self, name: str) -> None:
        """Zeroes a part of a stacked weight that no checkpoint has, so the loader will not ask."""
        param = self.params.pop(name)
        assert isinstance(param, Param)
        param.destination.zero_()

    def scheme_for(self, name: str, output_size: int, input_size: int) -> Scheme | None:
        """Returns how one of the checkpoint's linear layers is quantized, or None if it is not."""
        if self.quantization is None:
            return None
        return self.quantization.scheme_for(name, output_size, input_size)

    def mlp_shard(
        self, down_name: str, size: int, output_size: int, align: int | None = None
    ) -> Shard:
        """Returns this rank's shard of an MLP's `size` units, which the layer `down_name` reads.

        The shards follow that layer's groups if it is quantized. If not, they are padded to a
        multiple of `align`, or as fast matrix products need.
        """
        scheme = self.scheme_for(down_name, output_size, size)
        if scheme and self.tp.size > 1:
            return self.tp.shard_in_groups(size, scheme.group_size or 1)
        return self.tp.shard(size, align) if align else self.tp.aligned_shard(size)

    def kv_scales(self, name: str, kv_heads: Shard) -> torch.Tensor | None:
        """Allocates an attention module's scales for an FP8 KV cache, if the checkpoint has any.

        They are float32 [2, kv_heads]: the keys' scales, and the values'.
        """
        names = self.quantization.kv_scale_names(name) if self.quantization else None
        if names is None or not self.use_stored_kv_scales:
            return None
        param = KVScalesParam(name, names, kv_heads, self.device)
        self.params[f"{name}.{names[0]}"] = param
        return param.destination

    @property
    def paged_caches(self) -> list[PagedKV]:
        """The caches of the attention layers."""
        return [cache for cache in self.caches if isinstance(cache, PagedKV)]

    @property
    def recurrent_states(self) -> list[RecurrentState]:
        """The states of the recurrent layers."""
        return [cache for cache in self.caches if isinstance(cache, RecurrentState)]

    @property
    def weight_bytes(self) -> int:
        """The memory that this rank's weights take."""
        return sum(param.nbytes for param in self.params.values())


def _unplanned_kernel(*arguments: Any) -> Any:
    raise RuntimeError("this model was built only to list its needs")
