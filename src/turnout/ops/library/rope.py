"""The `Rope` layer and its operator."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from turnout import validation
from turnout.config.rope import Frequencies, read_rope
from turnout.dispatch.report import plan_as_json
from turnout.ops.library.arguments import check, dense, is_aligned
from turnout.ops.library.layer import Layer, as_parameter, read_settings
from turnout.ops.library.planned import Planned
from turnout.ops.library.planning import Request, plan_for
from turnout.ops.rope.op import ROPE, HeadNorm, RopeSpec

_PLAIN = (
    "rope_theta",
    "partial_rotary_factor",
    "mrope_section",
    "mrope_interleaved",
    "rope_type",
    "type",
)
_SCALING = (
    *("factor", "original_max_position_embeddings"),
    *("low_freq_factor", "high_freq_factor"),  # llama3
    *("beta_slow", "beta_fast", "truncate", "attention_factor", "mscale", "mscale_all_dim"),  # yarn
)


class Rope(Layer):
    """Rotary embedding in place, plain or multimodal.

    `rope_parameters` is as in a Hugging Face config. Pairs are (i, i + half), or (2i, 2i + 1) if `adjacent`.
    With the weights `q_norm` and `k_norm`, each of [head_dim], every head first goes through RMSNorm.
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
        head_dim, given = (
            validation.integer("head_dim", head_dim, 2),
            validation.mapping("rope_parameters", rope_parameters),
        )
        validation.without_effect(given, {}, _PLAIN + _SCALING)
        rope = read_rope(
            {"rope_parameters": given}, head_dim, max_length=0
        )  # so no length is taken for granted
        if rope.frequencies.type == "default" and (
            unused := [key for key in _SCALING if given.get(key) is not None]
        ):
            raise ValueError(
                f"{unused[0]} has no effect without a rope_type that scales, such as yarn"
            )
        if normed := q_norm is not None or k_norm is not None:
            check("q_norm", q_norm, (head_dim,))
            check("k_norm", k_norm, (head_dim,))
        super().__init__(
            kernels,
            trial,
            head_dim=head_dim,
            adjacent=validation.boolean("adjacent", adjacent),
            norm_eps=validation.positive("eps", eps) if normed else None,
            **dataclasses.asdict(rope),
        )
        self.register_parameter("q_norm", as_parameter(q_norm))
        self.register_parameter("k_norm", as_parameter(k_norm))

    def forward(self, q: Tensor, k: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
        """Changes q [..., heads, head_dim] and k [..., kv_heads, head_dim], and returns them.

        positions is [...], or [3, ...] where there is an `mrope_section`.
        """
        self._admit(self.q_norm, self.k_norm, q=q, k=k, positions=positions)
        if not torch.compiler.is_compiling():
            _rope(q, k, positions, self.q_norm, self.k_norm, self._settings)
            return q, k
        # Inductor can lose the offset of a view that a custom operator changes, and so rotate other memory.
        own_q, own_k = (each.clone(memory_format=torch.contiguous_format) for each in (q, k))
        _rope(own_q, own_k, positions, self.q_norm, self.k_norm, self._settings)
        return q.copy_(own_q), k.copy_(own_k)

    def explain(self, q: Tensor, k: Tensor, positions: Tensor) -> dict[str, Any]:
        """The plan for a call like this one, which is made now if there is none. It changes no tensor."""
        _check(q, k, positions, self.q_norm, self.k_norm, self._settings)
        return plan_as_json(
            _planned(self._settings, q.device, q.dtype, q.shape[-2], k.shape[-2]).plan
        )


@torch.library.custom_op("turnout::rope", mutates_args=("q", "k"))
def _rope(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    settings: str,
) -> None:
    _check(q, k, positions, q_norm, k_norm, settings)
    if not q.numel():
        return
    if q.data_ptr() == k.data_ptr():
        raise ValueError("q and k are changed in place, so they must not overlap")
    if q.ndim != 3:
        positions = positions.reshape(*positions.shape[: positions.ndim - q.ndim + 2], -1)
    own_q, own_k = _by_token("q", q), _by_token("k", k)
    norm = None if q_norm is None or k_norm is None else HeadNorm(dense(q_norm), dense(k_norm))
    kernels = _planned(settings, q.device, q.dtype, q.shape[-2], k.shape[-2])
    kernels(own_q, own_k, positions if positions.stride(-1) == 1 else dense(positions), norm, None)
    for given, own in ((q, own_q), (k, own_k)):
        if own.data_ptr() != given.data_ptr():
            given.copy_(own.view(given.shape))


@_rope.register_fake
def _check(
    q: Tensor,
    k: Tensor,
    positions: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    settings: str,
) -> None:
    own = read_settings(settings)
    check("q", q, ("...", "heads", own["head_dim"]))
    tokens, dtype, device = q.shape[:-2], (q.dtype,), q.device
    check("k", k, (*tokens, "kv_heads", own["head_dim"]), dtype, device)
    if q.shape[-2] == 0 or k.shape[-2] == 0:
        raise ValueError("q and k must each have at least one head")
    axes = (len(own["sections"]),) if own["sections"] and positions.ndim > len(tokens) else ()
    check("positions", positions, (*axes, *tokens), (torch.int32, torch.int64), device)
    if own["norm_eps"] is not None:
        check("q_norm", q_norm, (own["head_dim"],), dtype, device)
        check("k_norm", k_norm, (own["head_dim"],), dtype, device)


def _by_token(name: str, heads: Tensor) -> Tensor:
    """As [tokens, heads, head_dim]: a view if each token's heads lie together, as in a qkv buffer, or else a copy."""
    if 0 in heads.stride() and any(
        size > 1 and not step for size, step in zip(heads.shape, heads.stride(), strict=True)
    ):
        raise ValueError(f"{name} is changed in place, so it cannot be an expanded tensor")
    flat = heads if heads.ndim == 3 else heads.reshape(-1, *heads.shape[-2:])
    return flat if flat.stride()[1:] == (flat.shape[2], 1) and is_aligned(flat) else dense(flat)


@functools.cache
def _planned(
    settings: str, device: torch.device, dtype: torch.dtype, heads: int, kv_heads: int
) -> Planned:
    own = read_settings(settings)
    spec = RopeSpec(
        dtype=dtype,
        heads=heads,
        kv_heads=kv_heads,
        frequencies=Frequencies(**own["frequencies"]),
        sections=tuple(own["sections"]),
        **{
            name: own[name]
            for name in ("head_dim", "rotary_dim", "interleaved", "adjacent", "norm_eps")
        },
    )
    request = Request(ROPE, spec, own["kernels"], own["trial"], device)
    return Planned(*plan_for(request), token_axes={0: 0, 1: 0, 2: -1})
