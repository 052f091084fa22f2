"""gpt-oss's experts on a CPU, by the kernel of `moe`."""

from turnout.dispatch.kernel import ANY
from turnout.ops.cpu.launch import numba_kernel
from turnout.ops.launch import FLOATS
from turnout.ops.moe.numba import build
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, from_general

KERNEL = numba_kernel(
    op=MXFP4_MOE,
    build=from_general(build),
    handles=dict(dtype=FLOATS, experts=ANY, top_k=ANY, hidden=ANY, inner=ANY, limit=ANY, alpha=ANY),
)
