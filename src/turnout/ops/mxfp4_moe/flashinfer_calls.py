"""Calls to FlashInfer's two families of kernels for the experts, TensorRT-LLM's and CUTLASS's."""

import functools
import inspect
from typing import Any

import torch
from torch.nn.functional import pad

from turnout.dispatch.op import Function
from turnout.ops.launch import check_tensor
from turnout.ops.moe.op import route
from turnout.ops.mxfp4_moe.flashinfer_layout import CUTLASS_ALIGNMENT, TRTLLM_ALIGNMENT, padded
from turnout.ops.mxfp4_moe.format import Projection
from turnout.ops.mxfp4_moe.op import MoeSpec
from turnout.platforms.device import Device

_TOP_K_THEN_SOFTMAX = 1  # RoutingMethodType.Renormalize, in which the lower expert wins a tie
# TensorRT-LLM's kernels want every scale under this name, although the bytes are E8M0.
_FP8 = torch.float8_e4m3fn


def _bind_checked(function: Function, **settings: Any) -> Function:
    """Returns `function` with these keyword arguments bound. Raises TypeError if it lacks one."""
    try:
        inspect.signature(function).bind_partial(**settings)
    except TypeError as error:
        raise TypeError(
            f"this FlashInfer's {function.__name__} is not the one expected: it {error}"
        ) from None
    return functools.partial(function, **settings)


def _per_expert(spec: MoeSpec, device: Device, value: float) -> torch.Tensor:
    """Returns a float32 tensor that has `value` for each expert."""
    return torch.full((spec.experts,), value, dtype=torch.float32, device=device.torch)


def _at_model_width(spec: MoeSpec, width: int, run: Function) -> Function:
    """Returns the op around `run`, which fills an output as wide as the padded weights."""

    def moe(
        x: torch.Tensor, logits: torch.Tensor, gate_up: Projection, down: Projection
    ) -> torch.Tensor:
        check_tensor("x", x, spec.dtype, x.shape[0], spec.hidden, contiguous_dims=2)
        check_tensor("logits", logits, spec.dtype, x.shape[0], spec.experts, contiguous_dims=2)
        out = x.new_empty(x.shape[0], width)
        if x.shape[0]:
            run(x, logits, gate_up, down, out)
        return out[:, : spec.hidden].contiguous()

    return moe


def build_trtllm(spec: MoeSpec, device: Device, mxfp8: bool = False) -> Function:
    """Returns the op through TensorRT-LLM's kernels, which also do the routing."""
    import flashinfer

    padded_spec = padded(spec, TRTLLM_ALIGNMENT)
    quantize = _bind_checked(
        flashinfer.mxfp8_quantize, is_sf_swizzled_layout=False, alignment=TRTLLM_ALIGNMENT
    )
    experts = _bind_checked(
        flashinfer.trtllm_fp4_block_scale_moe,
        routing_bias=None,
        gemm1_alpha=_per_expert(spec, device, spec.alpha),
        gemm1_beta=_per_expert(spec, device, 1),
        gemm1_clamp_limit=_per_expert(spec, device, spec.limit),
        output1_scale_scalar=None,
        output1_scale_gate_scalar=None,
        output2_scale_scalar=None,
        num_experts=spec.experts,
        top_k=spec.top_k,
        n_group=None,
        topk_group=None,
        intermediate_size=padded_spec.inner,
        local_expert_offset=0,
        local_num_experts=spec.experts,
        routed_scaling_factor=None,
        routing_method_type=_TOP_K_THEN_SOFTMAX,
        hidden_states_scale_layout=flashinfer.SfLayout.layout_linear if mxfp8 else None,
    )

    def run(
        x: torch.Tensor,
        logits: torch.Tensor,
        gate_up: Projection,
        down: Projection,
        out: torch.Tensor,
    ) -> None:
        scales = None
        if mxfp8:
            x, scales = quantize(input=x)
            scales = scales.view(_FP8).view(len(x), -1)
        else:
            x = pad(x, (0, padded_spec.hidden - spec.hidden))
        experts(
            routing_logits=logits,
            hidden_states=x,
            hidden_states_scale=scales,
            gemm1_weights=gate_up.blocks,
            gemm1_weights_scale=gate_up.scales.view(_FP8),
            gemm1_bias=gate_up.bias,
            gemm2_weights=down.blocks,
            gemm2_weights_scale=down.scales.view(_FP8),
            gemm2_bias=down.bias,
            output=out,
        )

    return _at_model_width(spec, padded_spec.hidden, run)


def build_cutlass(spec: MoeSpec, device: Device, mxfp8: bool = False) -> Function:
    """Returns the op through CUTLASS's kernels, with the routing in PyTorch."""
    import flashinfer

    padded_spec = padded(spec, CUTLASS_ALIGNMENT)
    ones = _per_expert(spec, device, 1)
    quantize = _bind_checked(
        flashinfer.mxfp8_quantize, is_sf_swizzled_layout=True, alignment=CUTLASS_ALIGNMENT
    )
    experts = _bind_checked(
        flashinfer.cutlass_fused_moe,
        output_dtype=spec.dtype,
        swiglu_alpha=_per_expert(spec, device, spec.alpha),
        swiglu_beta=ones,
        swiglu_limit=_per_expert(spec, device, spec.limit),
        use_w4_group_scaling=not mxfp8,
        use_mxfp8_act_scaling=mxfp8,
        # The fused sum uses atomics, so its result changes from run to run.
        use_fused_finalize=False,
    )
    # The weights' dtype takes part in choosing the kernel.
    weight_dtype = torch.int64 if mxfp8 else torch.uint8

    def run(
        x: torch.Tensor,
        logits: torch.Tensor,
        gate_up: Projection,
        down: Projection,
        out: torch.Tensor,
    ) -> None:
        if mxfp8:
            x, scales = quantize(input=x)
            quant_scales = [
                gate_up.scales.view(torch.int32),
                ones,
                down.scales.view(torch.int32),
                ones,
            ]
        else:
            x = pad(x, (0, padded_spec.hidden - spec.hidden))
            scales = None
            quant_scales = [gate_up.scales, down.scales]
        expert_ids, weights = route(logits, spec.top_k)
        experts(
            input=x,
            input_sf=scales,
            token_selected_experts=expert_ids.int(),
            token_final_scales=weights,
            fc1_expert_weights=gate_up.blocks.view(weight_dtype),
            fc1_expert_biases=gate_up.bias,
            fc2_expert_weights=down.blocks.view(weight_dtype),
            fc2_expert_biases=down.bias,
            quant_scales=quant_scales,
            output=out,
        )

    return _at_model_width(spec, padded_spec.hidden, run)
