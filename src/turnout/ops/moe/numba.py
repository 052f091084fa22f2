"""A mixture of experts on a CPU, on the products of `linear` and `quantized_linear`.

A slot is one token with one of its chosen experts. The slots are sorted by expert, and both
projections multiply each group of slots by its expert's weight. No launch's size depends on the
routing, so a graph can hold them all.
"""

import math
from typing import NamedTuple

import torch

from turnout.dispatch.op import Function
from turnout.ops.cpu.launch import address, by_rows, launcher, numba_kernel, padded
from turnout.ops.cpu.product import (
    GROUP_FIELDS,
    ExpertStrides,
    Groups,
    Job,
    Product,
    max_group_slots,
    multiply_groups,
)
from turnout.ops.linear import numba as linear
from turnout.ops.moe.format import ExpertWeights
from turnout.ops.moe.op import MOE
from turnout.ops.moe.spec import EVERY_LAYER, ExpertsSpec, ProjectionName, check_arguments
from turnout.ops.quantized_linear import numba as quantized_linear
from turnout.platforms.device import Device

_MAX_TOKENS = 1024  # at one time: gpt-oss's slots then take 94 MB


class RoutingJob(NamedTuple):
    """The arguments of the launches around the products. Tensors are addresses, or 0 if absent."""

    x: int
    logits: int
    shared: int
    out: int
    topk_ids: int  # int32 [tokens, top_k]
    topk_weights: int  # float32 [tokens, top_k]
    topk_slots: int  # int32 [tokens, top_k]
    permuted: int  # [slots, hidden]: the experts' inputs, and later their outputs
    groups: int  # the address of `Groups.table`
    num_groups: int
    max_group_slots: int
    tokens: int
    rows: int  # tokens in a task
    experts: int
    top_k: int
    hidden: int
    num_logits: int
    renormalize: int


def _slot_dtype(spec: ExpertsSpec) -> torch.dtype:
    """Returns the dtype of the products' activations. MXFP4 weights only widen to float32."""
    return torch.float32 if spec.weight_type == "mxfp4" else spec.dtype


def _load_product(spec: ExpertsSpec, name: ProjectionName) -> Product:
    """Returns a projection's product. Dense layers of the same format share its compiled code."""
    if spec.weight_type is None:
        return linear.load_product(spec.dtype, spec.weight_dtype)
    if spec.weight_type == "mxfp4":
        return Product(launcher("moe", "mxfp4_product", spec.dtype, _slot_dtype(spec)))
    return quantized_linear.load_product(spec.linear_spec(name))


class _Projection:
    """Launches one projection of every expert. That of `gate_up` includes the activation."""

    def __init__(self, spec: ExpertsSpec, name: ProjectionName) -> None:
        self._name = name
        self._product = _load_product(spec, name)
        outputs, inputs = spec.shapes[name]
        is_gated = name == "gate_up"
        parts = 2 if is_gated and not spec.interleaved else 1
        self._constants = dict(
            outputs=outputs // parts,
            inputs=inputs,
            parts=parts,
            interleaved=is_gated and spec.interleaved,
            scale_dtype=self._product.scale_dtype,
            group_size=self._product.group_size,
        )
        self._swiglu_oai = None
        if is_gated and spec.activation == "swiglu_oai":
            settings = [spec.limit, spec.alpha]
            self._swiglu_oai = torch.tensor(settings, dtype=torch.float32, device="cpu")
        expert_bytes = {
            field: math.prod(form.shape[1:]) * form.dtype.itemsize
            for field, form in spec.tensors[name].items()
        }
        self._strides = ExpertStrides(**expert_bytes)

    def __call__(
        self, x: torch.Tensor, weights: ExpertWeights, groups: Groups, out: torch.Tensor
    ) -> None:
        addresses = {
            field: address(f"{self._name}.{field}", tensor)
            for field, tensor in weights._asdict().items()
        }
        job = Job(
            x=address("x", x),
            out=address("out", out),
            swiglu_oai=address("swiglu_oai", self._swiglu_oai),
            **addresses,
            **self._constants,
        )
        multiply_groups(self._product, job, groups, self._strides)


def _max_groups(spec: ExpertsSpec, tokens: int, group_slots: int) -> int:
    """Returns the most groups that any routing gives. A token chooses an expert at most once."""
    slots = tokens * spec.top_k
    experts_used = min(spec.experts, slots)
    if tokens <= group_slots:
        return experts_used
    return experts_used + (slots - experts_used) // group_slots


def build(spec: ExpertsSpec, device: Device) -> Function:
    slot_dtype = _slot_dtype(spec)
    route = launcher("moe", "route", spec.dtype)
    sort = launcher("moe", "sort")
    permute = launcher("moe", "permute", spec.dtype, slot_dtype)
    combine = launcher("moe", "combine", spec.dtype, slot_dtype)
    project_gate_up = _Projection(spec, "gate_up")
    project_down = _Projection(spec, "down")
    group_slots = max_group_slots(max(spec.hidden, spec.inner))

    def run_chunk(
        x: torch.Tensor,
        logits: torch.Tensor,
        gate_up: ExpertWeights,
        down: ExpertWeights,
        shared: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        tokens = x.shape[0]
        slots = tokens * spec.top_k
        num_groups = _max_groups(spec, tokens, group_slots)
        topk_ids = x.new_empty(slots, dtype=torch.int32)
        topk_weights = x.new_empty(slots, dtype=torch.float32)
        topk_slots = x.new_empty(slots, dtype=torch.int32)
        table = x.new_empty((num_groups, GROUP_FIELDS), dtype=torch.int64)
        permuted = x.new_empty((slots, spec.hidden), dtype=slot_dtype)
        inner = x.new_empty((slots, spec.inner), dtype=slot_dtype)

        tasks, rows = by_rows(tokens, spec.top_k * spec.hidden)
        groups = Groups(address("groups", table), num_groups, min(tokens, group_slots))
        job = RoutingJob(
            x=address("x", x),
            logits=address("logits", logits),
            shared=address("shared", shared),
            out=address("out", out),
            topk_ids=address("topk_ids", topk_ids),
            topk_weights=address("topk_weights", topk_weights),
            topk_slots=address("topk_slots", topk_slots),
            permuted=address("permuted", permuted),
            groups=groups.table,
            num_groups=num_groups,
            max_group_slots=group_slots,
            tokens=tokens,
            rows=rows,
            experts=spec.experts,
            top_k=spec.top_k,
            hidden=spec.hidden,
            num_logits=spec.num_logits,
            renormalize=spec.renormalize,
        )

        route(tasks, job, scratch=4 * padded(spec.experts))
        sort(1, job, scratch=8 * spec.experts)
        permute(tasks, job)
        project_gate_up(permuted, gate_up, groups, inner)
        project_down(inner, down, groups, permuted)
        combine(tasks, job)

    def moe(
        x: torch.Tensor,
        logits: torch.Tensor,
        gate_up: ExpertWeights,
        down: ExpertWeights,
        shared: torch.Tensor | None = None,
    ) -> torch.Tensor:
        check_arguments(spec, x, logits, gate_up, down, shared)
        out = x.new_empty(x.shape)
        for start in range(0, x.shape[0], _MAX_TOKENS):
            chunk = slice(start, start + _MAX_TOKENS)
            shared_chunk = None if shared is None else shared[chunk]
            run_chunk(x[chunk], logits[chunk], gate_up, down, shared_chunk, out[chunk])
        return out

    return moe


KERNEL = numba_kernel(op=MOE, build=build, handles=EVERY_LAYER)
