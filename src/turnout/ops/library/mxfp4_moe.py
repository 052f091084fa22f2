"""The `Mxfp4Moe` layer and its operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from turnout import validation
from turnout.dispatch.layout import Layout
from turnout.dispatch.once import warn_once
from turnout.dispatch.report import plan_as_json, value_as_json
from turnout.ops.launch import FLOATS
from turnout.ops.library.arguments import check, dense, rows
from turnout.ops.library.layer import Layer, read_settings
from turnout.ops.library.planned import Planned
from turnout.ops.library.planning import Request, contest_for, plan_for
from turnout.ops.mxfp4_moe.format import GROUP, NAN_SCALE, Projection
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec

_NAMES = ("gate_up", "down")
_BUFFERS = tuple(f"_{name}_{part}" for name in _NAMES for part in Projection._fields)


class Mxfp4Moe(Layer):
    """Top-k routing and gpt-oss's experts. `gate_up` and `down` are each a checkpoint's blocks, scales and bias.

    The tensors given are never written to. If the winning kernel has a layout of its own, the layer holds a copy in it.
    """

    def __init__(
        self,
        gate_up: Sequence[Tensor],
        down: Sequence[Tensor],
        *,
        top_k: int,
        limit: float = 7.0,
        alpha: float = 1.702,
        kernels: str | None = None,
        trial: bool = True,
    ) -> None:
        spec = _read_spec(gate_up, down, top_k, limit, alpha)
        super().__init__(kernels, trial, spec=value_as_json(spec), layout=None, refused={})
        self._hold([each.detach().contiguous() for each in (*gate_up, *down)])
        self._arrange()

    def forward(self, x: Tensor, router_logits: Tensor) -> Tensor:
        """x and the result, which is a new tensor, are [..., hidden]. The router's logits are [..., experts]."""
        self._admit(x=x, router_logits=router_logits)
        out: Tensor = _mxfp4_moe(x, router_logits, self._weights(), self._settings)
        return out

    def explain(self, x: Tensor, router_logits: Tensor) -> dict[str, Any]:
        """The plan for a call like this one, which is made now if there is none."""
        _check(x, router_logits, self._weights(), self._settings)
        return plan_as_json(_planned(self._settings, x.device).plan)

    def _weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in _BUFFERS]

    def _hold(self, weights: Sequence[Tensor]) -> None:
        for name, tensor in zip(_BUFFERS, weights, strict=True):
            self.register_buffer(
                name, tensor, persistent=False
            )  # a layout is not a format to store

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """What `to`, `cuda` and the like call. A layer that is made on the CPU gets its layout where it arrives."""
        own, device = read_settings(self._settings), self._weights()[0].device
        before = torch.empty(0, dtype=getattr(torch, own["spec"]["dtype"]), device=device)
        after = fn(before)
        if (after.dtype, after.device) == (before.dtype, before.device):
            return self
        if own["layout"]:
            raise ValueError(
                f"these experts are in the {own['layout']} layout, for {before.dtype} on {device}, and cannot be "
                "converted: make another Mxfp4Moe from the checkpoint's tensors"
            )
        if after.dtype not in FLOATS:
            raise ValueError(f"the experts' dtype cannot be {after.dtype}")
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._amend(spec=own["spec"] | {"dtype": value_as_json(after.dtype)}, refused={})
        self._arrange()
        return self

    def _arrange(self) -> None:
        """Put the weights in the best layout that can hold them. With no layout to choose, nothing is planned yet."""
        weights = self._weights()
        request = _request(self._settings, weights[0].device)
        if not _has_values(weights[0]) or not any(
            kernel.layout for kernel in contest_for(request).eligible
        ):
            return
        plan, device = plan_for(request)
        while layout := plan.layout(MXFP4_MOE, request.spec):
            with device.current():
                outcome = _in_layout(layout, request.spec, weights)
            if not isinstance(outcome, str):
                self._hold(outcome)
                break
            plan = plan.without(layout, outcome)
            warn_once(f"the experts get a slower kernel: the {layout.name} layout {outcome}")
        self._amend(
            layout=_name(layout),
            refused={_name(each): reason for each, reason in plan.refused.items()},
        )


