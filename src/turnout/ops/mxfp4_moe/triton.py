"""gpt-oss's experts in plain Triton, for any GPU: the kernel of `moe`."""

from typing import Any

from turnout.dispatch.kernel import ANY
from turnout.ops.launch import FLOATS, triton_kernel
from turnout.ops.moe import triton as moe
from turnout.ops.mxfp4_moe.op import MXFP4_MOE, from_general

HANDLES: dict[str, Any] = dict(
    dtype=FLOATS,
    experts=moe.HANDLES["experts"],
    top_k=ANY,
    hidden=ANY,
    inner=ANY,
    limit=ANY,
    alpha=ANY,
)
KERNEL = triton_kernel(
    op=MXFP4_MOE,
    build=from_general(moe.build),
    variants=lambda spec, platform: moe.variants(spec.general, platform),
    handles=HANDLES,
)
