"""The experts on a CPU, from their packed weights.

A slot is one token with one of its chosen experts.
"""

import numpy as np
import torch
from torch.nn.functional import embedding_bag

from turnout.dispatch.kernel import ANY
from turnout.dispatch.op import Function
from turnout.ops.cpu.launch import address, launcher, numba_kernel
from turnout.ops.cpu.product import Job, multiply
from turnout.ops.launch import FLOATS
from turnout.ops.moe.op import route
from turnout.ops.mxfp4_moe.format import Projection
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, MoeSpec, check_arguments
from turnout.platforms.device import Device

_MAX_TOKENS = 1024  # at one time: gpt-oss's slots then take 94 MB


def build(spec: MoeSpec, device: Device) -> Function:
    launch = launcher("mxfp4_moe")
    swiglu = torch.tensor([spec.limit, spec.alpha], dtype=torch.float32, device="cpu")

    def project(
        x: torch.Tensor, projection: Projection, counts: list[int], width: int, **extras: int
    ) -> torch.Tensor:
        out = x.new_empty(sum(counts), width)
        bias = projection.bias.float()
        job = Job(
            address("x", x),
            address("blocks", projection.blocks),
            address("bias", bias),
            out.data_ptr(),
            outputs=bias.shape[1],
            inputs=x.shape[1],
            scales=address("scales", projection.scales),
            **extras,
        )
        multiply(launch, job, tuple(counts))
        return out

    def run_chunk(
        x: torch.Tensor, logits: torch.Tensor, gate_up: Projection, down: Projection
    ) -> torch.Tensor:
        experts, weights = route(logits, spec.top_k)
        expert_ids = experts.numpy().ravel()
        order = expert_ids.argsort(kind="stable")
        counts = np.bincount(expert_ids).tolist()
        sources = order // spec.top_k
        inner = project(
            x.float(),
            gate_up,
            counts,
            spec.inner,
            sources=sources.ctypes.data,
            swiglu=swiglu.data_ptr(),
        )
        outputs = project(inner, down, counts, spec.hidden)
        slots = torch.from_numpy(order.argsort()).view(experts.shape)
        weighted_sums = embedding_bag(slots, outputs, per_sample_weights=weights, mode="sum")
        return weighted_sums.to(spec.dtype)

    def moe(
        x: torch.Tensor, logits: torch.Tensor, gate_up: Projection, down: Projection
    ) -> torch.Tensor:
        check_arguments(spec, x, logits, gate_up, down)
        if x.shape[0] <= _MAX_TOKENS:
            return run_chunk(x, logits, gate_up, down)
        chunks = zip(x.split(_MAX_TOKENS), logits.split(_MAX_TOKENS), strict=True)
        return torch.cat([run_chunk(*chunk, gate_up, down) for chunk in chunks])

    return moe


KERNEL = numba_kernel(
    op=MXFP4_MOE,
    build=build,
    handles=dict(dtype=FLOATS, experts=ANY, top_k=ANY, hidden=ANY, inner=ANY, limit=ANY, alpha=ANY),
)
