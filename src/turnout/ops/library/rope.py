"""The `Rope` layer and its custom operator."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from turnout import validation
from turnout.config import vllm_compat
from turnout.config.rope import BASE_KEYS, SCALING_KEYS, Frequencies, RopeConfig
from turnout.dispatch.plan_file import plan_as_json
from turnout.ops.library.arguments import check_tensor, dense, is_aligned
from turnout.ops.library.layer import OpLayer, as_parameter, read_settings
from turnout.ops.library.planning import BoundOp, PlanRequest, plan_for
from turnout.ops.rope.op import ROPE, HeadNorm, RopeSpec

_TOKEN_AXES = {0: 0, 1: 0, 2: -1}  # of q, k and the positions


class Rope(OpLayer):
    """Applies rotary position embedding (RoPE) or its multimodal form (MRoPE) in place.

    `rope_parameters` is as in a Hugging Face config. Pairs are (i, i + half), or (2i, 2i + 1) if
    `adjacent`. With the weights `q_norm` and `k_norm`, each of [head_dim], every head first goes
    through RMSNorm.
    """

    q_norm: torch.nn.Parameter | None
    k_norm: torch.nn.Parameter | None

    def __init__(
        self,
        head_dim: int,
        rope_parameters: Mapping[str, Any] | None = None,
        *,
        adjacent: bool = False,
        q_norm: Tensor | None = None,
        k_norm: Tensor | None = None,
        eps: float = 1e-6,
        kernels: str | None = None,
        trial: bool = True,
    ) -> None:
        head_dim = validation.integer("head_dim", head_dim, 2)
        rope_fields = _read_rope_parameters(rope_parameters, head_dim)
        has_norm = q_norm is not None or k_norm is not None
        if has_norm:
            check_tensor("q_norm", q_norm, (head_dim,))
            check_tensor("k_norm", k_norm, (head_dim,))
        super().__init__(
            kernels,
            trial,
            head_dim=head_dim,
            adjacent=validation.boolean("adjacent", adjacent),
            norm_eps=validation.positive("eps", eps) if has_norm else None,
            **rope_fields,
        )
        self.register_parameter("q_norm", as_parameter(q_norm))
        self.register_parameter("k_norm", as_parameter(k_norm))

    def forward(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Rotates q [..., heads, head_dim] and k [..., kv_heads, head_dim], and returns them.

        `positions` is [...], or [3, ...] if there is an `mrope_section`.
        """
        self._check_inputs(self.q_norm, self.k_norm, q=q, k=k, positions=positions)
        if not torch.compiler.is_compiling():
            _rope(q, k, positions, self.q_norm, self.k_norm, self._settings)
            return q, k
        # Inductor can lose the offset of a view that a custom operator changes, and would then
        # rotate other memory.
        q_copy = q.clone(memory_format=torch.contiguous_format)
        k_copy = k.clone(memory_format=torch.contiguous_format)
        _rope(q_copy, k_copy, positions, self.q_norm, self.k_norm, self._settings)
        return q.copy_(q_copy), k.copy_(k_copy)

    def explain(self, q: Tensor, k: Tensor, positions: Tensor) -> dict[str, Any]:
        """Returns the plan for a call like this one, making it now if there is none.

        It changes no tensor.
        """
        _check_arguments(q, k, positions, self.q_norm, self.k_norm, self._settings)
        bound_op = _bind(self._settings, q.device, q.dtype, q.shape[-2], k.shape[-2])
        return plan_as_json(bound_op.plan)


def _read_rope_parameters(rope_parameters: object, head_dim: int) -> dict[str, Any]:
    """Validates `rope_parameters`, and returns the spec's fields that follow from them."""
    parameters = validation.mapping("rope_parameters", rope_parameters)
    vllm_compat.check_arguments(parameters, supported=BASE_KEYS + SCALING_KEYS)
    # With a length of 0, a scaling type must state its original length.
    rope = RopeConfig.from_parameters(parameters, head_dim, max_length=0)
    if rope.frequencies.type == "default":
        for key in SCALING_KEYS:
            if parameters.get(key) is not None:
                raise ValueError(
                    f"{key} has no effect without a rope_type that scales, such as yarn"
                )
    return dataclasses.asdict(rope)


