"""The `Mxfp4Moe` layer and its custom operator."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from turnout import validation
from turnout.dispatch.layout import Layout, UnsupportedLayoutError
from turnout.dispatch.plan_file import plan_as_json, value_as_json
from turnout.errors import warn_once
from turnout.ops.launch import FLOATS
from turnout.ops.library.arguments import check_tensor, dense, dense_rows
from turnout.ops.library.layer import OpLayer, read_settings
from turnout.ops.library.planning import BoundOp, PlanRequest, candidates_for, plan_for
from turnout.ops.mxfp4_moe.format import GROUP, NAN_SCALE, Projection
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec

_PROJECTIONS = ("gate_up", "down")
_BUFFER_NAMES = tuple(f"_{name}_{part}" for name in _PROJECTIONS for part in Projection._fields)
_TOKEN_AXES = {0: 0, 1: 0}  # of x and the router's logits


class Mxfp4Moe(OpLayer):
    """Routes each token to its top-k gpt-oss experts, and sums their weighted outputs.

    `gate_up` and `down` are each a checkpoint's blocks, scales and bias. They are never written
    to. If the winning kernel has its own layout, the layer holds a repacked copy.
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
        self._set_weights([tensor.detach().contiguous() for tensor in (*gate_up, *down)])
        self._repack_weights()

    def forward(self, x: Tensor, router_logits: Tensor) -> Tensor:
        """Returns a new [..., hidden] for x of that shape and logits of [..., experts]."""
        self._check_inputs(x=x, router_logits=router_logits)
        out: Tensor = _mxfp4_moe(x, router_logits, self._weights(), self._settings)
        return out

    def explain(self, x: Tensor, router_logits: Tensor) -> dict[str, Any]:
        """Returns the plan for a call like this one, making it now if there is none."""
        _check_arguments(x, router_logits, self._weights(), self._settings)
        return plan_as_json(_bind(self._settings, x.device).plan)

    def _weights(self) -> list[Tensor]:
        return [getattr(self, name) for name in _BUFFER_NAMES]

    def _set_weights(self, weights: Sequence[Tensor]) -> None:
        for name, tensor in zip(_BUFFER_NAMES, weights, strict=True):
            # A kernel's layout is not a format to save, so these stay out of the state dict.
            self.register_buffer(name, tensor, persistent=False)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Moves or casts the weights for `to`, `cuda` and the like, and then repacks them.

        So a layer that is made on the CPU gets the layout of the device that it is moved to.
        """
        settings = read_settings(self._settings)
        device = self._weights()[0].device
        dtype = getattr(torch, settings["spec"]["dtype"])
        converted = fn(torch.empty(0, dtype=dtype, device=device))
        if converted.dtype == dtype and converted.device == device:
            return self
        if settings["layout"]:
            raise ValueError(
                f"these experts are in the {settings['layout']} layout, for {dtype} on {device}, "
                "and cannot be converted: make another Mxfp4Moe from the checkpoint's tensors"
            )
        if converted.dtype not in FLOATS:
            raise ValueError(f"the experts' dtype cannot be {converted.dtype}")
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        spec = settings["spec"] | {"dtype": value_as_json(converted.dtype)}
        self._update_settings(spec=spec, refused={})
        self._repack_weights()
        return self

    def _repack_weights(self) -> None:
        """Repacks the weights into the best layout that can represent them.

        If no eligible kernel has its own layout, planning waits for the first call.
        """
        weights = self._weights()
        if not _has_values(weights[0]):
            return
        request = _plan_request(self._settings, weights[0].device)
        if not any(kernel.layout for kernel in candidates_for(request).eligible):
            return

        plan, device = plan_for(request)
        while layout := plan.layout(MXFP4_MOE, request.spec):
            try:
                with device.current():
                    self._set_weights(_repacked_copy(layout, request.spec, weights))
                break
            except UnsupportedLayoutError as error:
                plan = plan.without(layout, error.reason)
                warn_once(f"the experts get a slower kernel: {error}")
        refused = {_layout_name(other): reason for other, reason in plan.refused_layouts.items()}
        self._update_settings(layout=_layout_name(layout), refused=refused)


def _read_spec(
    gate_up: Sequence[Tensor], down: Sequence[Tensor], top_k: int, limit: float, alpha: float
) -> MoeSpec:
    """Validates the layer's arguments, and returns the spec that they describe."""
    projections = {"gate_up": gate_up, "down": down}
    for name, tensors in projections.items():
        if not isinstance(tensors, tuple | list) or len(tensors) != 3:
            raise ValueError(f"{name} must be three tensors: its blocks, scales and bias")

    blocks, _, bias = down
    blocks_shape = ("experts", "hidden", f"inner / {GROUP}", GROUP // 2)
    check_tensor("down's blocks", blocks, blocks_shape, (torch.uint8,))
    check_tensor("down's bias", bias, blocks.shape[:2])
    experts, hidden, num_groups, _ = blocks.shape
    spec = MoeSpec(
        dtype=bias.dtype,
        experts=experts,
        top_k=validation.integer("top_k", top_k, 1, experts),
        hidden=validation.integer("the hidden size", hidden, GROUP),
        inner=validation.integer("the inner size", num_groups * GROUP, GROUP),
        limit=validation.positive("limit", limit),
        alpha=validation.number("alpha", alpha),
    )
    for name, tensors in projections.items():
        _check_projection(name, tensors, spec, blocks.device)
    return spec


def _check_projection(
    name: str, tensors: Sequence[Tensor], spec: MoeSpec, device: torch.device
) -> None:
    blocks, scales, bias = tensors
    outputs, inputs = spec.shapes[name]
    scales_shape = (spec.experts, outputs, inputs // GROUP)
    check_tensor(f"{name}'s blocks", blocks, (*scales_shape, GROUP // 2), (torch.uint8,), device)
    check_tensor(f"{name}'s scales", scales, scales_shape, (torch.uint8,), device)
    check_tensor(f"{name}'s bias", bias, (spec.experts, outputs), (spec.dtype,), device)
    if _has_values(scales) and scales.max() == NAN_SCALE:
        raise ValueError(f"{name}'s scales hold the byte {NAN_SCALE}, which means NaN")


def _has_values(tensor: Tensor) -> bool:
    """Returns False for a meta tensor, and for a fake one, whose storage is on meta too."""
    return tensor.untyped_storage().device.type != "meta"


def _repacked_copy(layout: Layout, spec: MoeSpec, weights: Sequence[Tensor]) -> list[Tensor]:
    """Returns a copy of the weights in `layout`, or raises UnsupportedLayoutError."""
    copies = _as_projections([tensor.clone() for tensor in weights])
    projections = dict(zip(_PROJECTIONS, copies, strict=True))
    layout.repack(spec, projections)
    if not all(map(_is_three_tensors, projections.values())):
        reason = "is not three tensors for each projection, which an operator needs"
        raise UnsupportedLayoutError(layout, reason)
    return [tensor for projection in projections.values() for tensor in projection]


def _is_three_tensors(value: object) -> bool:
    return isinstance(value, tuple) and len(value) == 3 and all(map(torch.is_tensor, value))


def _as_projections(weights: Sequence[Tensor]) -> tuple[Projection, Projection]:
    return Projection(*weights[:3]), Projection(*weights[3:])


def _layout_name(layout: Layout | None) -> str | None:
    return layout.name if layout else None


@torch.library.custom_op("turnout::mxfp4_moe", mutates_args=())
def _mxfp4_moe(x: Tensor, router_logits: Tensor, weights: list[Tensor], settings: str) -> Tensor:
    if not x.numel():
        return _empty_result(x, router_logits, weights, settings)
    _check_arguments(x, router_logits, weights, settings)
    if not read_settings(settings)["layout"]:  # a layout chooses its own strides
        weights = [dense(tensor) for tensor in weights]
    bound_op = _bind(settings, x.device)
    out: Tensor = bound_op(dense_rows(x), dense_rows(router_logits), *_as_projections(weights))
    return out if x.ndim == 2 else out.view(x.shape)


def _empty_result(x: Tensor, router_logits: Tensor, weights: list[Tensor], settings: str) -> Tensor:
    _check_arguments(x, router_logits, weights, settings)
    return x.new_empty(x.shape)


_mxfp4_moe.register_fake(_empty_result)


def _check_arguments(
    x: Tensor, router_logits: Tensor, weights: list[Tensor], settings: str
) -> None:
    spec = read_settings(settings)["spec"]
    dtypes = (getattr(torch, spec["dtype"]),)
    device = weights[0].device
    check_tensor("x", x, ("...", spec["hidden"]), dtypes, device)
    check_tensor("router_logits", router_logits, (*x.shape[:-1], spec["experts"]), dtypes, device)


def _plan_request(settings_json: str, device: torch.device) -> PlanRequest:
    settings = read_settings(settings_json)
    fields = dict(settings["spec"])
    fields["dtype"] = getattr(torch, fields["dtype"])
    spec = MoeSpec(**fields)
    return PlanRequest(MXFP4_MOE, spec, settings["kernels"], settings["trial"], device)


@functools.cache
def _bind(settings_json: str, torch_device: torch.device) -> BoundOp:
    """Returns the best kernels among those that read the layout that the weights are in.

    That need not be the plan's first choice: a saved layer may meet another device or timings.
    """
    settings = read_settings(settings_json)
    current_layout = settings["layout"]
    description = f"the {current_layout} layout" if current_layout else "the checkpoint's layout"
    request = _plan_request(settings_json, torch_device)
    plan, device = plan_for(request)

    (candidates,) = plan.candidates
    unusable = plan.unusable(candidates)
    usable = [kernel for kernel in candidates.kernels if kernel not in unusable]
    if current_layout not in {_layout_name(kernel.layout) for kernel in usable}:
        raise ValueError(
            f"these experts are in {description}, "
            f"which no kernel that may run on {torch_device} reads"
        )

    default_reason = f"does not read {description}, which the weights are in"
    layout = plan.layout(MXFP4_MOE, request.spec)
    while _layout_name(layout) != current_layout:
        reason = settings["refused"].get(_layout_name(layout), default_reason)
        plan = plan.without(layout, reason)
        layout = plan.layout(MXFP4_MOE, request.spec)
    return BoundOp(plan, device, token_axes=_TOKEN_AXES)