def _read_spec(
    gate_up: Sequence[Tensor], down: Sequence[Tensor], top_k: int, limit: float, alpha: float
) -> MoeSpec:
    for name, given in zip(_NAMES, (gate_up, down), strict=True):
        if not isinstance(given, tuple | list) or len(given) != 3:
            raise ValueError(f"{name} must be three tensors: its blocks, scales and bias")
    check(
        "down's blocks",
        down[0],
        ("experts", "hidden", f"inner / {GROUP}", GROUP // 2),
        (torch.uint8,),
    )
    check("down's bias", down[2], down[0].shape[:2])
    (experts, hidden, groups, _), device = down[0].shape, down[0].device
    spec = MoeSpec(
        dtype=down[2].dtype,
        experts=experts,
        top_k=validation.integer("top_k", top_k, 1, experts),
        hidden=validation.integer("the hidden size", hidden, GROUP),
        inner=validation.integer("the inner size", groups * GROUP, GROUP),
        limit=validation.positive("limit", limit),
        alpha=validation.number("alpha", alpha),
    )
    for (name, (outputs, inputs)), (blocks, scales, bias) in zip(
        spec.shapes.items(), (gate_up, down), strict=True
    ):
        check(
            f"{name}'s blocks",
            blocks,
            (experts, outputs, inputs // GROUP, GROUP // 2),
            (torch.uint8,),
            device,
        )
        check(f"{name}'s scales", scales, blocks.shape[:3], (torch.uint8,), device)
        check(f"{name}'s bias", bias, (experts, outputs), (spec.dtype,), device)
        if _has_values(scales) and scales.max() == NAN_SCALE:
            raise ValueError(f"{name}'s scales hold the byte {NAN_SCALE}, which means NaN")
    return spec


def _has_values(tensor: Tensor) -> bool:
    return (
        tensor.untyped_storage().device.type != "meta"
    )  # which is where a fake tensor's storage is too


def _in_layout(layout: Layout, spec: MoeSpec, weights: Sequence[Tensor]) -> list[Tensor] | str:
    """A copy in that layout, or why there cannot be one."""
    copies = {
        name: Projection(*(each.clone() for each in own))
        for name, own in zip(_NAMES, _pair(weights), strict=True)
    }
    if reason := layout.rearrange(spec, copies):
        return reason
    if not all(
        isinstance(each, tuple) and [*map(torch.is_tensor, each)] == [True] * 3
        for each in copies.values()
    ):
        return "is not three tensors for each projection, which an operator needs"
    return [tensor for each in copies.values() for tensor in each]


def _pair(weights: Sequence[Tensor]) -> tuple[Projection, Projection]:
    return Projection(*weights[:3]), Projection(*weights[3:])


def _name(layout: Layout | None) -> str | None:
    return layout.name if layout else None


@torch.library.custom_op("turnout::mxfp4_moe", mutates_args=())
def _mxfp4_moe(x: Tensor, router_logits: Tensor, weights: list[Tensor], settings: str) -> Tensor:
    if not x.numel():
        return _empty_result(x, router_logits, weights, settings)
    _check(x, router_logits, weights, settings)
    if not read_settings(settings)["layout"]:  # a layout's strides are its own affair
        weights = [*map(dense, weights)]
    out: Tensor = _planned(settings, x.device)(rows(x), rows(router_logits), *_pair(weights))
    return out if x.ndim == 2 else out.view(x.shape)


def _empty_result(x: Tensor, router_logits: Tensor, weights: list[Tensor], settings: str) -> Tensor:
    _check(x, router_logits, weights, settings)
    return x.new_empty(x.shape)


_mxfp4_moe.register_fake(_empty_result)


def _check(x: Tensor, router_logits: Tensor, weights: list[Tensor], settings: str) -> None:
    spec, device = read_settings(settings)["spec"], weights[0].device
    check("x", x, ("...", spec["hidden"]), (getattr(torch, spec["dtype"]),), device)
    check("router_logits", router_logits, (*x.shape[:-1], spec["experts"]), (x.dtype,), device)


def _request(settings: str, device: torch.device) -> Request:
    own = read_settings(settings)
    spec = MoeSpec(**own["spec"] | {"dtype": getattr(torch, own["spec"]["dtype"])})
    return Request(MXFP4_MOE, spec, own["kernels"], own["trial"], device)


@functools.cache
def _planned(settings: str, where: torch.device) -> Planned:
    """Only kernels that read the layout at hand compete: a saved layer may meet another device, or other times."""
    own, request = read_settings(settings), _request(settings, where)
    plan, device = plan_for(request)
    held = f"the {own['layout']} layout" if own["layout"] else "the checkpoint's layout"
    if own["layout"] not in {_name(kernel.layout) for kernel in plan.able(plan.contests[0])}:
        raise ValueError(
            f"these experts are in {held}, which no kernel that may run on {where} reads"
        )
    while _name(layout := plan.layout(MXFP4_MOE, request.spec)) != own["layout"]:
        plan = plan.without(
            layout,
            own["refused"].get(_name(layout), f"does not read {held}, which the weights are in"),
        )
    return Planned(plan, device, token_axes={0: 0, 1: 0})