@torch.library.custom_op("turnout::rope", mutates_args=("q", "k"))
def _rope(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    settings: str,
) -> None:
    _check_arguments(q, k, positions, q_norm, k_norm, settings)
    if not q.numel():
        return
    if q.data_ptr() == k.data_ptr():
        raise ValueError("q and k are changed in place, so they must not overlap")

    num_token_dims = q.ndim - 2
    if num_token_dims != 1:
        mrope_dims = positions.shape[: positions.ndim - num_token_dims]
        positions = positions.reshape(*mrope_dims, -1)
    if positions.stride(-1) != 1:
        positions = dense(positions)
    flat_q = _flatten_tokens("q", q)
    flat_k = _flatten_tokens("k", k)
    norm = None
    if q_norm is not None and k_norm is not None:
        norm = HeadNorm(dense(q_norm), dense(k_norm))

    bound_op = _bind(settings, q.device, q.dtype, q.shape[-2], k.shape[-2])
    bound_op(flat_q, flat_k, positions, norm, None)  # with no write to a KV cache
    for original, flat in ((q, flat_q), (k, flat_k)):
        if flat.data_ptr() != original.data_ptr():
            original.copy_(flat.view(original.shape))


@_rope.register_fake
def _check_arguments(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    settings: str,
) -> None:
    fields = read_settings(settings)
    head_dim = fields["head_dim"]
    check_tensor("q", q, ("...", "heads", head_dim))
    token_dims = q.shape[:-2]
    dtypes = (q.dtype,)
    check_tensor("k", k, (*token_dims, "kv_heads", head_dim), dtypes, q.device)
    if q.shape[-2] == 0 or k.shape[-2] == 0:
        raise ValueError("q and k must each have at least one head")

    positions_shape = tuple(token_dims)
    if fields["sections"] and positions.ndim > len(token_dims):
        positions_shape = (len(fields["sections"]), *token_dims)
    check_tensor("positions", positions, positions_shape, (torch.int32, torch.int64), q.device)
    if fields["norm_eps"] is not None:
        check_tensor("q_norm", q_norm, (head_dim,), dtypes, q.device)
        check_tensor("k_norm", k_norm, (head_dim,), dtypes, q.device)


def _flatten_tokens(name: str, heads: Tensor) -> Tensor:
    """Returns q or k as [tokens, heads, head_dim].

    The result is a view if each token's heads lie together, as in a qkv buffer, and else a copy.
    """
    strides = heads.stride()
    if 0 in strides:
        for size, stride in zip(heads.shape, strides, strict=True):
            if size > 1 and stride == 0:
                raise ValueError(f"{name} is changed in place, so it cannot be an expanded tensor")
    flat = heads if heads.ndim == 3 else heads.reshape(-1, *heads.shape[-2:])
    heads_lie_together = flat.stride()[1:] == (flat.shape[2], 1)
    return flat if heads_lie_together and is_aligned(flat) else dense(flat)


@functools.cache
def _bind(
    settings_json: str, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int
) -> BoundOp:
    settings = read_settings(settings_json)
    spec = RopeSpec(
        dtype=dtype,
        heads=heads,
        kv_heads=kv_heads,
        head_dim=settings["head_dim"],
        rotary_dim=settings["rotary_dim"],
        frequencies=Frequencies(**settings["frequencies"]),
        sections=tuple(settings["sections"]),
        interleaved=settings["interleaved"],
        adjacent=settings["adjacent"],
        norm_eps=settings["norm_eps"],
    )
    request = PlanRequest(ROPE, spec, settings["kernels"], settings["trial"], device)
    return BoundOp(*plan_for(request), token_axes=_TOKEN_AXES)
